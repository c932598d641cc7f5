"""Voxel averaging, against a NumPy reference."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from coteach3d.core.spatial.cells import AXIS_OFFSET, X_STEP, Y_STEP, Z_STEP
from coteach3d.core.spatial.voxels import (
    CHUNK_SIZE,
    GROWTH_FACTOR,
    INITIAL_CAPACITY,
    Voxels,
    average_points,
)

IDENTITY = np.eye(3, 4)


def sort_by_key(voxels):
    order = np.argsort(voxels.keys)
    return Voxels(*(values[order] for values in voxels))


def assert_matches_reference(xyz, voxels_from_scan):
    """Compare `average_points` with `np.unique`, and return the voxel count."""
    points = xyz @ voxels_from_scan[:, :3].T + voxels_from_scan[:, 3]
    point_keys = (np.floor(points).astype(np.int64) + AXIS_OFFSET) @ (X_STEP, Y_STEP, Z_STEP)
    keys, indices, point_counts = np.unique(point_keys, return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(indices, values) for values in points.T])
    voxels = sort_by_key(average_points(xyz, voxels_from_scan))
    np.testing.assert_array_equal(voxels.keys, keys)
    np.testing.assert_array_equal(voxels.point_counts, point_counts)
    np.testing.assert_allclose(voxels.centroids, sums / point_counts[:, None], 2e-7, 2e-6)
    return len(keys)


@pytest.mark.parametrize("point_count", [1, 2, CHUNK_SIZE - 1, CHUNK_SIZE, CHUNK_SIZE + 1, 20_000])
def test_average_points_matches_reference_under_a_transform(point_count):
    rng = np.random.default_rng(point_count)
    voxels_from_scan = np.c_[3 * Rotation.random(rng=rng).as_matrix(), rng.normal(0, 20, 3)]
    assert_matches_reference(rng.normal(size=(point_count, 3)), voxels_from_scan)


@pytest.mark.parametrize("repeat_count", [1, 2])
@pytest.mark.parametrize(
    "voxel_count",
    [INITIAL_CAPACITY, INITIAL_CAPACITY + 1, GROWTH_FACTOR * (INITIAL_CAPACITY + 1) + 1000],
)
def test_average_points_keeps_sums_when_the_table_grows(voxel_count, repeat_count):
    rng = np.random.default_rng(0)
    cell_indices = np.tile(rng.permutation(voxel_count), repeat_count)
    corners = np.column_stack(np.unravel_index(cell_indices, (70, 70, 70))) - 35
    xyz = corners + rng.uniform(0.01, 0.99, corners.shape)
    assert assert_matches_reference(xyz, IDENTITY) == voxel_count


def test_average_points_is_bit_identical_under_permutation():
    rng = np.random.default_rng(0)
    xyz = rng.normal(0, 3, (30_000, 3))
    np.testing.assert_equal(
        *(sort_by_key(average_points(points, IDENTITY)) for points in (xyz, rng.permutation(xyz)))
    )


def test_average_points_clamps_distant_points_without_merging_them_with_near_ones():
    xyz = np.array([[-1e12, 0.5, 0.5], [0.5, 0.5, 0.5], [0.5, 0.5, 1e12]])
    centroids = sort_by_key(average_points(xyz, IDENTITY)).centroids
    np.testing.assert_allclose(centroids, xyz.clip(-AXIS_OFFSET, AXIS_OFFSET), rtol=1e-4)
