"""Conversion between a scan's unit and axes and the canonical frame (metres, z up)."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.rotations import make_axis_rotation, wrap_angle
from coteach3d.core.schemas.choices import Unit, UpAxis

Matrix = tuple[tuple[float, ...], ...]

METRES_PER_UNIT: dict[Unit, float] = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "in": 0.0254}


@cache
def _make_canonical_axes(up: UpAxis) -> ndarray:
    axis = "xyz".index(up[-1])
    up_direction = np.eye(3)[axis] * (-1 if up.startswith("-") else 1)
    zero_yaw_direction = np.eye(3)[1 if axis == 0 else 0]
    return np.stack([zero_yaw_direction, np.cross(up_direction, zero_yaw_direction), up_direction])


class FrameWarning(NamedTuple):
    """A declared value of `option` that the scan's structure contradicts."""

    option: Literal["unit", "up"]
    message: str


@dataclass(frozen=True, slots=True)
class Frame:
    """A scan's coordinate frame. Yaw is counter-clockwise about `up`, from +x (+y if x is up)."""

    unit: Unit = "m"
    up: UpAxis = "z"  # of the world frame if `pose` is set
    pose: Matrix | None = None  # world from scan; only its rotation matters
    estimated: tuple[str, ...] = field(default=(), compare=False)  # the fields not declared

    def get_gravity_alignment(self) -> ndarray:
        """Return the [3, 3] rotation whose rows are the canonical axes in the scan frame."""
        if self.pose is None:
            return _make_canonical_axes(self.up)
        # Project onto the nearest rotation matrix, since poses are often written with few digits.
        u, _, v_transposed = np.linalg.svd(np.array(self.pose)[:3, :3])
        return _make_canonical_axes(self.up) @ u @ v_transposed

    def get_canonical_transform(self) -> ndarray:
        """Return the [3, 3] rotation and scaling from the scan frame to the canonical frame."""
        return self.get_gravity_alignment() * METRES_PER_UNIT[self.unit]

    def _get_yaw_offset(self) -> float:
        """Return the canonical yaw, in radians, of the scan frame's zero-yaw direction."""
        if self.pose is None:
            return 0
        alignment = self.get_gravity_alignment()
        x, y, _ = alignment[:, 1 if np.abs(alignment[2]).argmax() == 0 else 0]
        return float(np.arctan2(y, x))

    def points_to_canonical(self, xyz: ndarray) -> ndarray:
        """Convert `xyz` [N, 3] from the scan frame to the canonical frame, in float64."""
        return np.einsum("ij,nj->ni", self.get_canonical_transform(), xyz, optimize=False)

    def boxes_to_canonical(self, boxes: ndarray) -> ndarray:
        """Convert `boxes` [M, 7] (centre, size, yaw) from the scan frame to the canonical frame."""
        size = boxes[:, 3:6] * METRES_PER_UNIT[self.unit]
        return np.hstack(
            [self.points_to_canonical(boxes[:, :3]), size, boxes[:, 6:] + self._get_yaw_offset()]
        )

    def boxes_from_canonical(self, boxes: ndarray) -> ndarray:
        """Convert `boxes` [M, 7] from the canonical frame to the scan frame."""
        scan_boxes = boxes.copy()
        scan_boxes[:, :3] = boxes[:, :3] @ self.get_gravity_alignment()
        scan_boxes[:, :6] /= METRES_PER_UNIT[self.unit]
        if self.pose is not None:
            scan_boxes[:, 6] = wrap_angle(boxes[:, 6] - self._get_yaw_offset())
        return scan_boxes

    def yaw_to_rotation(self, yaw: float) -> ndarray:
        """Return [3, 3] whose columns are the scan-frame axes of an upright box with `yaw`."""
        return self.get_gravity_alignment().T @ make_axis_rotation(2, yaw + self._get_yaw_offset())

    def to_upright_box(self, size: ndarray, rotation: ndarray) -> tuple[ndarray, float, float]:
        """Remove the tilt of a box with `size` [3] and `rotation` [3, 3] in the scan frame.

        Return the upright size [3], the yaw and the removed tilt, both in radians.
        """
        canonical_rotation = self.get_gravity_alignment() @ rotation
        height_axis = int(np.abs(canonical_rotation[2]).argmax())
        length_axis, width_axis = (axis for axis in range(3) if axis != height_axis)
        yaw = (
            np.arctan2(canonical_rotation[1, length_axis], canonical_rotation[0, length_axis])
            - self._get_yaw_offset()
        )
        tilt = np.arccos(min(1, abs(canonical_rotation[2, height_axis])))
        return size[[length_axis, width_axis, height_axis]], float(wrap_angle(yaw)), float(tilt)
