"""Measurements of a labelled scan. They depend on no model, so every validation agrees on them."""

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.points_in_boxes import count_points_in_boxes
from coteach3d.core.io.labels.schema import to_upright_boxes
from coteach3d.core.io.types import LabelledScan


def sample_indices(total_count: int, max_count: int) -> ndarray:
    """Return up to `max_count` distinct indices below `total_count`, from a fixed seed.

    They are random, since a constant stride would alias with a sensor's scan lines.
    """
    return np.random.default_rng(0).choice(total_count, min(total_count, max_count), replace=False)


def compute_canonical_boxes(sample: LabelledScan) -> tuple[ndarray, ndarray, ndarray]:
    """Return upright boxes [M, 7] (metres, z up), tilts [M] (radians) and point counts [M].

    The counts are of the full-resolution scan.
    """
    boxes, tilts = to_upright_boxes(sample.boxes, sample.frame)
    boxes = sample.frame.boxes_to_canonical(boxes)
    point_counts = count_points_in_boxes(sample.frame.points_to_canonical(sample.scan.xyz), boxes)
    return boxes, tilts, point_counts
