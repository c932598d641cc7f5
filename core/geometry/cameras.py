"""Pinhole cameras. Pixels run right and down from the image's top left corner."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

NEAR_PLANE = 0.05  # metres; nearer points are clipped
DEPTH_BUFFER_SIZES = (64, 32, 16)  # cells per image side; nearer points fill coarser cells
# A point is occluded if its depth exceeds the depth buffer's value * ratio + margin.
OCCLUSION_DEPTH_RATIO = 1.1
OCCLUSION_MARGIN = 0.15  # metres


@dataclass(frozen=True, slots=True)
class Camera:
    projection: ndarray  # [3, 4] from a point to (u d, v d, d), where d is its depth
    size: tuple[float, float]  # image width and height in pixels

    @classmethod
    def from_look_at(
        cls, position: ndarray, target: ndarray, fov_degrees: float, size: tuple[float, float]
    ) -> "Camera":
        """Create a camera at `position` [3] that faces `target` [3], with z up and no roll.

        `fov_degrees` is the horizontal field of view, and `size` is (width, height) in pixels.
        """
        forward = (target - position) / np.linalg.norm(target - position)
        right = np.array([forward[1], -forward[0], 0]) / math.hypot(*forward[:2])
        axes = np.stack([right, np.cross(forward, right), forward])
        focal_length = size[0] / 2 / math.tan(math.radians(fov_degrees) / 2)
        intrinsics = np.array(
            [[focal_length, 0, size[0] / 2], [0, focal_length, size[1] / 2], [0, 0, 1]]
        )
        return cls(intrinsics @ np.c_[axes, -axes @ position], size)

    @classmethod
    def unpack(cls, packed_camera: ndarray) -> "Camera":
        """Create a camera from `packed_camera` [14], the result of `pack`."""
        return cls(
            packed_camera[:12].reshape(3, 4), (float(packed_camera[12]), float(packed_camera[13]))
        )

    def pack(self) -> ndarray:
        """Return [14]: the flattened projection matrix, then the image width and height."""
        return np.r_[self.projection.ravel(), self.size]

    def apply_linear_transform(self, transform: ndarray) -> "Camera":
        """Return the camera for points that were rotated and scaled by `transform` [3, 3].

        Its depths are in the unit of the transformed points.
        """
        linear_part = self.projection[:, :3] @ np.linalg.inv(transform)
        projection = np.c_[linear_part, self.projection[:, 3]]
        return replace(self, projection=projection / np.linalg.norm(linear_part[2]))

    def shift_origin(self, origin: ndarray) -> "Camera":
        """Return the camera for points from which `origin` [3] was subtracted."""
        return replace(
            self, projection=np.c_[self.projection[:, :3], self.projection @ np.r_[origin, 1]]
        )

    @property
    def position(self) -> ndarray:
        return -np.linalg.solve(self.projection[:, :3], self.projection[:, 3])

    def project(self, xyz: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        """Project `xyz` [N, 3]. Return pixels [N, 2], depths [N] and an in-image mask [N]."""
        u, v, depth = self.projection[:, :3] @ xyz.T + self.projection[:, 3:]
        u, v = u / np.maximum(depth, NEAR_PLANE), v / np.maximum(depth, NEAR_PLANE)
        in_image_mask = (
            (depth > NEAR_PLANE) & (u >= 0) & (u < self.size[0]) & (v >= 0) & (v < self.size[1])
        )
        return np.stack([u, v], 1), depth, in_image_mask

    def find_visible_points(self, xyz: ndarray, spacing: float) -> tuple[ndarray, ndarray]:
        """Return the indices [K] and pixels [K, 2] of the unoccluded points of `xyz` [N, 3].

        `spacing` is the typical distance between neighbouring points of a surface, in metres.
        """
        pixels, depth, in_image_mask = self.project(xyz)
        indices = np.flatnonzero(in_image_mask)
        pixels = pixels[indices]
        depth = depth[indices]
        occluded_mask = np.zeros(len(indices), bool)
        focal_length = np.linalg.norm(np.cross(self.projection[0, :3], self.projection[2, :3]))
        footprint_pixels = spacing * focal_length / depth
        longer_side = max(self.size)
        for buffer_size in DEPTH_BUFFER_SIZES:
            cells = (pixels * (buffer_size / longer_side)).astype(np.int64)
            cell_indices = cells @ (1, buffer_size + 1)
            is_finest = buffer_size == DEPTH_BUFFER_SIZES[0]
            occluder_mask = (footprint_pixels > 0.5 * longer_side / buffer_size) | is_finest
            depth_buffer = np.full((buffer_size + 1) ** 2, np.inf)
            np.minimum.at(depth_buffer, cell_indices[occluder_mask], depth[occluder_mask])
            occluded_mask |= (
                depth > depth_buffer[cell_indices] * OCCLUSION_DEPTH_RATIO + OCCLUSION_MARGIN
            )
        return indices[~occluded_mask], pixels[~occluded_mask]
