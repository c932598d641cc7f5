"""Upright 3D boxes. Shape letters: B clouds, N points, K samples, M boxes, C classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coteach3d.core.geometry.class_labels import NO_CLASS


def rotate_2d(xy: Tensor, angle: Tensor) -> Tensor:
    """Rotate `xy` [..., 2] counter-clockwise by `angle` [...] radians."""
    cos, sin = angle.cos(), angle.sin()
    x, y = xy.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)


def rotate_about_z(xyz: Tensor, angle: Tensor) -> Tensor:
    """Rotate `xyz` [..., 3] counter-clockwise about z by `angle` [...] radians."""
    return torch.cat([rotate_2d(xyz[..., :2], angle), xyz[..., 2:]], dim=-1)


@dataclass(frozen=True, slots=True)
class Boxes:
    """Upright boxes in metres, z up."""

    center: Tensor  # [..., M, 3]
    size: Tensor  # [..., M, 3] full length, width, height
    yaw: Tensor  # [..., M] radians, from +x towards +y

    @classmethod
    def unpack(cls, packed_boxes: Tensor) -> "Boxes":
        """Return views of `packed_boxes` [..., M, 7]: centre, size and yaw."""
        return cls(packed_boxes[..., :3], packed_boxes[..., 3:6], packed_boxes[..., 6])

    def pack(self) -> Tensor:
        """Return [..., M, 7]: centre, size and yaw."""
        return torch.cat([self.center, self.size, self.yaw[..., None]], dim=-1)

    def __getitem__(self, index: Any) -> "Boxes":
        return Boxes(self.center[index], self.size[index], self.yaw[index])

    def gather(self, index: Tensor) -> "Boxes":
        """Select from [B, M] boxes by the per-cloud `index` [B, K], giving [B, K] boxes."""
        return Boxes.unpack(self.pack().take_along_dim(index[..., None], dim=1))

    def compute_footprint(self) -> Tensor:
        """Return the bird's-eye-view corners, counter-clockwise: [..., M, 4, 2] metres."""
        signs = self.size.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]])
        corners = rotate_2d(signs * self.size[..., None, :2] / 2, self.yaw[..., None])
        return corners + self.center[..., None, :2]


@dataclass(frozen=True, slots=True)
class LabelledBoxes:
    """Ground-truth boxes or pseudo labels. Batches are padded with the label NO_CLASS."""

    boxes: Boxes  # [..., M]
    label: Tensor  # [..., M] int64 class index

    @property
    def valid_mask(self) -> Tensor:
        return self.label != NO_CLASS

    def __getitem__(self, index: Any) -> "LabelledBoxes":
        return LabelledBoxes(self.boxes[index], self.label[index])

    def apply_mask(self, keep_mask: Tensor) -> "LabelledBoxes":
        """Set labels to NO_CLASS where `keep_mask` [..., M] is False; shapes do not change."""
        return LabelledBoxes(self.boxes, self.label.where(keep_mask, NO_CLASS))

    @classmethod
    def concatenate(cls, batches: Sequence["LabelledBoxes"]) -> "LabelledBoxes":
        """Concatenate `batches` of the same clouds along the box dimension M."""
        return cls(
            Boxes.unpack(torch.cat([batch.boxes.pack() for batch in batches], dim=-2)),
            torch.cat([batch.label for batch in batches], dim=-1),
        )
