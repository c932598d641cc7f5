"""Inference and validation of the dtype and the column count of a .bin file."""

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import load_scan

POINT_COUNT = 1680  # divisible by every column count from 3 to 8


def make_rows(seed, column_count, attribute_scale=1):
    """Return a room with a random size and origin: x, y, z, then `column_count` - 3 attributes."""
    rng = np.random.default_rng(seed)
    size = rng.uniform([6, 6, 2], [12, 12, 3])
    xyz = (rng.random((POINT_COUNT, 3)) - rng.uniform(0, 0.5, 3)) * size
    xyz[: POINT_COUNT // 3, 2] = xyz[:, 2].min()
    return np.c_[xyz, rng.random((POINT_COUNT, column_count - 3)) * attribute_scale]


def load_bin(rows, dtype="<f4", **options):
    return load_scan(rows.astype(dtype).tobytes(), ScanOptions(**options), "s.bin", True)


@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
@pytest.mark.parametrize("column_count", range(3, 9))
def test_only_true_column_count_is_accepted(column_count, dtype):
    for seed, attribute_scale in enumerate([0, 1, 1, 255]):
        rows = make_rows(seed, column_count, attribute_scale)
        scan = load_bin(rows, dtype, columns=column_count)
        np.testing.assert_array_equal(scan.xyz, rows[:, :3].astype(dtype))
        for wrong_count in {3, 4, 5, 6, 7} - {column_count}:
            with pytest.raises(BadInputError, match=f"`columns`: {column_count} fits"):
                load_bin(rows, dtype, columns=wrong_count)


def test_column_names_with_wrong_count_are_rejected():
    with pytest.raises(BadInputError, match="6 fits"):
        load_bin(make_rows(0, 6), columns="x,y,z,intensity")


@pytest.mark.parametrize("column_count", [3, 6, 8])
def test_positive_values_are_not_mistaken_for_kitti_layout(column_count):
    with pytest.raises(BadInputError, match=f"`columns`: {column_count} fits"):
        load_bin(np.abs(make_rows(0, column_count, 255)))


@pytest.mark.parametrize("full_scale", [1, 255, 65535])
def test_kitti_layout_is_inferred_at_any_intensity_scale(full_scale):
    rows = make_rows(0, 4)
    scan = load_bin(rows * [1, 1, 1, full_scale])
    np.testing.assert_allclose(scan.xyz, rows[:, :3], atol=1e-6)
    np.testing.assert_allclose(scan.intensity, rows[:, 3], atol=1e-6)


@pytest.mark.parametrize(
    "convert", [np.float64, np.float32, np.round], ids=["full", "from float32", "integers"]
)
def test_float64_is_read_without_columns_option(convert):
    rows = convert(make_rows(0, 4) * [10, 10, 10, 1])
    np.testing.assert_array_equal(load_bin(rows, "<f8").xyz, rows[:, :3])


def test_float32_with_planar_points_and_no_returns_is_not_read_as_float64():
    rows = make_rows(0, 4) * [1, 1, 0, 1]
    rows[np.random.default_rng(0).random(POINT_COUNT) < 0.7] = 0
    xyz = load_bin(rows, columns=4).xyz
    np.testing.assert_allclose(xyz[xyz.any(1)], rows[rows.any(1), :3], atol=1e-6)


@pytest.mark.parametrize("beam_count", [2, 4, 16])
@pytest.mark.parametrize("column_count", [3, 4, 5])
def test_interleaved_beams_do_not_contradict_column_count(column_count, beam_count):
    rows = make_rows(0, column_count)
    rows[:, 2] = np.arange(POINT_COUNT) % beam_count / beam_count - 2
    np.testing.assert_allclose(load_bin(rows, columns=column_count).xyz, rows[:, :3], atol=1e-6)


def test_real_sweeps_are_read_with_and_without_columns_option(real_data_directory):
    paths = sorted(real_data_directory.rglob("*.bin"))
    assert paths
    for path in paths:
        column_count = 5 if "nuscenes" in path.name else 4
        expected = np.fromfile(path, "<f4").reshape(-1, column_count)[:, :3]
        for columns in (None, column_count):
            scan = load_scan(path, ScanOptions(columns=columns))
            np.testing.assert_array_equal(scan.xyz, expected)
