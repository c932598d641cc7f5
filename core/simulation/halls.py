"""Merging single-room scans into one scan of a whole floor."""

import math
from collections.abc import Sequence

import numpy as np

from coteach3d.core.io.types import LabelledScan, Scan

ROOM_SPACING = 0.2  # metres


def merge_room_scans(rooms: Sequence[LabelledScan]) -> LabelledScan:
    """Arrange `rooms` (metres, z up) in a near-square grid with their floors at z = 0."""
    points, boxes = [], []
    column_count = math.ceil(math.sqrt(len(rooms)))
    x = y = next_row_y = 0.0
    for room_index, room in enumerate(rooms):
        if room_index % column_count == 0:
            x, y = 0.0, next_row_y
        xyz = room.scan.xyz
        min_corner, max_corner = xyz.min(0), xyz.max(0)
        offset = np.array([x - min_corner[0], y - min_corner[1], -np.quantile(xyz[:, 2], 0.01)])
        points.append(xyz + offset)
        boxes += [
            box.model_copy(update={"center": tuple((box.center + offset).tolist())})
            for box in room.boxes
        ]
        x = max_corner[0] + offset[0] + ROOM_SPACING
        next_row_y = max(next_row_y, max_corner[1] + offset[1] + ROOM_SPACING)
    return LabelledScan("hall.json", Scan(np.concatenate(points)), boxes)
