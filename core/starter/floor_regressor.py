"""Train the regressor of a hidden floor's depth, on simulated scans alone.

Run `python -m coteach3d.core.starter.floor_regressor` after a change to its features.
"""

from collections.abc import Iterator

import numpy as np
import safetensors.torch
from numpy import ndarray

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.preprocessing import hidden_floor
from coteach3d.core.preprocessing.floor import estimate_floor
from coteach3d.core.preprocessing.voxelize import voxelize_scan
from coteach3d.core.simulation import furniture, sites
from coteach3d.core.simulation.scanner import simulate_scan
from coteach3d.core.starter.perceptrons import Example, train_perceptrons

SITE_COUNT = 5000
SEED = 1_000_003
STEPS = 14_000
CUTS_PER_ROOM = 10
MAX_CUT_HEIGHT = 0.9  # metres
SAMPLE_SIZE = 4096
# In these, the floor is wherever the scan ends: the lowest surface is what objects stand on.
OTHER_SITES = (
    sites.simulate_tabletop,
    sites.simulate_workcell,
    sites.simulate_objects,
    sites.simulate_warehouse,
    sites.simulate_street,
)


def _make_example(points: ndarray, weights: ndarray, floor_height: float | None) -> Example:
    """Describe `points` [N, 3], whose floor is at `floor_height`, or at their bottom if None."""
    points, weights = points[:SAMPLE_SIZE], weights[:SAMPLE_SIZE]
    bottom = estimate_floor(points, weights)
    depth = 0 if floor_height is None else max(bottom - floor_height, 0)
    features = hidden_floor.compute_floor_features(points, weights, bottom)
    depth_bin = min(round(depth / hidden_floor.BIN_SIZE), hidden_floor.DEPTH_BIN_COUNT - 1)
    return features.astype(np.float16), depth_bin


def simulate_examples(site_index: int) -> Iterator[Example]:
    """Yield examples of one site. A room is cut from below, by level and by sloping planes."""
    rng = np.random.default_rng([SEED, site_index])
    if site_index % 5 == 0:
        for xyz in OTHER_SITES[rng.integers(len(OTHER_SITES))](rng):
            if len(xyz) > 1000:
                yield _make_example(*voxelize_scan(xyz, Frame(), 30)[:2], None)
        return
    target_class = str(rng.choice(furniture.CLASSES))
    xyz = simulate_scan(target_class, list(furniture.CLASSES), SEED, site_index).scan.xyz
    points, weights, origin, _ = voxelize_scan(xyz * rng.uniform(0.93, 1.07), Frame(), 30, True)
    true_floor_height = float(-origin[2])
    for cut_index in range(CUTS_PER_ROOM):
        slopes = rng.normal(0, 0.25, 2) * (cut_index > 2) * rng.integers(2)
        # The first cut removes nothing, and the next two only the floor itself.
        min_height, max_height = [(-9, -9), (0, 0.1), (0, 0.1), (0, MAX_CUT_HEIGHT)][
            min(cut_index, 3)
        ]
        cut_height = rng.uniform(min_height, max_height)
        keep_mask = points[:, 2] - true_floor_height > cut_height + points[:, :2] @ slopes
        if np.count_nonzero(keep_mask) > 500:
            yield _make_example(points[keep_mask], weights[keep_mask], true_floor_height)


if __name__ == "__main__":
    examples = [example for index in range(SITE_COUNT) for example in simulate_examples(index)]
    weights = train_perceptrons(examples, hidden_floor.DEPTH_BIN_COUNT, STEPS, SEED)
    safetensors.torch.save_file(weights, hidden_floor.REGRESSOR_PATH)
