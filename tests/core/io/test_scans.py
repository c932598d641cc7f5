"""Valid and invalid variants of .npy and PLY scans."""

import io

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans.load import encode_npy, infer_format, read_scan
from support.files import RANDOM_POINTS, make_ply_bytes

XYZ = RANDOM_POINTS[:40]
VALID_FILES = {
    "plain.npy": encode_npy(XYZ),
    "coloured.npy": encode_npy(np.hstack([XYZ, XYZ])),
    "fortran.npy": encode_npy(np.asfortranarray(XYZ)),
    "big-endian.npy": encode_npy(XYZ.astype(">f8")),
    "organised.npy": encode_npy(XYZ.reshape(5, 8, 3)),
    "named.npy": encode_npy(np.rec.fromarrays(XYZ.T[::-1], names="Z,y,x")),
    "little.PLY": make_ply_bytes(XYZ),
    "big.ply": make_ply_bytes(XYZ, "binary_big_endian"),
    "text.ply": make_ply_bytes(XYZ, "ascii"),
    "wrapped.ply": make_ply_bytes(XYZ, "ascii").replace(b" 0.", b" \n0."),
    "faces-first.ply": make_ply_bytes(XYZ)
    .replace(b"element vertex", b"element face 2\nproperty list uchar uchar index\nelement vertex")
    .replace(b"end_header\n", b"end_header\n\3abc\4abcd"),
    "lists.ply": make_ply_bytes(np.insert(XYZ, [1, 1], [1, 7], axis=1), "ascii").replace(
        b"double x\n", b"double x\nproperty list uchar int views\n"
    ),
    "old-mac.ply": make_ply_bytes(XYZ, "ascii", newline="\r"),
    "windows.ply": make_ply_bytes(XYZ, "ascii", newline="\r\n"),
}


def parse_scan(file_name, data):
    return read_scan(data, infer_format(file_name), file_name)


def make_overstated_npy(declared_count):
    buffer = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (declared_count, 3)}
    np.lib.format.write_array_header_1_0(buffer, header)
    return buffer.getvalue() + XYZ.tobytes()


@pytest.mark.parametrize("file_name", VALID_FILES)
def test_read_scan_returns_same_points_for_every_variant(file_name):
    np.testing.assert_array_equal(parse_scan(file_name, VALID_FILES[file_name]).xyz, XYZ)


def test_read_scan_drops_and_counts_non_finite_points():
    points = np.vstack([XYZ, [0, np.nan, 0], [np.inf, 0, 0], [0, 0, 3e38]])
    scan = parse_scan("s.npy", encode_npy(points))
    assert (len(scan.xyz), scan.dropped_count) == (len(XYZ), 3)


INVALID_FILES = {  # file name -> (content, expected cause)
    "empty.npy": (b"", "cannot be read"),
    "pickle.npy": (encode_npy(np.array([{}], object)), "cannot be read"),
    "transposed.npy": (encode_npy(XYZ.T), "shape"),
    "two-columns.npy": (encode_npy(XYZ[:, :2]), "shape"),
    "strings.npy": (encode_npy(XYZ.astype(str)), "not real numbers"),
    "no-rows.npy": (encode_npy(XYZ[:0]), "no finite points"),
    "nan.npy": (encode_npy(XYZ * np.nan), "no finite points"),
    "utm.npy": (encode_npy((XYZ + 5_400_000).astype(np.float32)), "steps of 0.5.*float64"),
    "overstated.npy": (make_overstated_npy(10**12), "cannot be read"),
    "overstated.ply": (make_ply_bytes(XYZ, declared_count=10**12), "cannot be read"),
    "short.ply": (make_ply_bytes(XYZ, "ascii", declared_count=41), "declares 41"),
    "long.ply": (make_ply_bytes(XYZ, "ascii", declared_count=39), "the body has more"),
    "commas.ply": (make_ply_bytes(XYZ, "ascii").replace(b"0.", b"0,"), "cannot be read"),
    "wrong-extension.ply": (encode_npy(XYZ), "cannot be read"),
    "scan.fbx": (b"v 1 2 3", "not supported"),
}


@pytest.mark.parametrize("file_name", INVALID_FILES)
def test_read_scan_error_names_file_and_cause(file_name):
    data, cause = INVALID_FILES[file_name]
    with pytest.raises(BadInputError, match=f"{file_name}.*{cause}"):
        parse_scan(file_name, data)


@pytest.mark.parametrize("file_name", VALID_FILES)
def test_read_scan_rejects_truncated_file(file_name):
    for length in np.random.default_rng(0).integers(0, len(VALID_FILES[file_name]) - 25, 40):
        with pytest.raises(BadInputError):
            parse_scan(file_name, VALID_FILES[file_name][:length])
