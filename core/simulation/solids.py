"""Geometric primitives for simulated scenes, and ray casting against them."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numba import prange
from numpy import ndarray

from coteach3d.core.ops.cpu.launch import launch_kernel
from coteach3d.core.runtime.jit import jit_parallel, jit_serial

Vector3 = tuple[float, float, float]


class Shape(IntEnum):
    CUBOID = 0
    CYLINDER = 1  # its axis is the local z axis
    ELLIPSOID = 2
    ROUNDED_CUBOID = 3  # the intersection of a cuboid and an ellipsoid


def make_rotation_matrix(yaw: float = 0, pitch: float = 0) -> ndarray:
    """Return the [3, 3] rotation by `pitch` about y (+z towards +x), then by `yaw` about z."""
    cos_yaw, sin_yaw = math.cos(yaw), math.sin(yaw)
    cos_pitch, sin_pitch = math.cos(pitch), math.sin(pitch)
    yaw_rotation = np.array([[cos_yaw, -sin_yaw, 0], [sin_yaw, cos_yaw, 0], [0, 0, 1]])
    pitch_rotation = np.array([[cos_pitch, 0, sin_pitch], [0, 1, 0], [-sin_pitch, 0, cos_pitch]])
    return yaw_rotation @ pitch_rotation


@dataclass(frozen=True, slots=True)
class Solid:
    """An affine transform of a unit shape, which spans -1..1 on each axis."""

    shape: Shape
    center: ndarray  # [3] metres
    axes: ndarray  # [3, 3] metres; the columns are the half-axes

    def apply_transform(self, yaw: float, offset: Vector3) -> "Solid":
        """Return a copy rotated by `yaw` radians about z, then translated by `offset` metres."""
        rotation = make_rotation_matrix(yaw)
        return Solid(self.shape, rotation @ self.center + offset, rotation @ self.axes)

    def get_half_extents(self) -> ndarray:
        """Return the [3] half extents along x, y and z, in metres."""
        if self.shape == Shape.ELLIPSOID:
            return np.linalg.norm(self.axes, axis=1)
        if self.shape == Shape.CYLINDER:
            return np.linalg.norm(self.axes[:, :2], axis=1) + np.abs(self.axes[:, 2])
        return np.abs(self.axes).sum(axis=1)


def make_solid(
    shape: Shape, base: Vector3, size: Vector3, yaw: float = 0, pitch: float = 0
) -> Solid:
    """Make a solid of `size` metres, rotated about `base`, the centre of its bottom face."""
    axes = make_rotation_matrix(yaw, pitch) * np.array(size) / 2
    return Solid(shape, np.array(base) + axes[:, 2], axes)


@jit_serial
def _intersect_slab(origin: float, direction: float) -> tuple[float, float]:
    """Return the interval of t in which -1 <= `origin` + t * `direction` <= 1."""
    t_lower, t_upper = (-1 - origin) / direction, (1 - origin) / direction
    return min(t_lower, t_upper), max(t_lower, t_upper)


@jit_serial
def _solve_quadratic(a: float, half_b: float, c: float) -> tuple[float, float]:
    """Return the real roots of a t^2 + 2 half_b t + c, or the empty interval (inf, -inf)."""
    discriminant = half_b * half_b - a * c
    if discriminant < 0:
        return np.inf, -np.inf
    discriminant_root = math.sqrt(discriminant)
    return (-half_b - discriminant_root) / a, (-half_b + discriminant_root) / a


@jit_serial
def _intersect_unit_shape(shape: int, origin: ndarray, dx: float, dy: float, dz: float) -> float:
    """Return the t at which `origin` [3] + t * (dx, dy, dz) enters `shape`, or inf on a miss."""
    x, y, z = origin[0], origin[1], origin[2]
    t_near, t_far = _intersect_slab(z, dz)
    if shape in (0, 3):  # CUBOID, ROUNDED_CUBOID
        for t_entry, t_exit in (_intersect_slab(x, dx), _intersect_slab(y, dy)):
            t_near, t_far = max(t_near, t_entry), min(t_far, t_exit)
    if shape != 0:  # every shape except CUBOID is bounded by a quadric
        z_weight = 0.0 if shape == 1 else 1.0
        radius_squared = 1.9 if shape == 3 else 1.0
        t_entry, t_exit = _solve_quadratic(
            dx * dx + dy * dy + z_weight * dz * dz,
            x * dx + y * dy + z_weight * z * dz,
            x * x + y * y + z_weight * z * z - radius_squared,
        )
        t_near, t_far = max(t_near, t_entry), min(t_far, t_exit)
    return t_near if 0 < t_near <= t_far else np.inf


@jit_parallel
def _cast_rays_kernel(
    rays: ndarray,  # [R, 3] unit vectors
    shapes: ndarray,  # [S] Shape values
    inverse_axes: ndarray,  # [S, 3, 3] from the world frame to each unit shape's frame
    local_origins: ndarray,  # [S, 3] the rays' origin in each unit shape's frame
    cones: ndarray,  # [S, 4] each bounding cone's axis and minimum dot product
    distances: ndarray,  # [R] output in metres, initially inf
    solid_indices: ndarray,  # [R] output, initially -1
) -> None:
    for ray_index in prange(len(rays)):
        x, y, z = rays[ray_index, 0], rays[ray_index, 1], rays[ray_index, 2]
        for solid_index in range(len(shapes)):
            if (
                x * cones[solid_index, 0] + y * cones[solid_index, 1] + z * cones[solid_index, 2]
                >= cones[solid_index, 3]
            ):
                dx = (
                    inverse_axes[solid_index, 0, 0] * x
                    + inverse_axes[solid_index, 0, 1] * y
                    + inverse_axes[solid_index, 0, 2] * z
                )
                dy = (
                    inverse_axes[solid_index, 1, 0] * x
                    + inverse_axes[solid_index, 1, 1] * y
                    + inverse_axes[solid_index, 1, 2] * z
                )
                dz = (
                    inverse_axes[solid_index, 2, 0] * x
                    + inverse_axes[solid_index, 2, 1] * y
                    + inverse_axes[solid_index, 2, 2] * z
                )
                distance = _intersect_unit_shape(
                    shapes[solid_index], local_origins[solid_index], dx, dy, dz
                )
                if distance < distances[ray_index]:
                    distances[ray_index] = distance
                    solid_indices[ray_index] = solid_index


def cast_rays(solids: list[Solid], origin: ndarray, rays: ndarray) -> tuple[ndarray, ndarray]:
    """Cast the unit vectors `rays` [R, 3] from `origin` [3] against `solids`.

    Return the [R] distances in metres and [R] indices of the nearest hits; inf and -1 on a miss.
    """
    axes = np.stack([solid.axes for solid in solids])
    center_offsets = np.stack([solid.center for solid in solids]) - origin
    inverse_axes = np.linalg.inv(axes)
    # A ray outside the cone tangent to a solid's bounding sphere cannot hit the solid.
    tangent_squared = (center_offsets**2).sum(axis=1) - (axes**2).sum(axis=(1, 2))
    min_dot_products = np.where(tangent_squared > 0, np.sqrt(np.abs(tangent_squared)), -np.inf)
    cones = np.c_[center_offsets, min_dot_products]
    shapes = np.array([solid.shape for solid in solids], np.int64)
    local_origins = -np.einsum("pij,pj->pi", inverse_axes, center_offsets)
    distances = np.full(len(rays), np.inf)
    solid_indices = np.full(len(rays), -1)
    launch_kernel(
        _cast_rays_kernel,
        rays,
        shapes,
        inverse_axes,
        local_origins,
        cones,
        distances,
        solid_indices,
    )
    return distances, solid_indices
