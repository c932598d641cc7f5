"""Corrupt and oversized scans are rejected with file name and cause, in bounded time and memory."""

import io
import os
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.scans.load import READERS_BY_FORMAT, infer_format, load_scan
from support.files import RANDOM_POINTS, encode_in_all_formats, make_pcd_bytes, make_ply_bytes

XYZ = RANDOM_POINTS[:200]
CONTENT_BY_FILE_NAME = encode_in_all_formats(XYZ)
INPUT_ERRORS = (BadInputError, TooLargeError)
FILES_WITHOUT_POINT_COUNT = ("s.bin", "s.xyz", "s.csv")  # valid if truncated between two points
FUZZER_SCRIPT = Path(__file__).with_name("fuzz_readers.py")
TESTS_DIRECTORY = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")
@pytest.mark.parametrize("iteration_count", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_readers_handle_fuzzed_files_within_time_and_memory_limits(iteration_count):
    python_path = os.pathsep.join([str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, FUZZER_SCRIPT, "0", str(iteration_count)],
        env=os.environ | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, f"{result.stdout.splitlines()[-1:]}\n{result.stderr}"


@pytest.mark.parametrize("format", READERS_BY_FORMAT)
def test_load_scan_rejects_empty_file(format):
    with pytest.raises(BadInputError, match=f"s.{format}.*empty"):
        load_scan(b"", name=f"s.{format}")


@pytest.mark.parametrize(
    "file_name",
    [file_name for file_name in CONTENT_BY_FILE_NAME if file_name not in FILES_WITHOUT_POINT_COUNT],
)
def test_load_scan_rejects_truncated_file(file_name):
    for length in np.random.default_rng(0).integers(
        1, len(CONTENT_BY_FILE_NAME[file_name]) - 70, 30
    ):
        with pytest.raises(BadInputError, match=file_name):
            load_scan(CONTENT_BY_FILE_NAME[file_name][:length], name=file_name)


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_load_scan_never_misreads_file_with_wrong_extension(file_name):
    for format in READERS_BY_FORMAT.keys() - {infer_format(file_name)}:
        try:
            xyz = load_scan(CONTENT_BY_FILE_NAME[file_name], name=f"s.{format}").xyz
        except BadInputError as error:
            assert error.file == f"s.{format}"
        else:
            np.testing.assert_allclose(xyz, XYZ, atol=1e-6)
    if infer_format(file_name) in ("npy", "ply", "pcd", "las", "e57"):
        with pytest.raises(BadInputError, match=f"format={infer_format(file_name)}"):
            load_scan(CONTENT_BY_FILE_NAME[file_name], name="s.txt")


def make_overstated_las(file_name, declared_count):
    return (
        CONTENT_BY_FILE_NAME[file_name][:247]
        + struct.pack("<Q", declared_count)
        + CONTENT_BY_FILE_NAME[file_name][255:]
    )


def make_overstated_npy(declared_count):
    return CONTENT_BY_FILE_NAME["s.npy"].replace(
        b"(200, 3), }" + b" " * 7, b"(%d, 3), }" % declared_count
    )


def make_overstated_npz(declared_count):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("points.npy", make_overstated_npy(declared_count))
    return buffer.getvalue()


def make_overstated_png(side_length):
    header = b"IHDR" + struct.pack(">II5B", side_length, side_length, 16, 0, 0, 0, 0)
    prefix = b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header))
    return prefix + b"\0\0\0\0IDAT"


OVERSTATED_COUNT = 4_000_000_000
OVERSTATED_FILES = {
    "s.npy": make_overstated_npy(OVERSTATED_COUNT),
    "s.npz": make_overstated_npz(OVERSTATED_COUNT),
    "s.ply": make_ply_bytes(XYZ, declared_count=OVERSTATED_COUNT),
    "text.ply": make_ply_bytes(XYZ, "ascii", declared_count=OVERSTATED_COUNT),
    **{
        f"{encoding}.pcd": make_pcd_bytes(XYZ, encoding, OVERSTATED_COUNT)
        for encoding in ("ascii", "binary", "binary_compressed")
    },
    "s.las": make_overstated_las("s.las", OVERSTATED_COUNT),
    "s.laz": make_overstated_las("s.laz", OVERSTATED_COUNT),
    "s.pts": CONTENT_BY_FILE_NAME["s.pts"].replace(b"200", b"%d" % OVERSTATED_COUNT, 1),
    "s.e57": CONTENT_BY_FILE_NAME["s.e57"].replace(
        b'recordCount="200">\n       ', b'recordCount="%d">\n' % OVERSTATED_COUNT
    ),
    "s.png": make_overstated_png(100_000),
}


@pytest.mark.parametrize("file_name", OVERSTATED_FILES)
def test_load_scan_rejects_overstated_point_count(file_name):
    with pytest.raises(INPUT_ERRORS, match=rf"{file_name}.*declares.*\d,?000,?000,?000"):
        load_scan(OVERSTATED_FILES[file_name], name=file_name)


def test_load_scan_rejects_files_over_size_limits(tmp_path):
    sparse_path = tmp_path / "s.npy"
    with sparse_path.open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(TooLargeError, match="exceeds the limit"):
        load_scan(sparse_path)
    for file_name, data in (("s.xyz", b"\n" * 51_000_000), ("s.json", b" " * (65 << 20))):
        with pytest.raises(TooLargeError, match="exceeds the limit"):
            load_scan(data, name=file_name)
