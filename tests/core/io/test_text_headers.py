"""Column names of text scans, and their interaction with the `columns` option."""

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import load_scan
from support.files import RANDOM_POINTS

XYZ = RANDOM_POINTS[:200]
VELOVIEW_NAMES = ["intensity", "laser_id", "azimuth", "distance_m", "timestamp", "vertical_angle"]


def load_table(header, rows, delimiter=",", **options):
    lines = [delimiter.join(map(str, row)) for row in [header, *rows]]
    return load_scan("\n".join(lines).encode(), ScanOptions(**options), "s.csv")


@pytest.mark.parametrize(
    ("xyz_names", "expected_unit"),
    [
        ("Points_m_XYZ:0 Points_m_XYZ:1 Points_m_XYZ:2", "m"),
        ('"Points:0" "Points:1" "Points:2"', None),
        ("Points_0 Points_1 Points_2", None),
        ("position_x position_y position_z", None),
        ("Coordinate.X Coordinate.Y Coordinate.Z", None),
        ("PointX PointY PointZ", None),
    ],
)
@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_coordinate_columns_are_found_in_any_order(xyz_names, expected_unit, delimiter):
    rng = np.random.default_rng(0)
    names = np.array([*xyz_names.split(), *VELOVIEW_NAMES])
    rows = np.c_[XYZ, rng.integers(256, size=(len(XYZ), len(VELOVIEW_NAMES)))]
    for _ in range(3):
        order = rng.permutation(len(names))
        scan = load_table(names[order], rows[:, order], delimiter)
        np.testing.assert_array_equal(scan.xyz, XYZ)
        assert scan.unit == expected_unit


def test_error_quotes_header_verbatim():
    header = ["Pos_A", "Range (m)", "Point B"]
    with pytest.raises(BadInputError, match=r"header \(Pos_A,Range \(m\),Point B\) names no x"):
        load_table(header, XYZ)
    np.testing.assert_array_equal(load_table(header, XYZ, columns=3).xyz, XYZ)


def test_column_count_does_not_override_header_names():
    rows = np.c_[np.arange(len(XYZ)), XYZ]
    np.testing.assert_array_equal(load_table(["id", *"xyz"], rows, columns=4).xyz, XYZ)
    with pytest.raises(BadInputError, match="`columns` specifies 3 columns, but the scan has 4"):
        load_table(["id", *"xyz"], rows, columns=3)


@pytest.mark.parametrize("column_count", [3, 5])
def test_column_count_may_include_empty_outer_columns(column_count):
    rows = [["", *point, ""] for point in XYZ]
    np.testing.assert_array_equal(load_table([], rows, columns=column_count).xyz, XYZ)


def test_error_names_empty_coordinate_column():
    with pytest.raises(BadInputError, match="no row has a number for z"):
        load_table([*"xyzi"], [[x, y, "", z] for x, y, z in XYZ])
