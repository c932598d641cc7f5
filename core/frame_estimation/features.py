"""Features of a scan under each hypothesis of its up direction and unit.

They depend little on the scan's heading, and on its origin only for a camera frame.
Shape letters: S surfels, D directions, U units, F features.
"""

import math

import numpy as np
from numpy import ndarray

from coteach3d.core.frame_estimation.directions import make_tangents
from coteach3d.core.runtime.jit import jit_inline, jit_serial
from coteach3d.core.spatial.surfels import Surfels

TRIMMED_FRACTION = 0.015  # of the surfels at each end, which the bottom and the top exclude
GRID_SIZE = 14  # columns per horizontal axis
RELATIVE_BIN_COUNT = 8
METRIC_BIN_COUNT = 24  # from 0 to 55 m; the first is 0.1 m wide
SIZE_BIN_COUNT = 16  # in octaves from MIN_SIZE
MIN_SIZE = 0.1  # metres
# Histograms of relative height for horizontal, vertical and other surfaces, then 17 scalars.
SCALAR_START = 3 * RELATIVE_BIN_COUNT
METRIC_START = SCALAR_START + 17
# Histograms of height for horizontal and for all surfaces; then height, radius and camera height.
FEATURE_COUNT = METRIC_START + 2 * METRIC_BIN_COUNT + 3 * SIZE_BIN_COUNT
MIN_FRUSTUM_COSINE = 0.72  # the least mean cosine between a camera's rays and their mean
MAX_FRUSTUM_COSINE = 0.985  # above this, the scan is merely far from its origin


@jit_inline
def _add_to_bins(row: ndarray, start: int, bin_count: int, position: float, weight: float) -> None:
    """Share `weight` between the two bins around `position`, among `bin_count` from `start`."""
    position = min(max(position, 0.0), bin_count - 1.001)
    bin_index = int(position)
    row[start + bin_index] += weight * (1 - position + bin_index)
    row[start + bin_index + 1] += weight * (position - bin_index)


@jit_serial
def _describe_columns(
    local_centers: ndarray, horizontality: ndarray, radius: float, height: float, out: ndarray
) -> None:
    """Write column statistics to `out` [8]. `local_centers` is [3, S], with z from 0.

    They are the horizontal surface with points above it, and below it; the columns' mean bottom
    and top; the fractions that reach the bottom, reach the top, and are tall; and their count.
    """
    surfel_count = len(horizontality)
    bottoms = np.full(GRID_SIZE * GRID_SIZE, np.inf)
    tops = np.full(GRID_SIZE * GRID_SIZE, -np.inf)
    column_indices = np.zeros(surfel_count, np.int64)
    for index in range(surfel_count):
        for axis in range(2):
            position = (local_centers[axis, index] / (4 * radius) + 0.5) * GRID_SIZE
            cell = int(min(max(position, 0.0), GRID_SIZE - 1.0))
            column_indices[index] = column_indices[index] * GRID_SIZE + cell
        column = column_indices[index]
        bottoms[column] = min(bottoms[column], local_centers[2, index] / height)
        tops[column] = max(tops[column], local_centers[2, index] / height)
    for index in range(surfel_count):
        relative_height = local_centers[2, index] / height
        weight = horizontality[index] / surfel_count
        out[0] += weight * (tops[column_indices[index]] > relative_height + 0.15)
        out[1] += weight * (bottoms[column_indices[index]] < relative_height - 0.15)
    column_count = 0
    for column in range(len(tops)):
        if tops[column] >= bottoms[column]:
            column_count += 1
            out[2] += min(max(bottoms[column], 0.0), 1.0)
            out[3] += min(max(tops[column], 0.0), 1.0)
            out[4] += bottoms[column] < 0.08
            out[5] += tops[column] > 0.92
            out[6] += tops[column] - bottoms[column] > 0.6
    for feature_index in range(2, 7):
        out[feature_index] /= column_count
    out[0], out[1], out[7] = math.sqrt(out[0]), math.sqrt(out[1]), column_count / len(tops)


