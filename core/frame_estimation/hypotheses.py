"""The hypotheses of a scan's up direction and unit, and their likelihoods."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy import ndarray

from coteach3d.core.frame_estimation.directions import find_up_candidates
from coteach3d.core.frame_estimation.features import compute_features
from coteach3d.core.runtime.perceptrons import run_perceptrons
from coteach3d.core.spatial.sampling import measure_spread
from coteach3d.core.spatial.surfels import compute_surfels

CLASSIFIER_PATH = Path(__file__).with_name("classifier.safetensors")
MAX_SURFELS = 2000
MIN_PLANAR_SURFELS = 15  # a scan with fewer has no structure to estimate from
MIN_MEAN_PLANARITY = 0.04  # random points have about 0.02, and real scans 0.1 or more
MIN_RADIUS = 1e-6  # in the scan's unit
MAX_RADIUS_FACTOR = 4  # points beyond this multiple of the spread are ignored


@dataclass(frozen=True, slots=True)
class Hypotheses:
    directions: ndarray  # [D, 3] unit vectors in the scan's axes
    features: ndarray  # [D, U, F] for each direction and scale
    radius: float  # holds 90% of the points, in the scan's unit
    center: ndarray  # [3] in the scan's coordinates


def build_hypotheses(
    sample: ndarray, scales: Sequence[float], expected_axes: ndarray
) -> Hypotheses | None:
    """Describe `sample` [N, 3] at `scales` (metres per unit). Return None if it has few planes.

    `sample` is from `sample_scan`. The rows of `expected_axes` [3, 3] are the canonical axes
    of its default frame.
    """
    if len(sample) < 10 * MIN_PLANAR_SURFELS:
        return None
    center, radius = measure_spread(sample)
    if radius < MIN_RADIUS:
        return None
    sample = sample - center
    sample = sample.compress(np.square(sample) @ np.ones(3) < (MAX_RADIUS_FACTOR * radius) ** 2, 0)
    surfels = compute_surfels(sample, radius, MAX_SURFELS)
    planarity = surfels.planarity
    if np.count_nonzero(planarity) < MIN_PLANAR_SURFELS or planarity.mean() < MIN_MEAN_PLANARITY:
        return None
    directions = find_up_candidates(surfels, expected_axes)
    features = compute_features(surfels, -center, directions, np.array(scales))
    return Hypotheses(directions, features, radius, center)


def compute_log_likelihoods(features: ndarray) -> ndarray:
    """Map `features` [D, U, F] to [D, U] log likelihoods, up to a constant."""
    logits = run_perceptrons(CLASSIFIER_PATH, features.reshape(-1, features.shape[-1]))
    return logits.reshape(features.shape[:2])
