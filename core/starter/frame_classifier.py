"""Train the classifier of unit and up direction, on simulated scans alone.

Run `python -m coteach3d.core.starter.frame_classifier` after a change to its features.
"""

import math
from collections.abc import Iterator

import numpy as np
import safetensors.torch
from numpy import ndarray
from scipy.spatial.transform import Rotation

from coteach3d.core.frame_estimation.features import FEATURE_COUNT
from coteach3d.core.frame_estimation.hypotheses import CLASSIFIER_PATH, build_hypotheses
from coteach3d.core.geometry.frames import METRES_PER_UNIT
from coteach3d.core.simulation.sites import simulate_site_scans
from coteach3d.core.spatial.sampling import sample_scan
from coteach3d.core.starter.perceptrons import Example, train_perceptrons

SITE_COUNT = 3500
SEED = 1_000_002
STEPS = 12_000
MAX_DIRECTION_COUNT = 8
MAX_DIRECTION_ERROR = math.radians(10)
UNIT_PROBABILITIES = {"m": 0.35, "ft": 0.3, "in": 0.15, "cm": 0.15, "mm": 0.05}


def _perturb_scan(xyz: ndarray, rng: np.random.Generator) -> ndarray:
    """Rescale `xyz` [N, 3] a little; sometimes move its origin, or add spurious points."""
    xyz = xyz * math.exp(rng.normal(0, 0.08))
    if rng.random() < 0.1:  # a reflection in the floor, of a part of the scan or of a sample
        distances = np.linalg.norm((xyz - rng.choice(xyz))[:, :2], axis=1)
        indices = distances.argsort() if rng.random() < 0.7 else rng.permutation(len(xyz))
        mirrored_points = xyz[indices[: int(rng.uniform(0.005, 0.03) * len(xyz))]]
        mirrored_points[:, 2] = 2 * np.quantile(xyz[:, 2], 0.01) - mirrored_points[:, 2]
        xyz = np.r_[xyz, mirrored_points]
    if rng.random() < 0.25:
        xyz = np.r_[xyz, rng.uniform(xyz.min(0), xyz.max(0), (len(xyz) // 60, 3))]
    if rng.random() < 0.4:
        origins = [xyz.mean(0), xyz.min(0), xyz.mean(0) + rng.normal(0, 3 * xyz.std(0).max(), 3)]
        xyz = xyz - origins[rng.integers(3)]
    return xyz


def simulate_examples(site_index: int) -> Iterator[Example]:
    """Yield two examples for each scan of a site, each in a random orientation and unit."""
    rng = np.random.default_rng([SEED, site_index])
    scales = np.array([METRES_PER_UNIT[unit] for unit in UNIT_PROBABILITIES])  # type: ignore[index]
    for xyz in 2 * [xyz for xyz in simulate_site_scans(rng) if len(xyz) > 1000]:
        unit_index = rng.choice(len(scales), p=list(UNIT_PROBABILITIES.values()))
        rotation = Rotation.random(rng=rng).as_matrix()
        scan_xyz = _perturb_scan(xyz, rng) @ rotation.T / scales[unit_index]
        if hypotheses := build_hypotheses(sample_scan(scan_xyz), scales.tolist(), np.eye(3)):
            cosines = hypotheses.directions @ rotation[:, 2]
            if cosines.max() > math.cos(MAX_DIRECTION_ERROR):
                features = np.full((MAX_DIRECTION_COUNT, len(scales), FEATURE_COUNT), np.nan)
                features[: len(cosines)] = hypotheses.features
                target = int(cosines.argmax() * len(scales) + unit_index)
                yield features.reshape(-1, FEATURE_COUNT).astype(np.float16), target


if __name__ == "__main__":
    examples = [example for index in range(SITE_COUNT) for example in simulate_examples(index)]
    safetensors.torch.save_file(train_perceptrons(examples, 1, STEPS, SEED), CLASSIFIER_PATH)
