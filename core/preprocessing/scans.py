"""Preprocessing of a whole scan: voxels, the ground, the floor, and tiles if it is large."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.types import Scan
from coteach3d.core.preprocessing.clouds import (
    POINT_POOL_FACTOR,
    PreprocessedCloud,
    PreprocessingConfig,
)
from coteach3d.core.preprocessing.floor import move_to_floor
from coteach3d.core.preprocessing.ground import estimate_ground
from coteach3d.core.preprocessing.storeys import find_storey_floors
from coteach3d.core.preprocessing.tiling import get_max_untiled_extent, split_into_tiles
from coteach3d.core.preprocessing.voxelize import compute_robust_bounds, voxelize_scan
from coteach3d.core.spatial.cells import compute_cell_keys, group_keys

GROUND_COLUMN_SIZE = 0.3  # metres; scaled by `preprocessing.reach`
GROUND_SAMPLE_SIZE = 8192  # or one voxel in GROUND_SAMPLE_STRIDE, if that is more
GROUND_SAMPLE_STRIDE = 8
FLOOR_SAMPLE_SIZE = 4096
# A scan that is both tall and scattered was declared in too large a unit, and is not worth tiling.
MIN_SUSPECT_HEIGHT = 25.0  # metres
OBJECT_VOXELS = 16  # the side length of a typical object


def _is_scattered(points: ndarray, preprocessing: PreprocessingConfig) -> bool:
    """Return whether most of `points` [N, 3] are too far from any other to form an object."""
    cell_size = OBJECT_VOXELS * preprocessing.voxel_mm / 1000
    cells, _ = group_keys(compute_cell_keys(points, cell_size, cell_size))
    return 2 * len(cells.keys) > len(points)


def preprocess_scan(
    xyz: ndarray,
    frame: Frame,
    preprocessing: PreprocessingConfig,
    pool_factor: int = POINT_POOL_FACTOR,
    sampled_xyz: ndarray | None = None,
) -> PreprocessedCloud:
    """Convert `xyz` ([N >= 1, 3], finite, in `frame`) to network inputs.

    Each keeps up to `pool_factor` times the network's point count. Detection needs only the
    first `preprocessing.points`. Those do not depend on `pool_factor`, unless over a third
    of the points are below the floor. `sampled_xyz` is
    `sample_scan(xyz)`, if the caller has it.
    """
    points, weights, origin, heading = voxelize_scan(
        xyz, frame, preprocessing.voxel_mm, preprocessing.normalise_heading, sampled_xyz
    )
    is_sweep = preprocessing.range is not None
    bounds = compute_robust_bounds(points)
    sample = slice(
        max(GROUND_SAMPLE_SIZE, preprocessing.points, len(points) // GROUND_SAMPLE_STRIDE)
    )
    column_size = GROUND_COLUMN_SIZE * preprocessing.reach
    if ground := estimate_ground(points[sample], weights[sample], bounds, column_size, is_sweep):
        points[:, 2] -= ground.get_heights(points)
        ground = replace(ground, corner=ground.corner + origin[:2])
    max_points = pool_factor * preprocessing.points
    sample = slice(FLOOR_SAMPLE_SIZE)
    pool, floor_height = move_to_floor(
        points, points[sample], weights[sample], max_points, is_sweep
    )
    floor_origin = np.add(origin, (0, 0, floor_height))
    cloud = PreprocessedCloud(pool, floor_origin, frame, (), heading, ground)
    if (bounds[1] - bounds[0])[:2].max() <= get_max_untiled_extent(preprocessing) and (
        is_sweep or not find_storey_floors(points[sample, 2], weights[sample], preprocessing.reach)
    ):
        return cloud
    if bounds[1, 2] - bounds[0, 2] > MIN_SUSPECT_HEIGHT and _is_scattered(points, preprocessing):
        return cloud
    tiles = split_into_tiles(
        replace(cloud, points=points, origin=origin), weights, preprocessing, max_points
    )
    return replace(cloud, tiles=tiles)


def preprocess_for_detection(
    scan: Scan, frame: Frame, preprocessing: PreprocessingConfig
) -> PreprocessedCloud:
    """Preprocess `scan` in `frame`, keeping only the points that one network pass reads."""
    return preprocess_scan(scan.xyz, frame, preprocessing, 1, scan.sampled_xyz)
