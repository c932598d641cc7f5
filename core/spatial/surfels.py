"""Surfels: the centroid and the fitted plane of the points in each cell of a grid."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial
from coteach3d.core.spatial.cells import compute_cell_keys, group_keys

POINTS_PER_CELL = 11  # on average; it sets the cell size
MIN_CELL_POINTS = 3  # a cell with fewer points has no surfel
MIN_PLANE_POINTS = 5  # a cell with fewer points has no normal
MAX_THICKNESS_RATIO = 0.45  # of a plane's deviations along its normal and along its narrow side
MIN_WIDTH_RATIO = 0.25  # of the deviations along its narrow and its long side


class Surfels(NamedTuple):
    centers: ndarray  # [S, 3]
    normals: ndarray  # [S, 3] unit vectors of arbitrary sign
    planarity: ndarray  # [S] from 0 (no plane; the normal is meaningless) to 1


@jit_serial
def _accumulate_moments(points: ndarray, cell_indices: ndarray, cell_count: int) -> ndarray:
    """Return [cell_count, 10]: the count, then the sums of x, y, z, xx, xy, xz, yy, yz and zz."""
    moments = np.zeros((cell_count, 10))
    for index in range(len(points)):
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        terms = (1.0, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z)
        for column in range(10):
            moments[cell_indices[index], column] += terms[column]
    return moments


@jit_serial
def _fit_planes(moments: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Return the fields of `Surfels` for the rows of `_accumulate_moments`."""
    centers = np.empty((len(moments), 3))
    normals = np.zeros((len(moments), 3))
    planarity = np.zeros(len(moments))
    for index in range(len(moments)):
        point_count, x_sum, y_sum, z_sum, xx, xy, xz, yy, yz, zz = moments[index]
        x, y, z = x_sum / point_count, y_sum / point_count, z_sum / point_count
        centers[index, 0], centers[index, 1], centers[index, 2] = x, y, z
        xx, xy, xz = xx - x * x_sum, xy - x * y_sum, xz - x * z_sum
        yy, yz, zz = yy - y * y_sum, yz - y * z_sum, zz - z * z_sum
        trace = xx + yy + zz
        minor_sum = xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz
        if point_count < MIN_PLANE_POINTS or minor_sum <= 1e-6 * trace * trace:
            continue
        determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
        min_eigenvalue = 0.0  # by Newton's method on the characteristic polynomial
        for _ in range(3):
            residual = (
                (min_eigenvalue - trace) * min_eigenvalue + minor_sum
            ) * min_eigenvalue - determinant
            min_eigenvalue -= residual / (
                (3 * min_eigenvalue - 2 * trace) * min_eigenvalue + minor_sum
            )
        half_sum = (trace - min_eigenvalue) / 2
        product = minor_sum - 2 * min_eigenvalue * half_sum
        mid_eigenvalue = half_sum - math.sqrt(max(half_sum * half_sum - product, 0))
        if mid_eigenvalue < MIN_WIDTH_RATIO**2 * (2 * half_sum - mid_eigenvalue):
            continue
        # Each row of the adjugate of (covariance - min_eigenvalue * I) is parallel to the normal.
        xx, yy, zz = xx - min_eigenvalue, yy - min_eigenvalue, zz - min_eigenvalue
        nx, ny, nz = yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy
        if xx * zz - xz * xz > nx:
            nx, ny, nz = ny, xx * zz - xz * xz, xy * xz - xx * yz
        if xx * yy - xy * xy > max(abs(nx), abs(ny)):
            nx, ny, nz = xy * yz - xz * yy, xy * xz - xx * yz, xx * yy - xy * xy
        norm = math.sqrt(nx * nx + ny * ny + nz * nz)
        if norm > 0:
            normals[index, 0], normals[index, 1], normals[index, 2] = (
                nx / norm,
                ny / norm,
                nz / norm,
            )
            flatness = 1 - math.sqrt(max(min_eigenvalue, 0) / mid_eigenvalue) / MAX_THICKNESS_RATIO
            planarity[index] = max(flatness, 0) * min((point_count - 3) / 8, 1)
    return centers, normals, planarity


def compute_surfels(points: ndarray, radius: float, max_count: int) -> Surfels:
    """Return up to `max_count` surfels of centred `points` [N, 3], which are in a random order.

    `radius` is their spread. The cell size follows their density, so their unit has no effect.
    """
    cell_size = 2 * radius * math.sqrt(POINTS_PER_CELL / len(points))
    # A sixteenth of a surface's points have the same density in cells four times as wide.
    for _ in range(2):
        subset = points[: len(points) // 16 + 1]
        table, _ = group_keys(compute_cell_keys(subset, 4 * cell_size, 4 * cell_size))
        cell_size *= math.sqrt(0.8 * POINTS_PER_CELL * len(table.keys) / len(subset))
    table, cell_indices = group_keys(compute_cell_keys(points, cell_size, cell_size))
    moments = _accumulate_moments(points, cell_indices, len(table.keys))
    moments = moments[moments[:, 0] >= MIN_CELL_POINTS]
    return Surfels(*_fit_planes(moments[:: max(-(-len(moments) // max_count), 1)]))
