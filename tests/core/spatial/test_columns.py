"""ColumnIndex, against a linear search."""

import math

import numpy as np
import pytest

from coteach3d.core.spatial.columns import ColumnIndex


def sample_clusters(rng):
    """Return [N, 3] float32 clusters of unequal densities, on both sides of the origin."""
    clusters = [
        rng.normal(rng.uniform(-6, 6, 3), deviation, (point_count, 3))
        for point_count, deviation in ((6000, 0.5), (2000, 3), (30, 10))
    ]
    return rng.permutation(np.concatenate(clusters)).astype(np.float32)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("max_count", [1, 100, 100_000])
def test_select_indices_returns_lowest_indices_in_the_box(max_count, seed):
    rng = np.random.default_rng(seed)
    points = sample_clusters(rng)
    columns = ColumnIndex(points, rng.uniform(0.5, 4))
    for center in [*points[:20, :2].astype(np.float64), np.array([500.0, -500])]:
        side_length = rng.uniform(0.2, 12)
        z_range = (
            (-math.inf, math.inf) if rng.random() < 0.5 else tuple(np.sort(rng.normal(0, 4, 2)))
        )
        min_corner = np.r_[center - side_length / 2, z_range[0]]
        max_corner = np.r_[center + side_length / 2, z_range[1]]
        expected = np.flatnonzero(((min_corner <= points) & (points < max_corner)).all(1))
        indices = columns.select_indices(center, side_length, max_count, z_range)
        np.testing.assert_array_equal(indices, expected[:max_count])


def test_select_indices_assigns_boundary_points_to_one_square():
    points = np.indices((8, 8, 1), np.float32).reshape(3, -1).T.copy() - np.float32([4, 4, 0])
    columns = ColumnIndex(points, 2.0)
    selections = [columns.select_indices(center, 2.0, 64) for center in columns.get_centers(1)]
    assert sorted(np.concatenate(selections)) == list(range(64))


@pytest.mark.parametrize("min_point_count", [1, 20, 100_000])
def test_get_centers_returns_sorted_columns_with_enough_points(min_point_count):
    points = sample_clusters(np.random.default_rng(0))
    cells, point_counts = np.unique(points[:, :2] // 2, axis=0, return_counts=True)
    expected = 2 * cells[point_counts >= min_point_count] + 1
    np.testing.assert_array_equal(ColumnIndex(points, 2.0).get_centers(min_point_count), expected)
