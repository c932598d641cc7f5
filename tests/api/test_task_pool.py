"""The task pool, with real child processes: admission by memory, ordering and cancellation."""

import gc
import io
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryFile

import pytest

from coteach3d.api.serving import memory_budget, process_scheduler
from coteach3d.api.serving.task_pool import MAX_IN_PROCESS_INPUT_BYTES, TaskPool
from coteach3d.core.errors import BadInputError, OverloadedError, UnavailableError
from coteach3d.core.runtime.free_memory import MemoryStatus
from coteach3d.core.runtime.memory import MAX_IN_PROCESS_BYTES
from coteach3d.core.settings import Settings
from support import tasks
from support.service import is_process_alive, wait_until

GB = 10**9
LARGE_BYTES = MAX_IN_PROCESS_BYTES + 1
MAX_QUEUED_TASKS = 3
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """A pool of two processes, on a machine that always has 10 GB free."""
    settings = Settings(data_dir=tmp_path_factory.mktemp("pool"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(Path(tasks.__file__).parents[1]), prepend=os.pathsep)
        monkeypatch.setattr(os, "cpu_count", lambda: 2)
        monkeypatch.setattr(
            memory_budget, "measure_memory", lambda _: MemoryStatus(10 * GB, 10 * GB)
        )
        with closing(TaskPool(settings, MAX_QUEUED_TASKS)) as task_pool:
            yield task_pool
            assert task_pool.scheduler.reserved_bytes == 0


def start_blocking_task(pool, marker_path, *byte_counts):
    future = pool.submit_task(partial(tasks.block_until_removed, marker_path, *byte_counts), 0)
    wait_until(marker_path.exists)
    return future


def test_task_runs_in_a_child_process_only_if_it_is_large(pool):
    assert pool.run_task(partial(tasks.get_pid, MAX_IN_PROCESS_BYTES), 0) == os.getpid()
    pid = pool.run_task(partial(tasks.get_pid, LARGE_BYTES), 0)
    assert pid != os.getpid()
    assert pool.run_task(partial(tasks.get_pid, 0), MAX_IN_PROCESS_INPUT_BYTES + 1) == pid
    assert os.getpriority(os.PRIO_PROCESS, pid) >= min(os.getpriority(os.PRIO_PROCESS, 0) + 1, 19)


def test_files_reach_the_process_and_stay_readable(pool):
    content = os.urandom(1 << 20)
    with (
        TemporaryFile() as plain_file,
        SpooledTemporaryFile(10) as disk_file,
        SpooledTemporaryFile() as memory_file,
    ):
        for file in (plain_file, disk_file, memory_file):
            file.write(content)
        plain_file.seek(0)
        assert (
            plain_file.read(5) == content[:5]
        )  # it now has a read buffer and an offset of its own
        task = partial(
            tasks.read_files, LARGE_BYTES, plain_file, disk_file, memory_file, io.BytesIO(content)
        )
        assert pool.run_task(task, 0) == [content] * 4
        assert plain_file.read() == content[5:]


@pytest.mark.parametrize(
    ("kind", "error_type", "code", "message"),
    [
        ("input", BadInputError, "invalid-option", r"a\.npy: bad\. Fix it\."),
        ("memory", UnavailableError, "insufficient-memory", "ran out of memory"),
        ("bug", RuntimeError, None, "KeyError: 'missing'"),
        ("killed", UnavailableError, "insufficient-memory", "ran out of memory"),
        ("exit", UnavailableError, "unavailable", "exited with code 3"),
    ],
)
def test_failure_in_a_process_is_reported_and_the_pool_recovers(
    pool, kind, error_type, code, message
):
    with pytest.raises(error_type, match=message) as error_info:
        pool.run_task(partial(tasks.raise_error, LARGE_BYTES, kind), 0)
    assert getattr(error_info.value, "code", None) == code
    assert pool.run_task(partial(tasks.get_pid, LARGE_BYTES), 0) != os.getpid()


def test_task_beyond_the_memory_is_rejected_permanently(pool):
    with pytest.raises(UnavailableError, match=r"needs about 11\.00 GB") as error_info:
        pool.run_task(partial(tasks.get_pid, 11 * GB), 0)
    assert error_info.value.code == "insufficient-memory"


def test_task_waits_until_another_releases_its_memory(pool, tmp_path):
    first_future = start_blocking_task(pool, tmp_path / "first", 6 * GB)
    second_future = pool.submit_task(partial(tasks.get_pid, 6 * GB), 0)
    with pytest.raises(TimeoutError):
        second_future.result(2)
    assert 6 * GB <= pool.scheduler.reserved_bytes < 7 * GB
    (tmp_path / "first").unlink()
    first_future.result(TIMEOUT_SECONDS)
    second_future.result(TIMEOUT_SECONDS)


def test_tasks_that_outgrow_their_reservations_together_both_finish(pool, tmp_path):
    marker_paths = [tmp_path / "first", tmp_path / "second"]
    futures = [start_blocking_task(pool, path, 4 * GB, 8 * GB) for path in marker_paths]
    for path in marker_paths:
        path.unlink()
    assert all(future.result(TIMEOUT_SECONDS) for future in futures)


def test_queue_is_bounded_and_prefers_smaller_tasks(pool, tmp_path):
    blocking_futures = [start_blocking_task(pool, tmp_path / name, LARGE_BYTES) for name in "ab"]
    (tmp_path / "queued.runs").touch()
    futures = []
    for byte_count in (5 * GB, 3 * GB, LARGE_BYTES):
        task = partial(tasks.block_until_removed, tmp_path / "queued", byte_count)
        futures.append(pool.submit_task(task, 0))
    wait_until(lambda: pool.scheduler.queued_task_count == MAX_QUEUED_TASKS)
    with pytest.raises(OverloadedError, match="3 large inputs"):
        pool.run_task(partial(tasks.get_pid, LARGE_BYTES), 0)
    assert pool.run_task(partial(tasks.get_pid, 0), 0) == os.getpid()
    (tmp_path / "a").unlink()
    end_times = [future.result(TIMEOUT_SECONDS) for future in futures]
    assert end_times == sorted(end_times, reverse=True)
    (tmp_path / "b").unlink()
    assert all(future.result(TIMEOUT_SECONDS) for future in blocking_futures)


def test_task_that_waits_for_memory_does_not_block_a_smaller_one(pool, tmp_path):
    first_future = start_blocking_task(pool, tmp_path / "first", 6 * GB)
    waiting_future = pool.submit_task(partial(tasks.get_pid, 6 * GB), 0)
    wait_until(lambda: pool.scheduler.queued_task_count)
    assert pool.submit_task(partial(tasks.get_pid, GB), 0).result(TIMEOUT_SECONDS)
    assert not waiting_future.done()
    (tmp_path / "first").unlink()
    assert first_future.result(TIMEOUT_SECONDS) and waiting_future.result(TIMEOUT_SECONDS)


def test_bulk_task_is_rejected_if_no_process_becomes_free(pool, tmp_path, monkeypatch):
    futures = [start_blocking_task(pool, tmp_path / name, LARGE_BYTES) for name in "ab"]
    monkeypatch.setattr(process_scheduler, "BULK_QUEUE_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(OverloadedError, match="no process was free"):
        pool.run_task(partial(tasks.get_pid, LARGE_BYTES), 0)
    for name, future in zip("ab", futures, strict=True):
        (tmp_path / name).unlink()
        future.result(TIMEOUT_SECONDS)


def test_finished_task_is_freed_without_garbage_collection(pool):
    gc.disable()
    try:
        future = pool.submit_task(partial(tasks.get_pid, LARGE_BYTES), 0)
        future.result(TIMEOUT_SECONDS)
        reference = weakref.ref(future)
        del future
        wait_until(lambda: reference() is None, 10)
    finally:
        gc.enable()


def test_bulk_tasks_leave_a_process_free(pool, tmp_path):
    marker_paths = [tmp_path / "first", tmp_path / "second"]
    with ThreadPoolExecutor(2) as executor:
        for path in marker_paths:
            executor.submit(pool.run_task, partial(tasks.block_until_removed, path, LARGE_BYTES), 0)
        wait_until(lambda: any(path.exists() for path in marker_paths))
        try:
            assert pool.submit_task(partial(tasks.get_pid, GB), 0).result(TIMEOUT_SECONDS)
        finally:
            for _ in marker_paths:
                wait_until(lambda: next(filter(Path.exists, marker_paths), None)).unlink()


def test_cancellation_kills_the_process_and_releases_its_memory(pool, tmp_path):
    future = start_blocking_task(pool, tmp_path / "task", GB)
    pid = int((tmp_path / "task").read_text())
    assert is_process_alive(pid)
    assert future.cancel()
    wait_until(lambda: not is_process_alive(pid) and pool.scheduler.reserved_bytes == 0, 30)


def test_scan_tasks_do_not_import_torch():
    code = (
        "import sys, coteach3d.api.kserve.inputs, coteach3d.api.serving.task_process;"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
