"""Child processes that exit with their parent, even if the parent is killed."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

from coteach3d.core.settings import Settings


def spawn_child_process(
    module_name: str,
    settings: Settings,
    *arguments: str,
    environment: Mapping[str, str] | None = None,
    descriptors: Sequence[int] = (),
    niceness: int = 0,
) -> subprocess.Popen[bytes]:
    """Run `python -m module_name`. Its stdin is a pipe that closes when this process exits.

    `environment` has defaults for unset variables. `niceness` is relative to this process's.
    """
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module_name, *arguments],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        env={**(environment or {}), **os.environ, **settings.to_environment()},
        # A new process group keeps Ctrl-C from the child, which the parent then stops cleanly.
        # A new session is unsuitable: Linux autogroup scheduling ignores niceness across sessions.
        process_group=0,
    )
    os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + niceness)
    return process


def register_parent_exit_handler(handler: Callable[[], object]) -> None:
    """Call `handler` on a daemon thread when the parent's end of stdin closes."""

    def wait_for_eof() -> None:
        os.read(sys.stdin.fileno(), 1)
        handler()

    threading.Thread(target=wait_for_eof, daemon=True).start()
