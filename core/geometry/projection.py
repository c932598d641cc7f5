"""Projection of 3D boxes into images, and 2D box IoU. A 2D box is xyxy, in pixels."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from coteach3d.core.geometry.boxes import Boxes, rotate_about_z
from coteach3d.core.geometry.cameras import NEAR_PLANE

SENTINEL_PIXEL = 1e9


def get_box_corners(boxes: Boxes) -> Tensor:
    """Return the corners of `boxes` [...] as [..., 2, 2, 2, 3], one dimension per box axis."""
    device = boxes.yaw.device
    corner_bits = torch.arange(8, device=device)[:, None] >> torch.arange(3, device=device)
    local_corners = ((corner_bits & 1) - 0.5) * boxes.size[..., None, :]
    rotated_corners = rotate_about_z(local_corners, boxes.yaw[..., None])
    return (rotated_corners + boxes.center[..., None, :]).unflatten(-2, (2, 2, 2))


def project_to_2d_box(corners: Tensor, cameras: Tensor) -> Tensor:
    """Project `corners` [..., 2, 2, 2, 3] through packed `cameras` [..., 14] to xyxy [..., 4].

    Edges are clipped at the near plane, and the result to the image. A box that is out of view has
    zero area.
    """
    projection = cameras[..., :12].unflatten(-1, (3, 4))
    image_size = cameras[..., 12:]
    homogeneous = (corners.flatten(-4, -2)[..., None, :] * projection[..., None, :, :3]).sum(-1)
    homogeneous = (homogeneous + projection[..., None, :, 3]).unflatten(-2, (2, 2, 2))
    edge_starts = homogeneous.flatten(-4, -2)[..., None, :]
    edge_ends = torch.stack([homogeneous.flip(dim).flatten(-4, -2) for dim in (-4, -3, -2)], -2)
    depth_to_near_plane = NEAR_PLANE - edge_starts[..., 2:]
    depth_change = edge_ends[..., 2:] - edge_starts[..., 2:]
    edge_fraction = (depth_to_near_plane / depth_change.clamp(min=1e-9)).clamp(0, 1)
    clipped_points = (edge_starts + (edge_ends - edge_starts) * edge_fraction).flatten(-3, -2)
    in_front_mask = clipped_points[..., 2:] > 0.99 * NEAR_PLANE
    pixels = clipped_points[..., :2] / clipped_points[..., 2:].clamp(min=0.99 * NEAR_PLANE)
    top_left = pixels.where(in_front_mask, SENTINEL_PIXEL).amin(-2).clamp(min=0).minimum(image_size)
    bottom_right = (
        pixels.where(in_front_mask, -SENTINEL_PIXEL).amax(-2).maximum(top_left).minimum(image_size)
    )
    return torch.cat([top_left, bottom_right], -1)


def project_boxes_to_2d(
    boxes: ndarray, projection: ndarray, image_size: tuple[float, float]
) -> ndarray:
    """Project `boxes` [M, 7] by `projection` [3, 4] to xyxy [M, 4] within `image_size` pixels."""
    camera = torch.from_numpy(np.r_[projection.ravel(), image_size])
    return project_to_2d_box(get_box_corners(Boxes.unpack(torch.from_numpy(boxes))), camera).numpy()


def compute_area_2d(xyxy: Tensor) -> Tensor:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_iou_2d(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    """Return the IoU [...] of `first_xyxy` and `second_xyxy` [..., 4], with broadcasting."""
    top_left = first_xyxy[..., :2].maximum(second_xyxy[..., :2])
    bottom_right = first_xyxy[..., 2:].minimum(second_xyxy[..., 2:])
    intersection = compute_area_2d(torch.cat([top_left, bottom_right.maximum(top_left)], -1))
    union = compute_area_2d(first_xyxy) + compute_area_2d(second_xyxy) - intersection
    return intersection / union.clamp(min=1e-9)
