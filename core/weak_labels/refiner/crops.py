"""The box refiner's input: a fixed-size crop of a cluster and its context points."""

import numpy as np
from numpy import ndarray

from coteach3d.core.weak_labels.coarse_boxes import ProjectedCloud, fit_box

CLUSTER_POINT_COUNT = 96
CONTEXT_POINT_COUNT = 192
# A 2D box side within this fraction of the image size from the border counts as truncated.
TRUNCATION_MARGIN_FRACTION = 0.015


def crop_cluster(
    cloud: ProjectedCloud, xyxy: ndarray, cluster_indices: ndarray
) -> tuple[ndarray, ...]:
    """Return one row of `Crops`, for the points `cluster_indices` in the 2D box `xyxy` (pixels).

    The context includes occluded points, since other views may cover the object's far side.
    """
    coarse_box = fit_box(cloud.points[cluster_indices], cloud.voxel_size)
    x, y, z = (cloud.points - coarse_box[:3].astype(np.float32)).T
    radius = 0.6 * np.linalg.norm(coarse_box[3:6]) + 10 * cloud.voxel_size
    context_mask = (x * x + y * y < radius**2) & (np.abs(z) < radius + coarse_box[5] / 2)
    context_mask[cluster_indices] = False
    context_indices = np.flatnonzero(context_mask) if context_mask.any() else cluster_indices
    indices = np.r_[
        np.resize(cluster_indices, CLUSTER_POINT_COUNT),
        np.resize(context_indices[:CONTEXT_POINT_COUNT], CONTEXT_POINT_COUNT),
    ]
    structure_mask = np.zeros(len(cloud.points), bool)
    structure_mask[cloud.visible_indices] = cloud.structure_mask
    xyz = cloud.points[indices]
    # Image coordinates, with the 2D box spanning -1 to 1.
    box_uv = (2 * cloud.camera.project(xyz)[0] - xyxy[:2] - xyxy[2:]) / (xyxy[2:] - xyxy[:2])
    cluster_mask = np.arange(len(indices)) < CLUSTER_POINT_COUNT
    points = np.c_[xyz, box_uv.clip(-2, 2), cluster_mask, structure_mask[indices]]
    image_size = np.array(cloud.camera.size)
    border_distances = np.r_[xyxy[:2], image_size - xyxy[2:]]
    truncation_mask = border_distances < TRUNCATION_MARGIN_FRACTION * np.tile(image_size, 2)
    view_metadata = np.r_[cloud.camera.position, truncation_mask]
    return tuple(array.astype(np.float32) for array in (points, view_metadata, coarse_box))
