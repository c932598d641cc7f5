"""The memory limit of a container, from a copy of the kernel's cgroup files."""

import pytest

from coteach3d.core.runtime import free_memory
from coteach3d.core.runtime.free_memory import measure_memory, measure_resident_bytes

V2_FILES = {
    "memory.max": "6000",
    "memory.current": "5000",
    "memory.stat": "anon 2000\nactive_file 1000\ninactive_file 1500\nshmem 500\n",
}
V1_FILES = {
    "memory.limit_in_bytes": "6000",
    "memory.usage_in_bytes": "5000",
    "memory.stat": "active_file 1\ntotal_active_file 1000\ntotal_inactive_file 1500\n",
}
UNLIMITED_V2_FILES = V2_FILES | {"memory.max": "max"}


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(free_memory, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(free_memory, "CGROUP_ROOT", tmp_path)

    def write_files(membership, files_by_directory):
        (tmp_path / "membership").write_text(membership)
        for directory, files in files_by_directory.items():
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / directory / name).write_text(text)

    return write_files


@pytest.mark.parametrize(
    ("membership", "files_by_directory"),
    [
        ("0::/\n", {".": V2_FILES}),
        ("0::/pod/container\n", {"pod": V2_FILES, "pod/container": UNLIMITED_V2_FILES}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n", {"memory": V1_FILES}),
    ],
    ids=["v2", "v2 ancestor", "v1 mounted as the root"],
)
def test_container_limit_counts_the_page_cache_as_free(
    write_cgroups, membership, files_by_directory
):
    write_cgroups(membership, files_by_directory)
    assert measure_memory() == (3500, 6000)


def test_explicit_limit_applies_to_the_resident_memory(write_cgroups):
    write_cgroups("0::/\n", {".": UNLIMITED_V2_FILES})
    assert measure_memory().limit_bytes > 1 << 30
    limit_bytes = measure_resident_bytes() + (100 << 20)
    status = measure_memory(limit_bytes)
    assert status.limit_bytes == limit_bytes
    assert status.free_bytes == pytest.approx(100 << 20, abs=20 << 20)
