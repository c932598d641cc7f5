"""Counting the points of a full-resolution scan inside each box."""

import numpy as np
from numpy import ndarray


def count_points_in_boxes(xyz: ndarray, boxes: ndarray) -> ndarray:
    """Return the [M] counts of `xyz` [N, 3] inside upright `boxes` [M, 7], faces included.

    Each box tests only its x range of the sorted points, so the sort dominates on a large scan.
    """
    point_counts = np.zeros(len(boxes), np.int64)
    if not len(boxes):
        return point_counts
    order = np.argsort(xyz[:, 0])
    sorted_x, sorted_y, sorted_z = (xyz[:, axis][order] for axis in range(3))
    for box_index, (x, y, z, length, width, height, yaw) in enumerate(boxes.astype(xyz.dtype)):
        half_diagonal = np.hypot(length, width) / 2
        start = sorted_x.searchsorted(x - half_diagonal)
        end = sorted_x.searchsorted(x + half_diagonal, "right")
        candidate_indices = start + np.flatnonzero(np.abs(sorted_y[start:end] - y) <= half_diagonal)
        dx, dy, cos, sin = (
            sorted_x[candidate_indices] - x,
            sorted_y[candidate_indices] - y,
            np.cos(yaw),
            np.sin(yaw),
        )
        point_counts[box_index] = np.count_nonzero(
            (np.abs(cos * dx + sin * dy) <= length / 2)
            & (np.abs(cos * dy - sin * dx) <= width / 2)
            & (np.abs(sorted_z[candidate_indices] - z) <= height / 2)
        )
    return point_counts
