"""Measurement of the memory that this process and its children can still allocate."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


class MemoryStatus(NamedTuple):
    free_bytes: int
    limit_bytes: int


class _CgroupLayout(NamedTuple):
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat; the kernel reclaims these pages


# By the controller's name, which is also its directory. It is empty in cgroup v2.
CGROUP_LAYOUTS = {
    "": _CgroupLayout("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _CgroupLayout(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def _read_cgroup_status(directory: Path, layout: _CgroupLayout) -> MemoryStatus:
    limit_bytes = int((directory / layout.limit_file).read_text())
    usage_bytes = int((directory / layout.usage_file).read_text())
    counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    page_cache_bytes = sum(int(counters.get(key, 0)) for key in layout.page_cache_keys)
    return MemoryStatus(limit_bytes - usage_bytes + page_cache_bytes, limit_bytes)


def _iterate_cgroup_statuses() -> Iterator[MemoryStatus]:
    """Yield the status of each cgroup that limits this process: its own, and the ancestors."""
    membership = CGROUP_MEMBERSHIP_PATH.read_text() if CGROUP_MEMBERSHIP_PATH.exists() else ""
    for line in membership.splitlines():
        _, controller, path_text = line.split(":", 2)
        if layout := CGROUP_LAYOUTS.get(controller):
            path = PurePosixPath(path_text.lstrip("/"))
            for ancestor in (path, *path.parents):
                # A container may see only its own cgroup, as the root. No limit is written "max".
                with suppress(OSError, ValueError):
                    yield _read_cgroup_status(CGROUP_ROOT / controller / ancestor, layout)


def measure_resident_bytes(pid: int | None = None) -> int:
    """Return the resident memory of process `pid` and its descendants, or 0 if it has exited."""
    resident_bytes = 0
    with suppress(psutil.NoSuchProcess):
        root_process = psutil.Process(pid)
        for process in (root_process, *root_process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                resident_bytes += process.memory_info().rss
    return resident_bytes


def measure_memory(limit_bytes: int | None = None) -> MemoryStatus:
    """Return the tightest of the machine's memory, the container's limit and `limit_bytes`."""
    machine_memory = psutil.virtual_memory()
    statuses = [MemoryStatus(machine_memory.available, machine_memory.total)]
    statuses += _iterate_cgroup_statuses()
    if limit_bytes:
        statuses.append(MemoryStatus(limit_bytes - measure_resident_bytes(), limit_bytes))
    return min(statuses)
