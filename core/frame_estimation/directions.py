"""The directions that gravity may have: those to which most surfaces are horizontal or vertical."""

import math

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_inline, jit_serial
from coteach3d.core.spatial.surfels import Surfels

Vector = tuple[float, float, float]

SEED_COUNT = 40  # normals that are tried as the first axis
SEARCH_TOLERANCE = math.sin(math.radians(12))
REFINEMENT_TOLERANCES = tuple(math.sin(math.radians(degrees)) for degrees in (20, 16, 12, 10, 10))
SUPPORT_TOLERANCE = math.sin(math.radians(10))
MIN_TILT = math.radians(2.5)  # a smaller tilt is ignored
# Up to this angle, a tilt must raise the support by MIN_SUPPORT_GAIN of the planar surfaces.
MAX_SNAPPED_TILT = math.radians(15)
MIN_SUPPORT_GAIN = 0.05


@jit_inline
def _compute_kernel(squared_sine: float, tolerance: float) -> float:
    """Return Tukey's biweight of an angle: 1 at zero, and 0 from the sine `tolerance`."""
    return max(1 - squared_sine / (tolerance * tolerance), 0.0) ** 2


@jit_serial
def make_tangents(x: float, y: float, z: float) -> tuple[Vector, Vector]:
    """Return two unit vectors that are perpendicular to each other and to the unit (x, y, z)."""
    ux, uy, uz = (-y, x, 0.0) if abs(z) < 0.7 else (0.0, -z, y)
    norm = math.sqrt(ux * ux + uy * uy + uz * uz)
    ux, uy, uz = ux / norm, uy / norm, uz / norm
    return (ux, uy, uz), (y * uz - z * uy, z * ux - x * uz, x * uy - y * ux)


@jit_serial
def measure_support(normals: ndarray, weights: ndarray, axis: ndarray) -> tuple[float, float]:
    """Return the sums of `weights` [S] over the `normals` [S, 3] along `axis`, and across it."""
    horizontal_sum = vertical_sum = 0.0
    for index in range(len(normals)):
        cosine = normals[index, 0] * axis[0] + normals[index, 1] * axis[1]
        cosine += normals[index, 2] * axis[2]
        horizontal_sum += weights[index] * _compute_kernel(1 - cosine * cosine, SUPPORT_TOLERANCE)
        vertical_sum += weights[index] * _compute_kernel(cosine * cosine, SUPPORT_TOLERANCE)
    return horizontal_sum, vertical_sum


@jit_serial
def refine_axis(normals: ndarray, weights: ndarray, axis: ndarray) -> ndarray:
    """Return the unit vector near `axis` [3] to which `normals` are most parallel or perpendicular.

    Each round is a reweighted Gauss-Newton step in the plane tangent to the axis.
    """
    x, y, z = axis[0], axis[1], axis[2]
    for tolerance in REFINEMENT_TOLERANCES:
        (ux, uy, uz), (vx, vy, vz) = make_tangents(x, y, z)
        uu = vv = 2.0  # damping, for a direction that no surface constrains
        uv = u_gradient = v_gradient = 0.0
        for index in range(len(normals)):
            nx, ny, nz = normals[index, 0], normals[index, 1], normals[index, 2]
            cosine = nx * x + ny * y + nz * z
            u, v = nx * ux + ny * uy + nz * uz, nx * vx + ny * vy + nz * vz
            horizontal_weight = weights[index] * _compute_kernel(1 - cosine * cosine, tolerance)
            vertical_weight = weights[index] * _compute_kernel(cosine * cosine, tolerance)
            uu += horizontal_weight + vertical_weight * u * u
            vv += horizontal_weight + vertical_weight * v * v
            uv += vertical_weight * u * v
            u_gradient += (horizontal_weight - vertical_weight) * cosine * u
            v_gradient += (horizontal_weight - vertical_weight) * cosine * v
        determinant = uu * vv - uv * uv
        u_step = (vv * u_gradient - uv * v_gradient) / determinant
        v_step = (uu * v_gradient - uv * u_gradient) / determinant
        x += u_step * ux + v_step * vx
        y += u_step * uy + v_step * vy
        z += u_step * uz + v_step * vz
        norm = math.sqrt(x * x + y * y + z * z)
        x, y, z = x / norm, y / norm, z / norm
    refined_axis = np.empty(3)
    refined_axis[0], refined_axis[1], refined_axis[2] = x, y, z
    return refined_axis


