"""Tasks for a TaskPool. Its processes import this module, so it has only light imports."""

import os
import signal
import time

from coteach3d.core.errors import BadInputError
from coteach3d.core.runtime.memory import require_memory


def get_pid(byte_count):
    require_memory(byte_count)
    return os.getpid()


def read_files(byte_count, *files):
    require_memory(byte_count)
    return [file.read() for file in files]


def block_until_removed(marker_path, *byte_counts):
    """Declare the first of `byte_counts`, write the pid to `marker_path`, and wait for its removal.

    Then declare the others. A repeated run does not wait.
    """
    require_memory(byte_counts[0])
    if not (history_path := marker_path.with_suffix(".runs")).exists():
        history_path.write_text(str(os.getpid()))
        marker_path.hardlink_to(history_path)
        while marker_path.exists():
            time.sleep(0.01)
    for byte_count in byte_counts[1:]:
        require_memory(byte_count)
    return time.monotonic()


def raise_error(byte_count, kind):
    require_memory(byte_count)
    if kind == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "exit":
        os._exit(3)
    raise {
        "input": BadInputError("bad", file="a.npy", remedy="Fix it.", code="invalid-option"),
        "memory": MemoryError(),
        "bug": KeyError("missing"),
    }[kind]
