"""The data augmentation transform, for points and for boxes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from coteach3d.core.geometry.boxes import Boxes, rotate_about_z


@dataclass(frozen=True, slots=True)
class AugmentationTransform:
    """A transform per cloud: mirror x, rotate about z, then scale about the origin."""

    mirror: Tensor  # [B] bool
    angle: Tensor  # [B] radians
    scale: Tensor  # [B, 3], the same along x and y

    def transform_points(self, xyz: Tensor) -> Tensor:
        """Transform `xyz` [B, N, 3], in metres."""
        x, y, z = xyz.unbind(-1)
        mirrored_points = torch.stack([torch.where(self.mirror[:, None], -x, x), y, z], dim=-1)
        return rotate_about_z(mirrored_points, self.angle[:, None]) * self.scale[:, None]

    def transform_boxes(self, boxes: Boxes) -> Boxes:
        """Transform `boxes` [B, M]."""
        yaw = torch.where(self.mirror[:, None], math.pi - boxes.yaw, boxes.yaw)
        size = boxes.size * self.scale[:, None]
        return Boxes(self.transform_points(boxes.center), size, yaw + self.angle[:, None])
