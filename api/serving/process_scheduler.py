"""Scheduling of large tasks onto child processes, by size, age and free memory."""

import signal
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from coteach3d.api.serving.memory_budget import Capacity, MemoryBudget, make_memory_error
from coteach3d.api.serving.task_process import SerializedTask, TaskProcess
from coteach3d.core.errors import OverloadedError, ProblemError, UnavailableError
from coteach3d.core.runtime.memory import MemoryNotReserved
from coteach3d.core.settings import Settings

# A queued task yields to smaller ones for this long per byte that it needs, and no longer.
DELAY_SECONDS_PER_BYTE = 30 / 1e9
POLL_INTERVAL_SECONDS = 0.5  # while tasks are queued, since free memory changes without notice
IDLE_TIMEOUT_SECONDS = 300  # then all idle processes but one exit
# The caller of a bulk task holds a thread while it waits.
MAX_QUEUED_BULK_TASKS = 8
BULK_QUEUE_TIMEOUT_SECONDS = 30
RETRY_REMEDY = "Retry after 1 s."


@dataclass(slots=True, eq=False)
class QueuedTask:
    task: SerializedTask
    byte_count: int  # its reservation
    future: Future[Any]  # pending until the task ends, so that it is cancellable
    is_bulk: bool  # it reads a whole dataset; such tasks leave one process to the others
    enqueue_time: float = field(default_factory=time.monotonic)

    def get_deadline(self) -> float:
        return self.enqueue_time + DELAY_SECONDS_PER_BYTE * self.byte_count

    def set_outcome(self, result: Any = None, error: BaseException | None = None) -> None:
        self.task.close()
        with suppress(InvalidStateError):  # the future was cancelled
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(result)


def _make_exit_error(exit_code: int) -> ProblemError:
    if exit_code == -signal.SIGKILL:
        return make_memory_error()
    cause = f"the process that read the input exited with code {exit_code}"
    if -exit_code in (signal.SIGTERM, signal.SIGINT):
        return OverloadedError(cause, remedy=RETRY_REMEDY)
    return UnavailableError(cause)


