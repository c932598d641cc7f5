"""Voxel downsampling of a scan, without its outliers. The result is independent of point order."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.rotations import make_axis_rotation
from coteach3d.core.preprocessing.anchor import compute_anchor
from coteach3d.core.preprocessing.floor import compute_density_weights
from coteach3d.core.preprocessing.outliers import find_inliers
from coteach3d.core.runtime.memory import require_memory
from coteach3d.core.spatial.cells import argsort_by_hash
from coteach3d.core.spatial.sampling import sample_scan
from coteach3d.core.spatial.voxels import average_points

BYTES_PER_VOXEL = 150  # at the peak of the remaining preprocessing, including tiles
BOUNDS_SAMPLE_SIZE = 512
POINTS_PER_OUTLIER = 100  # the bounds exclude one in this many points at each end of an axis


class VoxelizedScan(NamedTuple):
    points: ndarray  # [V >= 1, 3] float32 metres from `origin`, z up, in hash order
    weights: ndarray  # [V] float32 from 0 to 1; low where the scan is unusually sparse
    origin: ndarray  # [3] metres, in the canonical frame rotated by -`heading`
    heading: float  # radians


def voxelize_scan(
    xyz: ndarray,
    frame: Frame,
    voxel_mm: int,
    normalise_heading: bool = False,
    sample: ndarray | None = None,
) -> VoxelizedScan:
    """Average `xyz` ([N >= 1, 3], finite, in `frame`) in voxels, and remove the isolated ones.

    `sample` is `sample_scan(xyz)`, if the caller has it.
    """
    xyz = np.ascontiguousarray(xyz, np.float64)
    voxel_size = voxel_mm / 1000
    canonical_from_scan = frame.get_canonical_transform()
    centroid, heading = compute_anchor(
        xyz, sample_scan(xyz) if sample is None else sample, canonical_from_scan
    )
    heading = heading if normalise_heading else 0.0
    rotation = make_axis_rotation(2, -heading)
    # The centroid is in the middle of a voxel, so that a flat scan is not on a boundary.
    origin = rotation @ centroid - voxel_size / 2
    voxels_from_scan = np.column_stack([rotation @ canonical_from_scan, -origin]) / voxel_size
    voxels = average_points(xyz, voxels_from_scan)
    require_memory(xyz.nbytes + BYTES_PER_VOXEL * len(voxels.keys))
    inlier_mask, densities = find_inliers(voxels)
    order = argsort_by_hash(voxels.keys)
    if inlier_mask.any():
        order = order.compress(inlier_mask.take(order))
    points = voxels.centroids.take(order, axis=0)
    points *= voxel_size
    return VoxelizedScan(points, compute_density_weights(densities.take(order)), origin, heading)


def compute_robust_bounds(points: ndarray) -> ndarray:
    """Return the [2, 3] 1st and 99th percentiles of `points` ([N, 3], in no spatial order)."""
    sorted_coordinates = np.sort(points[:BOUNDS_SAMPLE_SIZE].T)
    outlier_count = sorted_coordinates.shape[1] // POINTS_PER_OUTLIER
    return sorted_coordinates[:, [outlier_count, -1 - outlier_count]].T