@jit_serial
def _find_best_seed(normals: ndarray, weights: ndarray) -> tuple[int, float]:
    """Return the index of the normal that best serves as one of three orthogonal axes.

    Also return the angle of the other two, from the `make_tangents` of that normal.
    """
    best_score, best_index, best_angle = -1.0, 0, 0.0
    for seed_index in range(0, len(normals), len(normals) // SEED_COUNT + 1):
        x, y, z = normals[seed_index, 0], normals[seed_index, 1], normals[seed_index, 2]
        (ux, uy, uz), (vx, vy, vz) = make_tangents(x, y, z)
        horizontal_sum = real_sum = imaginary_sum = 0.0
        for index in range(len(normals)):
            nx, ny, nz = normals[index, 0], normals[index, 1], normals[index, 2]
            cosine = nx * x + ny * y + nz * z
            u, v = nx * ux + ny * uy + nz * uz, nx * vx + ny * vy + nz * vz
            horizontal_sum += weights[index] * _compute_kernel(
                1 - cosine * cosine, SEARCH_TOLERANCE
            )
            vertical_weight = weights[index] * _compute_kernel(cosine * cosine, SEARCH_TOLERANCE)
            # The fourth power of u + iv is the same for directions a quarter turn apart.
            real_sum += vertical_weight * ((u * u - v * v) ** 2 - 4 * u * u * v * v)
            imaginary_sum += vertical_weight * 4 * u * v * (u * u - v * v)
        score = horizontal_sum + 0.7 * math.hypot(real_sum, imaginary_sum)
        if score > best_score:
            best_score, best_index = score, seed_index
            best_angle = math.atan2(imaginary_sum, real_sum) / 4
    return best_index, best_angle


def find_orthogonal_axes(normals: ndarray, weights: ndarray) -> list[ndarray]:
    """Return three nearly orthogonal unit vectors that fit `normals` [S >= 1, 3]."""
    seed_index, angle = _find_best_seed(normals, weights)
    u, v = np.array(make_tangents(*normals[seed_index].tolist()))
    cosine, sine = math.cos(angle), math.sin(angle)
    axes = (normals[seed_index], cosine * u + sine * v, cosine * v - sine * u)
    return [refine_axis(normals, weights, axis) for axis in axes]


def _snap_to_axes(normals: ndarray, weights: ndarray, axis: ndarray, axes: ndarray) -> ndarray:
    """Return the row of `axes` [3, 3] nearest `axis` [3], unless the surfaces prefer `axis`."""
    cosines = np.abs(axes @ axis)
    nearest_axis = axes[cosines.argmax()]
    if cosines.max() > math.cos(MIN_TILT):
        return nearest_axis
    if cosines.max() > math.cos(MAX_SNAPPED_TILT):
        support, snapped_support = (
            sum(measure_support(normals, weights, vector)) for vector in (axis, nearest_axis)
        )
        if support - snapped_support < MIN_SUPPORT_GAIN * weights.sum():
            return nearest_axis
    return axis


def find_up_candidates(surfels: Surfels, expected_axes: ndarray) -> ndarray:
    """Return [6 or 8, 3] unit vectors: ± each axis of the structure.

    One that `_snap_to_axes` moves to a row of the rotation `expected_axes` [3, 3] is exactly that
    row. The last row, the expected up direction, is added if no axis is near it.
    """
    is_planar = surfels.planarity > 0
    normals, weights = surfels.normals[is_planar], surfels.planarity[is_planar]
    axes = [
        _snap_to_axes(normals, weights, axis, expected_axes)
        for axis in find_orthogonal_axes(normals, weights)
    ]
    if all(abs(axis @ expected_axes[2]) < math.cos(MAX_SNAPPED_TILT) for axis in axes):
        axes.append(expected_axes[2])
    return np.concatenate([axes, np.negative(axes)])
