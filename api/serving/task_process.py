"""A child process that runs tasks one at a time, and the messages that it exchanges.

The standard executors cannot stop one running task, nor pass an unnamed temporary file.

python -m coteach3d.api.serving.task_process SOCKET_DESCRIPTOR
"""

import io
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from coteach3d.core.errors import ProblemError
from coteach3d.core.runtime import logs, subprocesses
from coteach3d.core.runtime.memory import handle_memory_requests
from coteach3d.core.runtime.start_method import disable_fork_start_method
from coteach3d.core.settings import Settings

NICENESS = 10  # below the serving process, so that a large scan does not delay small ones
MAX_DESCRIPTORS = 16
OOM_SCORE_PATH = Path("/proc/self/oom_score_adj")
RESERVATION_STEP_BYTES = 16 << 20  # added to each reservation, to send fewer messages


class SerializedTask(pickle.Pickler):
    """A pickled task, with duplicate descriptors of the files among its arguments."""

    def __init__(self, task: Callable[[], Any]) -> None:
        self._buffer = io.BytesIO()
        self._offsets_by_descriptor: dict[int, int] = {}
        super().__init__(self._buffer, pickle.HIGHEST_PROTOCOL)
        self.dump(task)

    def persistent_id(self, value: Any) -> int | bytes | None:
        """Replace a file by the index of its descriptor, or by its content if it is in memory."""
        if not isinstance(value, io.IOBase) or isinstance(value, io.BytesIO):
            return None
        if isinstance(value, tempfile.SpooledTemporaryFile) and value.name is None:
            value.seek(0)
            return value.read()
        value.flush()
        descriptor = os.dup(value.fileno())
        self._offsets_by_descriptor[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        return len(self._offsets_by_descriptor) - 1

    def send_to(self, connection: socket.socket) -> None:
        socket.send_fds(connection, [b"\0"], list(self._offsets_by_descriptor))
        connection.sendall(self._buffer.getvalue())

    def close(self) -> None:
        """Close the duplicates, and restore the offsets that they share with the originals."""
        while self._offsets_by_descriptor:
            descriptor, offset = self._offsets_by_descriptor.popitem()
            os.lseek(descriptor, offset, os.SEEK_SET)
            os.close(descriptor)
        self.clear_memo()
        self._buffer.close()


class _TaskUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], files: list[IO[bytes]]) -> None:
        super().__init__(stream)
        self._files = files

    def persistent_load(self, file_id: int | bytes) -> IO[bytes]:
        file = io.BytesIO(file_id) if isinstance(file_id, bytes) else self._files[file_id]
        file.seek(0)
        return file


class TaskProcess:
    """The parent's handle. `kill` may be called from any thread."""

    def __init__(self, settings: Settings) -> None:
        self._connection, child_connection = socket.socketpair()
        self._stream = self._connection.makefile("rb")
        with child_connection:
            self._process = subprocesses.spawn_child_process(
                __name__,
                settings,
                str(child_connection.fileno()),
                environment={"OPENBLAS_NUM_THREADS": "1"},
                descriptors=[child_connection.fileno()],
                niceness=NICENESS,
            )
        self.pid = self._process.pid

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run_task(self, task: SerializedTask, reserve_memory: Callable[[int], None]) -> Any:
        """Return the result of `task` or raise its error. Raise EOFError if the process exits.

        If `reserve_memory` raises, the process is left waiting, and must be closed.
        """
        try:
            task.send_to(self._connection)
            while (message := pickle.load(self._stream))[0] == "reserve":
                reserve_memory(message[1])
                self._connection.sendall(b"\0")
        except (ConnectionError, pickle.UnpicklingError) as error:
            raise EOFError from error
        kind, value = message
        if kind == "error":
            raise value
        return value

    def kill(self) -> None:
        """Kill the process, and any decoder process that it has started."""
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> int:
        """Kill the process, and return its exit code. It may be called again."""
        self.kill()
        self._stream.close()
        self._connection.close()
        with self._process:  # closes its stdin
            return self._process.wait()


def _serve_task(connection: socket.socket, descriptors: list[int]) -> None:
    """Receive one task, whose files are `descriptors`, and send its result."""
    reserved_bytes = 0

    def send_message(kind: str, value: Any) -> None:
        with connection.makefile("wb") as stream:
            pickle.dump((kind, value), stream, pickle.HIGHEST_PROTOCOL)

    def reserve_memory(byte_count: int) -> None:
        nonlocal reserved_bytes
        if byte_count > reserved_bytes:
            reserved_bytes = byte_count + RESERVATION_STEP_BYTES
            send_message("reserve", reserved_bytes)
            connection.recv(1)

    try:
        with ExitStack() as stack:
            files: list[IO[bytes]] = [
                stack.enter_context(os.fdopen(descriptor, "rb")) for descriptor in descriptors
            ]
            with connection.makefile("rb") as stream:
                task = _TaskUnpickler(stream, files).load()
            with handle_memory_requests(reserve_memory):
                result = task()
    except (ProblemError, OSError) as error:  # the API maps ENOSPC to status 507
        send_message("error", error)
    except MemoryError:
        send_message("error", MemoryError())
    except Exception:
        send_message("error", RuntimeError(f"a task process failed:\n{traceback.format_exc()}"))
    else:
        send_message("result", result)


def main() -> None:
    subprocesses.register_parent_exit_handler(lambda: os._exit(1))
    disable_fork_start_method()
    settings = Settings()
    logs.configure_logging(settings)
    tempfile.tempdir = str(settings.data_dir.resolve())
    with suppress(OSError):  # oom_score_adj exists only on Linux
        OOM_SCORE_PATH.write_text("1000")  # the OOM killer then prefers this process
    connection = socket.socket(fileno=int(sys.argv[1]))
    while (message := socket.recv_fds(connection, 1, MAX_DESCRIPTORS))[0]:
        _serve_task(connection, message[1])


if __name__ == "__main__":
    main()
