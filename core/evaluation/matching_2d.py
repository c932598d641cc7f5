"""IoU between projected 3D detections and 2D boxes, for classes without 3D ground truth."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray

from coteach3d.core.data.scenes import Scene
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.geometry.points_in_boxes import count_points_in_boxes
from coteach3d.core.geometry.projection import compute_iou_2d, get_box_corners, project_to_2d_box
from coteach3d.core.inference.tile_merging import RawDetections

MAX_EVALUATED_POINTS = 4096  # per scene
POINT_SPACING = 0.08  # metres, approximate, at that point count
MIN_VISIBLE_POINTS = 3  # in a detection, for a view to evaluate it


def compute_iou_per_view(
    detections: RawDetections, scene: Scene
) -> Iterator[tuple[RawDetections, ndarray, ndarray]]:
    """Yield per view: K visible detections, their [K, M] IoU with its 2D boxes, and [M] labels."""
    assert scene.cameras is not None
    points = scene.cloud.points[:MAX_EVALUATED_POINTS]
    for view_index, packed_camera in enumerate(scene.cameras):
        point_indices, _ = Camera.unpack(packed_camera).find_visible_points(points, POINT_SPACING)
        point_counts = count_points_in_boxes(points[point_indices], detections.boxes)
        box_indices = np.flatnonzero(point_counts >= MIN_VISIBLE_POINTS)
        visible_detections = RawDetections(
            detections.boxes[box_indices], detections.scores[box_indices]
        )
        corners = get_box_corners(Boxes.unpack(torch.from_numpy(visible_detections.boxes)))
        view_scene = scene.filter_boxes(scene.boxes[:, 4] == view_index)
        iou = compute_iou_2d(
            project_to_2d_box(corners, torch.tensor(packed_camera))[:, None],
            torch.tensor(view_scene.boxes[:, :4]),
        )
        yield visible_detections, iou.numpy(), view_scene.labels
