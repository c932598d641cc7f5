"""The pool that parses users' input: a small task on a thread, a large one in a child process.

A task is a picklable callable without side effects, since it may be aborted and run again. It
declares its needs through `core.runtime.memory`, and seeks its files before it reads them. Its
module must not import torch, which would double the memory and the start-up time of a process.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from coteach3d.api.serving.memory_budget import MemoryBudget, make_memory_error
from coteach3d.api.serving.process_scheduler import ProcessScheduler, QueuedTask
from coteach3d.api.serving.task_process import SerializedTask
from coteach3d.core.runtime.memory import (
    MAX_IN_PROCESS_BYTES,
    MemoryNotReserved,
    handle_memory_requests,
)
from coteach3d.core.settings import Settings

MAX_IN_PROCESS_INPUT_BYTES = 16 << 20
MIN_THREAD_COUNT = 4
MIN_PROCESS_COUNT = 2  # so that one long task does not block the others
MAX_WORKER_COUNT = 8  # of threads, and of processes
CPUS_PER_PROCESS = 4


def _check_in_process_limit(byte_count: int) -> None:
    if byte_count > MAX_IN_PROCESS_BYTES:
        raise MemoryNotReserved(byte_count)


class TaskPool:
    def __init__(self, settings: Settings, max_queued_tasks: int) -> None:
        cpu_count = os.cpu_count() or 1
        thread_count = min(max(cpu_count, MIN_THREAD_COUNT), MAX_WORKER_COUNT)
        process_count = min(max(cpu_count // CPUS_PER_PROCESS, MIN_PROCESS_COUNT), MAX_WORKER_COUNT)
        budget = MemoryBudget(settings.memory_limit, thread_count * MAX_IN_PROCESS_BYTES)
        self.scheduler = ProcessScheduler(settings, budget, process_count, max_queued_tasks)
        self._thread_executor = ThreadPoolExecutor(thread_count, "task")

    def _start_task(
        self, task: Callable[[], Any], input_bytes: int, future: Future[Any], is_bulk: bool
    ) -> None:
        """Complete `future` on this thread if `task` is small, and otherwise enqueue `task`."""
        if future.cancelled():
            return
        with suppress(InvalidStateError):  # `future` was cancelled meanwhile
            try:
                byte_count = MAX_IN_PROCESS_BYTES
                if input_bytes <= MAX_IN_PROCESS_INPUT_BYTES:
                    try:
                        with handle_memory_requests(_check_in_process_limit):
                            result = task()
                        return future.set_result(result)
                    except MemoryNotReserved as error:
                        byte_count = error.byte_count
                queued_task = QueuedTask(SerializedTask(task), byte_count, future, is_bulk)
                self.scheduler.enqueue_task(queued_task)
            except MemoryError:
                future.set_exception(make_memory_error())
            except Exception as error:
                future.set_exception(error)

    def submit_task[Result](self, task: Callable[[], Result], input_bytes: int) -> Future[Result]:
        """Start `task`, whose input has `input_bytes`. Cancelling the future stops a large task."""
        future: Future[Result] = Future()
        self._thread_executor.submit(self._start_task, task, input_bytes, future, is_bulk=False)
        return future

    def run_task[Result](self, task: Callable[[], Result], input_bytes: int) -> Result:
        """Block until `task`, which reads a dataset, ends. A small one runs on the calling thread.

        If memory is lacking, the error has the code `insufficient-memory`. If no process becomes
        free in time, it is an OverloadedError.
        """
        future: Future[Result] = Future()
        self._start_task(task, input_bytes, future, is_bulk=True)
        return future.result()

    def close(self) -> None:
        """Cancel every large task, and stop the processes."""
        self._thread_executor.shutdown(cancel_futures=True)
        self.scheduler.close()
