"""Format-specific behaviour of the scan readers, on real and synthetic files."""

import csv
import json

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.frames import resolve_frame
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import encode_npy, load_scan
from coteach3d.core.io.scans.ply import load_ply_mesh
from coteach3d.core.validation.report import inspect_scan
from support.files import (
    RANDOM_POINTS,
    encode_in_all_formats,
    make_e57_bytes,
    make_las_bytes,
    make_npz_bytes,
    make_png_bytes,
)

XYZ = RANDOM_POINTS[:60]
CONTENT_BY_FILE_NAME = encode_in_all_formats(XYZ)
DEPTH_PNG = make_png_bytes(np.array([[0, 0, 0, 0]] * 2 + [[0, 1000, 65535, 2000]], np.uint16))


def parse_scan(file_name, data, **options):
    return load_scan(data, ScanOptions(**options), file_name, with_colour=True)


def test_real_files_match_expected_counts_and_bounds(real_data_directory):
    directory = real_data_directory / "formats"
    with (directory / "expected.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert len(rows) == len(list(directory.iterdir())) - 1
    for row in rows:
        path = directory / row["file"]
        report = inspect_scan(path, ScanOptions())
        if row["finite_points"] == "refused: no z":
            assert "no z" in report.problems[0].cause
            continue
        point_count, bounds = report.points, [report.min, report.max]
        if path.suffix == ".ply" and len((mesh := load_ply_mesh(path.read_bytes())).faces):
            point_count, bounds = len(mesh.vertices), [mesh.vertices.min(0), mesh.vertices.max(0)]
            assert report.points > point_count, path.name  # its faces are sampled
            assert (np.subtract(report.min, bounds[0]) > -1e-6).all(), path.name
            assert (np.subtract(report.max, bounds[1]) < 1e-6).all(), path.name
        assert (report.problems, point_count) == ([], int(row["finite_points"])), path.name
        if point_count:
            expected = [np.array(row[bound].split(), float) for bound in ("min_xyz", "max_xyz")]
            np.testing.assert_allclose(bounds, expected, rtol=0, atol=6e-4)


def test_real_files_match_expected_units_and_colours(real_data_directory):
    def load_real_scan(file_name):
        return load_scan(real_data_directory / "formats" / file_name, with_colour=True)

    file_names = ("autzen_trim.laz", "1_4_w_evlr.laz", "simple.las", "bunnyFloat.e57")
    assert [load_real_scan(file_name).unit for file_name in file_names] == ["ft", "ft", None, "m"]
    assert load_real_scan("test.pts").colour[0].tolist() == [97, 59, 38]
    assert load_real_scan("test.pts").intensity[0] == pytest.approx((2048 - 1035) / 4095)
    assert load_real_scan("simple.las").colour.max() == 249  # 8-bit values in a 16-bit field
    assert load_real_scan("diamond.xyz").colour is None  # the extra columns are normals
    assert load_real_scan("nuscenes_lidar_top.pcd.bin").intensity.max() == 1


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_load_scan_returns_same_points_for_every_format(file_name):
    scan = parse_scan(file_name, CONTENT_BY_FILE_NAME[file_name])
    np.testing.assert_allclose(scan.xyz, XYZ, rtol=0, atol=1e-6)
    if file_name.endswith((".pcd", ".las", ".laz", ".e57")):
        assert (scan.colour == [10, 20, 30]).all()


@pytest.mark.parametrize("scale", [1, 255, 65535])
def test_load_scan_infers_colour_scale(scale):
    points = np.c_[XYZ, np.tile([0, 0.2 * scale, scale], (len(XYZ), 1))]
    assert (parse_scan("s.npy", encode_npy(points)).colour == [0, 51, 255]).all()


def test_las_reader_keeps_georeferenced_precision():
    utm_xyz = XYZ + np.array([500_000, 5_400_000, 300])
    scan = parse_scan("s.laz", make_las_bytes(utm_xyz, True))
    np.testing.assert_allclose(scan.xyz, utm_xyz, rtol=0, atol=1e-5)


def test_e57_reader_applies_scan_poses():
    quaternion = [0.5**0.5, 0, 0, 0.5**0.5]  # 90 degrees about z
    data = make_e57_bytes((XYZ, [1.0, 0, 0, 0], [0.0, 0, 0]), (XYZ, quaternion, [5e6, 0, 1]))
    transformed_xyz = np.c_[5e6 - XYZ[:, 1], XYZ[:, 0], XYZ[:, 2] + 1]
    expected = np.r_[XYZ, transformed_xyz]
    np.testing.assert_allclose(parse_scan("s.e57", data).xyz, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("column_count", [3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize("attribute_range", [(0, 1), (0, 255), (-1, 1)])
def test_bin_reader_infers_kitti_layout_or_requires_columns(column_count, attribute_range):
    xyz = RANDOM_POINTS[:840] * 20 - 10  # 840 is divisible by every column count
    attributes = np.random.default_rng(0).uniform(*attribute_range, (840, column_count - 3))
    data = np.c_[xyz, attributes].astype("<f4").tobytes()
    np.testing.assert_allclose(parse_scan("s.bin", data, columns=column_count).xyz, xyz, atol=1e-5)
    if column_count == 4 and attribute_range[0] == 0:
        np.testing.assert_allclose(parse_scan("s.bin", data).xyz, xyz, atol=1e-5)
    else:
        with pytest.raises(BadInputError, match="`columns`"):
            parse_scan("s.bin", data)


def test_npz_reader_requires_array_option_only_when_ambiguous():
    for arrays in (
        {"scan": XYZ},
        {"normals": -XYZ, "pc": XYZ},
        dict(zip("xyz", XYZ.T, strict=True)),
    ):
        np.testing.assert_array_equal(parse_scan("s.npz", make_npz_bytes(**arrays)).xyz, XYZ)
    ambiguous_npz = make_npz_bytes(a=-XYZ, b=XYZ)
    with pytest.raises(BadInputError, match=r"a, b.*`array`"):
        parse_scan("s.npz", ambiguous_npz)
    np.testing.assert_array_equal(parse_scan("s.npz", ambiguous_npz, array="b").xyz, XYZ)


@pytest.mark.parametrize(
    "document",
    [
        [[1, 2, 3], [None, 0, 0]],
        {"Points": [{"z": 3, "X": 1, "y": 2, "label": "a"}]},
        {"x": [1], "y": [2], "z": [3]},
    ],
)
def test_json_reader_accepts_rows_objects_and_columns(document):
    assert parse_scan("s.json", json.dumps(document).encode()).xyz.tolist() == [[1, 2, 3]]


def test_depth_reader_back_projects_to_camera_frame():
    options = ScanOptions(intrinsics="[[10, 0, 2], [0, 20, 1.5], [0, 0, 1]]")
    scan = load_scan(DEPTH_PNG, options, "d.png")
    expected_metres = [[-0.1, 0.025, 1], [0.2, 0.05, 2]]
    np.testing.assert_allclose(scan.xyz, expected_metres)
    assert resolve_frame(scan, options)[0].up == "-y"
    scan_mm = parse_scan("d.png", DEPTH_PNG, intrinsics="10,20,2,1.5", unit="mm", depth_scale=5000)
    np.testing.assert_allclose(scan_mm.xyz, np.array(expected_metres) * 200)


@pytest.mark.parametrize(
    ("data", "intrinsics", "cause"),
    [
        (DEPTH_PNG, None, "`intrinsics`"),
        (DEPTH_PNG, "500,500,320,240", "is not inside the image of 4 x 3"),
        (make_png_bytes(np.zeros((3, 4, 3), np.uint8)), "10,20,2,1.5", "not a depth image"),
    ],
)
def test_depth_reader_rejects_invalid_image_or_intrinsics(data, intrinsics, cause):
    with pytest.raises(BadInputError, match=cause):
        parse_scan("d.png", data, intrinsics=intrinsics)