@jit_serial
def _describe_direction(
    surfels: Surfels,
    up: ndarray,  # [3] unit vector
    heights: ndarray,  # [S] from the bottom, in the scan's unit
    height: float,  # from the bottom to the top
    camera: ndarray,  # [4] see `_describe_camera`; zeros if the scan is not a camera frame
    scales: ndarray,  # [U] metres per scan unit
    out: ndarray,  # [U, F] initially zero
) -> None:
    centers, normals, planarity = surfels
    surfel_count = len(centers)
    tangents = make_tangents(up[0], up[1], up[2])
    local_centers = np.empty((3, surfel_count))
    horizontality = np.empty(surfel_count)
    row = out[0]
    uu = uv = vv = 0.0
    for index in range(surfel_count):
        for axis in range(2):
            x, y, z = tangents[axis]
            position = centers[index, 0] * x + centers[index, 1] * y + centers[index, 2] * z
            local_centers[axis, index] = position
        local_centers[2, index] = heights[index]
        u, v = local_centers[0, index], local_centers[1, index]
        uu, uv, vv = uu + u * u, uv + u * v, vv + v * v
        cosine = normals[index, 0] * up[0] + normals[index, 1] * up[1] + normals[index, 2] * up[2]
        confidence = min(3 * planarity[index], 1.0)
        horizontality[index] = confidence * max(1 - (1 - cosine * cosine) / 0.12, 0.0)
        verticality = confidence * max(1 - cosine * cosine / 0.12, 0.0)
        position = heights[index] / height * (RELATIVE_BIN_COUNT - 1)
        weights = (horizontality[index], verticality, 1 - horizontality[index] - verticality)
        for orientation_index in range(3):
            start = orientation_index * RELATIVE_BIN_COUNT
            _add_to_bins(
                row, start, RELATIVE_BIN_COUNT, position, weights[orientation_index] / surfel_count
            )
    for feature_index in range(SCALAR_START):
        row[feature_index] = math.sqrt(max(row[feature_index], 0.0))
    radius = max(math.sqrt((uu + vv) / surfel_count), 0.01 * height)
    _describe_columns(local_centers, horizontality, radius, height, row[SCALAR_START:])
    start = SCALAR_START + 8
    row[start] = math.log(height / radius) / 2
    row[start + 1] = math.hypot(uu - vv, 2 * uv) / (uu + vv + 1e-30)
    is_camera, pitch_sine, vertical_fraction, camera_height = camera
    row[start + 2], row[start + 3], row[start + 4] = is_camera, 2 * pitch_sine, vertical_fraction
    row[start + 5] = min(max(camera_height / height, -1.0), 3.0)
    for index in range(surfel_count if is_camera else 0):
        row[start + 6 + (heights[index] > camera_height)] += 4 * horizontality[index] / surfel_count
        row[start + 8] += (heights[index] > camera_height) / surfel_count
    for scale_index in range(len(scales)):
        scale, row = scales[scale_index], out[scale_index]
        for feature_index in range(METRIC_START):
            row[feature_index] = out[0, feature_index]
        for index in range(surfel_count):
            # Linear near the floor, where furniture is, and saturating far above it.
            metres = max(heights[index] * scale, 0.0)
            position = METRIC_BIN_COUNT * metres / (metres + 2.4)
            _add_to_bins(row, METRIC_START, METRIC_BIN_COUNT, position, horizontality[index])
            _add_to_bins(row, METRIC_START + METRIC_BIN_COUNT, METRIC_BIN_COUNT, position, 1.0)
        start = METRIC_START + 2 * METRIC_BIN_COUNT
        for feature_index in range(METRIC_START, start):
            row[feature_index] = math.sqrt(row[feature_index] / surfel_count)
        sizes = (height, radius, camera_height)
        for size_index in range(3 if is_camera else 2):
            position = math.log2(max(sizes[size_index] * scale / MIN_SIZE, 1.0))
            _add_to_bins(row, start + size_index * SIZE_BIN_COUNT, SIZE_BIN_COUNT, position, 1.0)


def _describe_camera(centers: ndarray, origin: ndarray, directions: ndarray) -> ndarray:
    """Return [D, 4] for a camera at `origin` [3], or zeros if `centers` [S, 3] fill no frustum.

    The columns are 1, the sine of its pitch, the vertical fraction of its rays' variance, and its
    coordinate along each of `directions` [D, 3].
    """
    rays = centers - origin
    rays /= np.sqrt(np.square(rays) @ np.ones(3) + 1e-30)[:, None]
    mean_ray = np.ones(len(rays)) @ rays / len(rays)
    mean_cosine = math.hypot(*mean_ray)
    camera = np.zeros((len(directions), 4))
    if MIN_FRUSTUM_COSINE < mean_cosine < MAX_FRUSTUM_COSINE:
        rays -= mean_ray
        covariance = rays.T @ rays
        camera[:, 0] = 1
        camera[:, 1] = directions @ mean_ray / mean_cosine
        camera[:, 2] = (directions @ covariance * directions).sum(1) / covariance.trace()
        camera[:, 3] = directions @ origin
    return camera


def compute_features(
    surfels: Surfels, origin: ndarray, directions: ndarray, scales: ndarray
) -> ndarray:
    """Return [D, U, F] float32 for up `directions` [D, 3] and `scales` [U] (metres per unit).

    `origin` [3] is the scan's origin, in the centred coordinates of `surfels`.
    """
    heights = directions @ surfels.centers.T
    trimmed_count = int(TRIMMED_FRACTION * heights.shape[1])
    bottoms, tops = np.sort(heights)[:, [trimmed_count, -1 - trimmed_count]].T
    extents = np.maximum(tops - bottoms, 0.01 * (tops - bottoms).max() + 1e-30)
    heights -= bottoms[:, None]
    cameras = _describe_camera(surfels.centers, origin, directions)
    cameras[:, 3] -= cameras[:, 0] * bottoms
    features = np.zeros((len(directions), len(scales), FEATURE_COUNT), np.float32)
    for up, up_heights, extent, camera, out in zip(
        directions, heights, extents.tolist(), cameras, features, strict=True
    ):
        _describe_direction(surfels, up, up_heights, extent, camera, scales, out)
    return features
