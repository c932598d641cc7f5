"""Surfels, against the eigenvectors of each cell's covariance."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from coteach3d.core.spatial import surfels

CELL_COUNT = 300


def sample_cells(point_count, deviations):
    """Return [CELL_COUNT, point_count, 3] Gaussian clusters with `deviations` [3], in any pose."""
    rng = np.random.default_rng(0)
    rotations = Rotation.random(CELL_COUNT, rng=rng).as_matrix()
    rotations[:3] = [np.roll(np.eye(3), shift, axis=0) for shift in range(3)]
    clusters = rng.normal(0, deviations, (CELL_COUNT, point_count, 3)) @ rotations
    return clusters + rng.normal(0, 30, (CELL_COUNT, 1, 3))


def fit_cells(clusters):
    cell_indices = np.arange(CELL_COUNT, dtype=np.int32).repeat(clusters.shape[1])
    moments = surfels._accumulate_moments(clusters.reshape(-1, 3), cell_indices, CELL_COUNT)
    return surfels.Surfels(*surfels._fit_planes(moments))


def sample_sphere(point_count):
    points = np.random.default_rng(0).normal(size=(point_count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize("thickness", [0, 0.02, 0.2])
@pytest.mark.parametrize("point_count", [11, 60])
def test_fit_planes_matches_eigh(point_count, thickness):
    clusters = sample_cells(point_count, (1, 0.8, thickness))
    centers, normals, planarity = fit_cells(clusters)
    eigenvalues, eigenvectors = np.linalg.eigh([np.cov(cluster.T) for cluster in clusters])
    min_deviation, median_deviation, max_deviation = np.sqrt(eigenvalues.clip(0)).T
    is_wide = median_deviation >= surfels.MIN_WIDTH_RATIO * max_deviation
    expected_planarity = (1 - min_deviation / median_deviation / surfels.MAX_THICKNESS_RATIO).clip(
        0
    ) * is_wide
    np.testing.assert_allclose(centers, clusters.mean(1), atol=1e-9)
    np.testing.assert_allclose(planarity, expected_planarity, atol=1e-3)
    plane_mask = expected_planarity > 0
    assert plane_mask.mean() > 0.8
    cosines = np.abs((normals * eigenvectors[..., 0]).sum(1))
    np.testing.assert_allclose(cosines[plane_mask], 1, atol=1e-6)


@pytest.mark.parametrize(
    ("point_count", "deviations"),
    [(60, (1, 1, 1)), (60, (1, 0.05, 0)), (60, (1, 0, 0)), (4, (1, 1, 0))],
    ids=["ball", "strip", "line", "four-points"],
)
def test_fit_planes_gives_zero_planarity_without_a_plane(point_count, deviations):
    cell_surfels = fit_cells(sample_cells(point_count, deviations))
    assert np.isfinite(cell_surfels.normals).all()
    assert not cell_surfels.planarity.any()


def test_compute_surfels_gives_radial_normals_on_a_sphere():
    centers, normals, planarity = surfels.compute_surfels(sample_sphere(8000), 1.0, 2000)
    plane_mask = planarity > 0.3
    assert plane_mask.mean() > 0.5
    np.testing.assert_allclose(np.abs((centers * normals).sum(1))[plane_mask], 1, atol=0.01)


def test_compute_surfels_is_independent_of_the_unit_and_obeys_max_count():
    points = sample_sphere(8000)
    expected = surfels.compute_surfels(points, 1.0, 100)
    scaled_surfels = surfels.compute_surfels(1000 * points, 1000.0, 100)
    assert 50 <= len(expected.centers) <= 100
    np.testing.assert_allclose(scaled_surfels.centers / 1000, expected.centers, atol=1e-9)
    np.testing.assert_allclose(scaled_surfels.planarity, expected.planarity, atol=1e-6)
