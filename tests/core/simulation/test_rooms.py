"""Simulated room scans and ray casting."""

import numpy as np
import pytest

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.errors import BadInputError
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.simulation.furniture import CLASSES
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.simulation.solids import Shape, cast_rays, make_solid


def test_simulate_scans_is_deterministic_per_seed():
    sample, same_seed_sample, other_seed_sample = (
        next(simulate_scans(1, seed)) for seed in (4, 4, 5)
    )
    np.testing.assert_array_equal(sample.scan.xyz, same_seed_sample.scan.xyz)
    assert sample.boxes == same_seed_sample.boxes != other_seed_sample.boxes


def test_simulate_scans_covers_classes_with_nonempty_boxes():
    samples = simulate_scans(2 * len(CLASSES), 0)
    _, summary = load_scenes(samples, CLASSES, PreprocessingConfig(points=20_000, voxel_mm=10))
    assert len(summary.classes) >= 14
    assert min(class_info.count for class_info in summary.classes) >= 2
    assert summary.warnings == []


def test_simulate_scans_contains_only_requested_classes():
    samples = list(simulate_scans(12, 0, ["table", "sofa"], ["bed"]))
    assert all("bed" in {box.label for box in sample.boxes} for sample in samples)
    assert {box.label for sample in samples for box in sample.boxes} == {"table", "sofa", "bed"}
    with pytest.raises(BadInputError, match="no class unicorn"):
        simulate_scans(1, 0, ["unicorn"])


@pytest.mark.parametrize("shape", Shape)
def test_cast_rays_returns_nearest_hit(shape):
    wall = make_solid(Shape.CUBOID, (5.5, 0, -9), (1, 18, 18))
    occluder = make_solid(shape, (2, 0, -0.5), (1, 1, 1))
    rays = np.array([[1, 0, 0], [0.8, 0.6, 0], [-1, 0, 0.0]])
    distances, solid_indices = cast_rays([wall, occluder], np.zeros(3), rays)
    np.testing.assert_allclose(distances, [1.5, 6.25, np.inf])
    assert solid_indices.tolist() == [1, 0, -1]
