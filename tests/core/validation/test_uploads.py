"""The work limits and the memory declarations of a dataset's check, and the cache of its scans."""

import io
import json
import struct
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from coteach3d.core.data.scan_cache import ScanCache
from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io import archives
from coteach3d.core.io.datasets import reader
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.runtime.memory import (
    MAX_IN_PROCESS_BYTES,
    MemoryNotReserved,
    handle_memory_requests,
)
from coteach3d.core.validation import work_limits
from coteach3d.core.validation.uploads import DatasetRequirements, check_upload, inspect_upload
from support.files import CRATE_BOX, RANDOM_POINTS, make_crate_files, make_npz_bytes, make_zip_bytes
from support.views import make_piano_files

REQUIREMENTS = DatasetRequirements(
    DatasetOptions(unit="m", up="z"),
    ["crate"],
    for_training=True,
    preprocessing=PreprocessingConfig(points=1024, voxel_mm=30),
)


def make_archive(files):
    return io.BytesIO(make_zip_bytes(files))


def make_filler_files(file_count):
    return {f"notes/{index}.md": b"" for index in range(file_count)}


def reject_large_request(byte_count):
    if byte_count > MAX_IN_PROCESS_BYTES:
        raise MemoryNotReserved(byte_count)


def test_archive_beyond_the_file_limit_is_checked_on_a_prefix(monkeypatch):
    scan_count = work_limits.PREFIX_LIMITS.max_scan_count
    files = {f"{index:02}.npy": encode_npy(RANDOM_POINTS[:100]) for index in range(scan_count)}
    files |= {"last.npy": b"?"}
    files |= {name.replace("npy", "json"): {"boxes": []} for name in files}
    files |= make_filler_files(work_limits.MAX_FULL_CHECK_FILES - len(files))
    with pytest.raises(BadInputError, match=r"last\.npy"):
        check_upload(make_archive(files), "d.zip", REQUIREMENTS)
    monkeypatch.setattr(reader, "read_scan", read_scan := Mock(wraps=reader.read_scan))
    assert check_upload(make_archive(files | {"extra.md": b""}), "d.zip", REQUIREMENTS) is None
    assert read_scan.call_count == scan_count


def test_expanded_size_selects_the_limits():
    with archives.open_zip_members(make_archive({"a.md": b""}), "d.zip") as (member,):
        assert [
            work_limits.select_limits([replace(member, size=size)])
            for size in (1 << 30, (1 << 30) + 1)
        ] == [work_limits.FULL_CHECK_LIMITS, work_limits.PREFIX_LIMITS]


@pytest.mark.parametrize(
    "limit_name", ["max_scan_count", "max_point_count", "max_pixel_count", "max_read_bytes"]
)
def test_each_limit_stops_the_check(monkeypatch, limit_name):
    requirements = replace(REQUIREMENTS, with_views=True)
    archive = make_archive(make_piano_files(2))
    assert check_upload(archive, "d.zip", requirements) == (0, [])
    limits = replace(work_limits.FULL_CHECK_LIMITS, **{limit_name: 1})
    monkeypatch.setattr(work_limits, "FULL_CHECK_LIMITS", limits)
    assert check_upload(archive, "d.zip", requirements) is None


LARGE_DATASETS = {
    "many files": lambda: make_crate_files() | make_filler_files(300),
    "large label file": lambda: make_crate_files(
        a_json=json.dumps({"boxes": [CRATE_BOX], "notes": " " * (3 << 20)})
    ),
    "compressed scan": lambda: make_crate_files(
        a_npy=None, a_npz=make_npz_bytes(points=np.ones((600_000, 3), np.float32))
    ),
    "large expanded size": lambda: make_crate_files(notes_md=bytes(17 << 20)),
}


@pytest.mark.parametrize("make_files", LARGE_DATASETS.values(), ids=LARGE_DATASETS)
def test_large_dataset_exceeds_the_in_process_allowance(make_files):
    archive = make_archive(make_files())
    with handle_memory_requests(reject_large_request):
        assert check_upload(make_archive(make_crate_files()), "d.zip", REQUIREMENTS) == (2, [])
        with pytest.raises(MemoryNotReserved):
            check_upload(archive, "d.zip", REQUIREMENTS)
        with pytest.raises(MemoryNotReserved):
            inspect_upload(archive, "d.zip", REQUIREMENTS, with_image=False)


def test_long_file_list_is_admitted_before_it_is_read(monkeypatch):
    content = bytearray(make_zip_bytes(make_filler_files(2000)))
    struct.pack_into("<HH", content, len(content) - 14, 1, 1)  # understate the entry count
    monkeypatch.setattr(archives.zipfile, "ZipFile", zip_file := Mock())
    with handle_memory_requests(reject_large_request), pytest.raises(MemoryNotReserved):
        check_upload(io.BytesIO(content), "d.zip", REQUIREMENTS)
    monkeypatch.setattr(archives, "MAX_CENTRAL_DIRECTORY_BYTES", 100_000)
    with pytest.raises(TooLargeError, match="file list"):
        check_upload(io.BytesIO(content), "d.zip", REQUIREMENTS)
    zip_file.assert_not_called()


def test_dataset_tasks_import_no_torch():
    script = "import sys, coteach3d.core.weak_labels.export; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_scan_cache_returns_equal_scans(tmp_path):
    files = make_crate_files(a_npy=encode_npy(RANDOM_POINTS.astype(np.float32)))
    with (
        archives.open_zip_members(make_archive(files), "d.zip") as members,
        closing(ScanCache(tmp_path)) as cache,
    ):
        samples = list(cache.record_scans(reader.read_dataset(members)))
        assert (cache.is_complete, len(samples)) == (True, 2)
        for sample, cached_sample in zip(samples, cache, strict=True):
            np.testing.assert_array_equal(cached_sample.scan.xyz, sample.scan.xyz, strict=True)
            assert replace(cached_sample, scan=None) == replace(sample, scan=None)