class ProcessScheduler:
    """Thread-safe. Processes start on demand, and one is killed if its task is cancelled."""

    def __init__(
        self, settings: Settings, budget: MemoryBudget, process_count: int, max_queued_tasks: int
    ) -> None:
        self._settings = settings
        self._budget = budget
        self._process_count = process_count
        self._max_queued_tasks = max_queued_tasks
        self._queue: list[QueuedTask] = []
        self._tasks_by_process: dict[TaskProcess, QueuedTask] = {}
        self._idle_processes: list[TaskProcess] = []  # a stack, so that a warm one is preferred
        self._is_open = True
        self._lock = threading.Lock()
        self._wake_event = threading.Event()
        self._dispatcher = threading.Thread(
            target=self._dispatch_tasks, name="dispatcher", daemon=True
        )
        self._dispatcher.start()

    @property
    def queued_task_count(self) -> int:
        return len(self._queue)

    @property
    def reserved_bytes(self) -> int:
        return sum(task.byte_count for task in list(self._tasks_by_process.values()))

    def enqueue_task(self, queued_task: QueuedTask) -> None:
        with self._lock:
            bulk_count = sum(task.is_bulk for task in self._queue) if queued_task.is_bulk else 0
            if not self._is_open:
                error = OverloadedError("the service is stopping", remedy=RETRY_REMEDY)
            elif len(self._queue) >= self._max_queued_tasks or bulk_count >= MAX_QUEUED_BULK_TASKS:
                cause = (
                    f"{len(self._queue)} large inputs are waiting to be read, which is the limit"
                )
                error = OverloadedError(cause, remedy=RETRY_REMEDY)
            else:
                self._queue.append(queued_task)
                # A callback that referenced `queued_task` would keep its result in a cycle.
                queued_task.future.add_done_callback(self._wake_dispatcher)
                self._wake_event.set()
                return
        queued_task.set_outcome(error=error)

    def close(self) -> None:
        """Cancel every task, and stop the processes."""
        with self._lock:
            self._is_open = False
            for queued_task in (*self._queue, *self._tasks_by_process.values()):
                queued_task.future.cancel()
            self._wake_event.set()
        self._dispatcher.join()

    def _wake_dispatcher(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._wake_event.set()

    def _measure_capacity(self, process: TaskProcess | None) -> Capacity:
        reservations_by_pid = {
            busy_process.pid: queued_task.byte_count
            for busy_process, queued_task in self._tasks_by_process.items()
        }
        return self._budget.measure_capacity(process.pid if process else None, reservations_by_pid)

    def _close_idle_processes(self, retained_count: int) -> None:
        while len(self._idle_processes) > retained_count:
            self._idle_processes.pop(0).close()

    def _remove_task(self, queued_task: QueuedTask, error: Exception | None = None) -> None:
        self._queue.remove(queued_task)
        queued_task.set_outcome(error=error)

    def _discard_ended_tasks(self) -> None:
        for process, queued_task in self._tasks_by_process.items():
            if queued_task.future.cancelled():
                process.kill()
        for queued_task in self._queue.copy():
            waiting_seconds = time.monotonic() - queued_task.enqueue_time
            if queued_task.future.cancelled():
                self._remove_task(queued_task)
            elif queued_task.is_bulk and waiting_seconds > BULK_QUEUE_TIMEOUT_SECONDS:
                cause = f"no process was free to read the dataset for {waiting_seconds:.0f} s"
                self._remove_task(queued_task, OverloadedError(cause, remedy=RETRY_REMEDY))

    def _select_task(self) -> QueuedTask | None:
        """Return the first task that fits in the next process, and fail those that never can."""
        for process in [process for process in self._idle_processes if not process.is_alive()]:
            self._idle_processes.remove(process)
            process.close()
        next_process = self._idle_processes[-1] if self._idle_processes else None
        capacity = self._measure_capacity(next_process)
        running_tasks = self._tasks_by_process.values()
        can_start_bulk = sum(task.is_bulk for task in running_tasks) < self._process_count - 1
        for queued_task in sorted(self._queue, key=QueuedTask.get_deadline):
            if queued_task.byte_count > capacity.available_bytes and self._idle_processes[1:]:
                self._close_idle_processes(retained_count=1)
                capacity = self._measure_capacity(next_process)
            if queued_task.byte_count <= capacity.available_bytes:
                if can_start_bulk or not queued_task.is_bulk:
                    return queued_task
            elif not running_tasks or queued_task.byte_count > capacity.max_bytes:
                self._remove_task(queued_task, capacity.make_error(queued_task.byte_count))
            elif time.monotonic() > queued_task.get_deadline():
                break  # no later task may take the memory that it is waiting for
        return None

    def _start_tasks(self) -> None:
        while self._queue and len(self._tasks_by_process) < self._process_count:
            if not (queued_task := self._select_task()):
                return
            try:
                idle_processes = self._idle_processes
                process = idle_processes.pop() if idle_processes else TaskProcess(self._settings)
            except OSError as error:
                cause = f"a process to read the input cannot be started: {error.strerror}"
                self._remove_task(queued_task, OverloadedError(cause, remedy=RETRY_REMEDY))
                continue
            self._queue.remove(queued_task)
            self._tasks_by_process[process] = queued_task
            threading.Thread(
                target=self._run_task, args=(process, queued_task), daemon=True
            ).start()

    def _dispatch_tasks(self) -> None:
        while True:
            self._wake_event.clear()
            with self._lock:
                self._discard_ended_tasks()
                self._start_tasks()
                if not (self._is_open or self._tasks_by_process):
                    self._close_idle_processes(retained_count=0)
                    return
                timeout_seconds = POLL_INTERVAL_SECONDS if self._queue else IDLE_TIMEOUT_SECONDS
            if not self._wake_event.wait(timeout_seconds) and not self._queue:
                with self._lock:
                    self._close_idle_processes(retained_count=1)

    def _grow_reservation(self, process: TaskProcess, byte_count: int) -> None:
        with self._lock:
            queued_task = self._tasks_by_process[process]
            if byte_count > queued_task.byte_count:
                if byte_count > self._measure_capacity(process).available_bytes:
                    raise MemoryNotReserved(byte_count)
                queued_task.byte_count = byte_count

    def _run_task(self, process: TaskProcess, queued_task: QueuedTask) -> None:
        result = None
        error: BaseException | None = None
        is_reusable = True
        try:
            result = process.run_task(queued_task.task, partial(self._grow_reservation, process))
        except MemoryNotReserved as memory_error:
            # It starts again, since two tasks that waited with their memory could deadlock.
            error = memory_error
            is_reusable = False
        except EOFError:
            error = _make_exit_error(process.close())
            is_reusable = False
        except MemoryError:
            error = make_memory_error()
            is_reusable = False
        except Exception as task_error:
            error = task_error
        with self._lock:
            del self._tasks_by_process[process]
            if is_reusable and not queued_task.future.cancelled():
                self._idle_processes.append(process)
            else:
                process.close()
            if isinstance(error, MemoryNotReserved):
                queued_task.byte_count = error.byte_count
                self._queue.append(queued_task)
            self._wake_event.set()
        if not isinstance(error, MemoryNotReserved):
            queued_task.set_outcome(result, error)
