"""Sampling of a point set by the hashes of its coordinates."""

import numpy as np
import pytest

from coteach3d.core.spatial.sampling import measure_spread, sample_points

RANDOM_XYZ = np.random.default_rng(0).uniform(0, 40, (64_000, 3))
GRID_XYZ = np.indices((40, 40, 40), np.float64).reshape(3, -1).T
for_each_cloud = pytest.mark.parametrize(
    "xyz",
    [RANDOM_XYZ, RANDOM_XYZ.astype(np.float32), GRID_XYZ],
    ids=["float64", "float32", "integers"],
)


def to_row_set(xyz):
    return set(map(tuple, xyz.tolist()))


@for_each_cloud
def test_sample_points_returns_distinct_uniform_subset(xyz):
    sample = sample_points(xyz, 6400)
    assert len(to_row_set(sample)) == len(sample) == pytest.approx(6400, abs=320)
    assert to_row_set(sample) <= to_row_set(xyz)
    block_counts = np.bincount((sample // 10).astype(int) @ (16, 4, 1), minlength=64)
    assert np.abs(block_counts - 100).max() < 40  # four standard deviations


@for_each_cloud
def test_sample_points_is_bit_identical_under_permutation(xyz):
    permuted_xyz = np.random.default_rng(1).permutation(xyz)
    np.testing.assert_array_equal(sample_points(permuted_xyz, 500), sample_points(xyz, 500))


@pytest.mark.parametrize("point_count", [0, 1, 2, 100])
def test_sample_points_returns_all_of_a_small_cloud(point_count):
    sample = sample_points(RANDOM_XYZ[:point_count], 100)
    assert sorted(sample.tolist()) == sorted(RANDOM_XYZ[:point_count].tolist())


@pytest.mark.parametrize("distinct_count", [1, 20])
def test_sample_points_returns_each_repeated_point_once(distinct_count):
    xyz = RANDOM_XYZ[:distinct_count]
    sample = sample_points(np.tile(xyz, (5000, 1)), 100)
    assert sorted(sample.tolist()) == sorted(xyz.tolist())


@pytest.mark.parametrize("point_count", [1, 11, 501])
def test_measure_spread_matches_median_and_quantile(point_count):
    sample = np.random.default_rng(0).standard_cauchy((point_count, 3))
    center, radius = measure_spread(sample)
    np.testing.assert_array_equal(center, np.median(sample, axis=0))
    assert radius == pytest.approx(np.quantile(np.linalg.norm(sample - center, axis=1), 0.9))
