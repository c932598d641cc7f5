"""The worker process: it polls the job queue, and consumes notifications if there is a broker."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from coteach3d.core.runtime import subprocesses
from coteach3d.core.runtime.logs import configure_logging
from coteach3d.core.runtime.periodic import PeriodicTask, run_periodically
from coteach3d.core.settings import Settings
from coteach3d.worker.runner import JobRunner

log = logging.getLogger(__name__)

RESTART_CHECK_INTERVAL_SECONDS = 1
# With a broker, polling only recovers from lost messages and expired leases.
BROKER_POLL_INTERVAL_FACTOR = 10
HEARTBEAT_FILENAME = "worker-alive"  # for a liveness probe
HEARTBEAT_INTERVAL_SECONDS = 5


def run_worker_loop(settings: Settings, runner: JobRunner, stop_event: threading.Event) -> None:
    """Run jobs until SIGINT or SIGTERM sets `stop_event`. The current job is then requeued."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # Set it on another thread: the handler may have interrupted the holder of the event's lock.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    heartbeat = PeriodicTask("worker heartbeat", (settings.data_dir / HEARTBEAT_FILENAME).touch)
    heartbeat()
    poll_interval_seconds = settings.poll_seconds
    if settings.broker_url:
        from coteach3d.worker import celery_consumer  # embedded mode starts faster without it

        celery_consumer.start_consumer(settings.broker_url.get_secret_value(), runner)
        poll_interval_seconds *= BROKER_POLL_INTERVAL_FACTOR
    with run_periodically(heartbeat, HEARTBEAT_INTERVAL_SECONDS):
        while not stop_event.wait(poll_interval_seconds):
            runner.run_pending_jobs()
        runner.run_pending_jobs()  # blocks until the Celery thread has requeued its job


@contextmanager
def supervise_embedded_worker(settings: Settings) -> Iterator[None]:
    """Run a worker process for the duration of the context, and restart it if it exits."""
    stop_event = threading.Event()

    def run_supervisor() -> None:
        while not stop_event.is_set():
            # Leaving this block closes the worker's stdin, which stops it, and waits for its exit.
            with subprocesses.spawn_child_process(__name__, settings) as worker:
                while not stop_event.wait(RESTART_CHECK_INTERVAL_SECONDS):
                    if worker.poll() is not None:
                        log.warning("the worker exited with code %d; restarting", worker.returncode)
                        break

    supervisor = threading.Thread(target=run_supervisor, daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stop_event.set()
        supervisor.join()


def main() -> None:
    settings = Settings()
    configure_logging(settings)
    subprocesses.register_parent_exit_handler(lambda: os.kill(os.getpid(), signal.SIGTERM))
    stop_event = threading.Event()
    run_worker_loop(settings, JobRunner(settings, stop_event), stop_event)


if __name__ == "__main__":
    main()
