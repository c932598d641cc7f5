"""Fuzz the scan and dataset readers with corrupt files under a memory limit.

Usage: fuzz_readers.py SEED ITERATION_COUNT. This is a separate program because the limit applies
to the whole process, and a native decoder may abort it.
"""

import os
import pickle
import re
import resource
import struct
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.archives import ArchiveMember, list_directory_members, write_files
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.options import DatasetOptions, ScanOptions
from coteach3d.core.io.scans.load import load_scan
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.schemas.choices import LabelFormat
from coteach3d.core.validation.report import inspect_dataset
from support.files import CRATE_BOX, RANDOM_POINTS, encode_in_all_formats, make_png_bytes

MEMORY_HEADROOM_BYTES = 256 << 20
MAX_READ_SECONDS = 2
DEPTH_OPTIONS = ScanOptions(intrinsics=[9, 9, 8, 8])
EXTREME_INTEGERS = [b"\xff" * 4, b"\xff\xff\xff\x7f", struct.pack("<I", 40_000_000), bytes(4)]
EXTREME_TOKENS = [b"4000000000", b"-1", b"0", b"1e400", b"nan", b"null", b"[]", b"9" * 30]


def corrupt_bytes(data, rng):
    """Truncate `data`, insert an extreme binary or text number, or change one byte."""
    number_matches = list(re.finditer(rb"\d[\d.]*", data[:2000]))
    offset = rng.integers(rng.choice([min(len(data), 500), len(data)]))
    match rng.integers(4):
        case 0:
            return data[:offset]
        case 1:
            replacement = EXTREME_INTEGERS[rng.integers(len(EXTREME_INTEGERS))]
            return data[:offset] + replacement + data[offset + 4 :]
        case 2 if number_matches:
            start, end = number_matches[rng.integers(len(number_matches))].span()
            return data[:start] + EXTREME_TOKENS[rng.integers(len(EXTREME_TOKENS))] + data[end:]
    return data[:offset] + rng.bytes(1) + data[offset + 1 :]


def check_scan(file_name, data):
    options = DEPTH_OPTIONS if file_name.endswith(".png") else ScanOptions()
    try:
        load_scan(data, options, file_name, with_colour=True)
    except (BadInputError, TooLargeError) as error:
        assert error.file == file_name
        assert not isinstance(error.__cause__, MemoryError), error


def check_dataset(members, member_index, data):
    """Inspect `members` with `data` as the content of the member at `member_index`."""
    member = ArchiveMember(members[member_index].path, len(data), lambda size: data[:size])
    report = inspect_dataset(
        [*members[:member_index], member, *members[member_index + 1 :]], DatasetOptions(), []
    )
    assert report.scans or report.problems
    report.model_dump_json()


def list_cvat_exports():
    data_directory = os.environ.get("COTEACH3D_TEST_DATA")
    return sorted(Path(data_directory).glob("labels/cvat-*")) if data_directory else []


def generate_targets(directory):
    """Yield (file name, valid content, function that checks replacement content) for each file.

    An empty file is skipped, since it has no byte to corrupt.
    """
    scan_files = encode_in_all_formats(RANDOM_POINTS[:200]) | {
        "s.png": make_png_bytes(np.full((16, 16), 900, np.uint16))
    }
    yield from (
        (file_name, data, partial(check_scan, file_name)) for file_name, data in scan_files.items()
    )
    sample = LabelledScan("a", Scan(RANDOM_POINTS[:50]), [Box(**CRATE_BOX)])
    for format in get_args(LabelFormat):
        write_dataset(directory / format, [sample], format)
    annotations = {"gt_boxes_upright_depth": np.ones((1, 7)), "class": np.zeros(1)}
    files = {
        "sunrgbd_infos_val.pkl": pickle.dumps([{"pts_path": "a.bin", "annos": annotations}]),
        "points/a.bin": RANDOM_POINTS[:50].astype("<f4").tobytes(),
    }
    write_files(directory / "mmdetection3d", files.items())
    for dataset_directory in [*sorted(directory.iterdir()), *list_cvat_exports()]:
        members = list_directory_members(dataset_directory)
        for member_index, member in enumerate(members):
            if member.size and member.path.suffix in (".json", ".txt", ".xml", ".pkl"):
                file_name = f"{dataset_directory.name}/{member.path}"
                yield (
                    file_name,
                    member.read_prefix(member.size),
                    partial(check_dataset, members, member_index),
                )


def main(seed, iteration_count):
    with tempfile.TemporaryDirectory() as directory:
        targets = list(generate_targets(Path(directory)))
        for _, data, check_content in targets:  # loads every library before the limit is set
            check_content(data)
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_HEADROOM_BYTES,) * 2)
        for target_index, (file_name, data, check_content) in enumerate(targets):
            # Each E57 read starts a subprocess, so E57 gets a tenth of the iterations.
            for iteration in range(iteration_count // (10 if file_name.endswith("e57") else 1)):
                print(file_name, iteration, flush=True)
                start_time = time.process_time()
                rng = np.random.default_rng([seed, target_index, iteration])
                check_content(corrupt_bytes(data, rng))
                elapsed_seconds = time.process_time() - start_time
                assert elapsed_seconds < MAX_READ_SECONDS, (
                    f"{file_name} took {elapsed_seconds:.1f} s"
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
