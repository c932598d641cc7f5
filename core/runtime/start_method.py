"""The multiprocessing start method of the service's own processes."""

import multiprocessing


def disable_fork_start_method() -> None:
    """Select `spawn`, although the service starts no process through multiprocessing.

    Under `forkserver`, the default from Python 3.14, Numba creates a named semaphore. That starts
    a resource tracker process, which writes a warning among the JSON logs if its parent is killed.
    """
    multiprocessing.set_start_method("spawn", force=True)
