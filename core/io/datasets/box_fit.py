"""The fit of boxes to points, for label files that do not state their box convention."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy import ndarray
from scipy.spatial import KDTree

from coteach3d.core.errors import ProblemError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.datasets.index import DatasetEntry
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.limits import MAX_SCAN_BYTES
from coteach3d.core.io.scans.load import infer_format, read_scan

SAMPLE_SCAN_COUNT = 40
SAMPLE_BOX_COUNT = 50  # per scan
SAMPLE_POINT_COUNT = 200_000  # per scan


def _count_points_in_box(tree: KDTree, box: Box) -> int:
    """Count the points of `tree` inside `box`, which may be rotated about any axis."""
    half_size = np.array(box.size) / 2
    indices = tree.query_ball_point(box.center, np.linalg.norm(half_size))
    local_xyz = (tree.data[indices] - box.center) @ box.get_axes(Frame())
    return int((np.abs(local_xyz) <= half_size).all(1).sum())


def count_points_by_convention(
    first_entries: Sequence[DatasetEntry], second_entries: Sequence[DatasetEntry]
) -> ndarray:
    """Return the [2, M] point counts of a sample of boxes, read by each of two conventions.

    `first_entries` and `second_entries` have the same scans and objects, in the same order.
    """
    point_counts = []
    stride = max(1, math.ceil(len(first_entries) / SAMPLE_SCAN_COUNT))
    for first_entry, second_entry in zip(
        first_entries[::stride], second_entries[::stride], strict=True
    ):
        with suppress(ProblemError):  # reported when the dataset's entries are read
            labels = first_entry.load_labels()
            box_pairs = list(zip(labels.boxes, second_entry.load_labels().boxes, strict=True))
            file = first_entry.scan_file
            data = file.read(MAX_SCAN_BYTES)
            xyz = read_scan(data, infer_format(file.path.name), str(file.path), labels.options).xyz
            tree = KDTree(xyz[:: 1 + len(xyz) // SAMPLE_POINT_COUNT], balanced_tree=False)
            point_counts += [
                [_count_points_in_box(tree, box) for box in box_pair]
                for box_pair in box_pairs[:SAMPLE_BOX_COUNT]
            ]
    return np.array(point_counts, np.int64).reshape(-1, 2).T
