"""Splitting a scan that is larger than a room into overlapping tiles, one for each storey.

Each tile is a square core with a margin around it. The cores partition the scan, so an object
lies well inside the tile whose core contains its centre.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import TooLargeError
from coteach3d.core.io.limits import MAX_TILES
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig
from coteach3d.core.preprocessing.floor import (
    FLOOR_TOLERANCE,
    move_to_floor,
)
from coteach3d.core.preprocessing.storeys import align_floors, find_storey_floors
from coteach3d.core.spatial.cells import compute_cell_keys, group_keys
from coteach3d.core.spatial.columns import ColumnIndex

# Lengths are in metres for furniture-sized classes, and are scaled by `preprocessing.reach`.
MAX_UNTILED_EXTENT = 12.0
TILE_SIZE = 5.0
TILE_RANGE_FRACTION = 0.8  # a sweep's tile size, relative to `preprocessing.range`
CORE_FRACTION = 0.5  # a core's side length, relative to the tile's
# A scan with more cores than this gets larger ones: less than half the work, a little accuracy.
MAX_SMALL_CORES = 256
LARGE_CORE_FRACTION = 0.8
FLOOR_SEARCH_FACTOR = 1.6  # the side length, relative to the tile's, that gives it its floors
FLOOR_SAMPLE_SIZE = 4096
STOREY_SAMPLE_SIZE = 8192
SCAN_SAMPLE_SIZE = 20_000
MIN_CORE_POINTS = 20  # a core or a storey with fewer points gets no tile


def get_tile_size(preprocessing: PreprocessingConfig) -> float:
    """Return the side length of a tile, including its margins, in metres."""
    if preprocessing.range:
        return TILE_RANGE_FRACTION * preprocessing.range
    return TILE_SIZE * preprocessing.reach


def get_core_size(preprocessing: PreprocessingConfig) -> float:
    """Return the side length of a tile's core, in metres, unless the scan is very large."""
    return CORE_FRACTION * get_tile_size(preprocessing)


def get_max_untiled_extent(preprocessing: PreprocessingConfig) -> float:
    """Return the horizontal extent, in metres, above which a scan is tiled."""
    return preprocessing.range or MAX_UNTILED_EXTENT * preprocessing.reach


def _count_cores(points: ndarray, core_size: float) -> int:
    """Count the cores that the first SCAN_SAMPLE_SIZE of `points` [N, 3] occupy."""
    table, _ = group_keys(compute_cell_keys(points[:SCAN_SAMPLE_SIZE], core_size, math.inf))
    return len(table.keys)


def _make_storey_tiles(
    cloud: PreprocessedCloud,
    weights: ndarray,
    columns: ColumnIndex,
    center: ndarray,
    scan_floors: list[float],
    preprocessing: PreprocessingConfig,
    max_points: int,
) -> Iterator[PreprocessedCloud]:
    """Yield a tile around `center` [2] for each storey, with its origin on that storey's floor."""
    tile_size = get_tile_size(preprocessing)
    is_sweep = preprocessing.range is not None
    search_size = FLOOR_SEARCH_FACTOR * tile_size
    indices = columns.select_indices(center, search_size, STOREY_SAMPLE_SIZE)
    upper_floors = []
    if not is_sweep:
        heights = cloud.points[indices, 2]
        tile_floors = find_storey_floors(heights, weights[indices], preprocessing.reach)
        upper_floors = align_floors(tile_floors, scan_floors)
    for bottom, top in pairwise([-math.inf, *upper_floors, math.inf]):
        # A storey includes the floor above it, which may be all that is seen of its ceiling.
        z_range = (bottom - FLOOR_TOLERANCE, top + FLOOR_TOLERANCE)
        # Some of these are dropped as lying below the floor.
        tile_indices = columns.select_indices(center, tile_size, max_points * 3 // 2, z_range)
        if len(tile_indices) < MIN_CORE_POINTS:
            continue
        if upper_floors:
            indices = columns.select_indices(center, search_size, FLOOR_SAMPLE_SIZE, z_range)
        indices = indices[:FLOOR_SAMPLE_SIZE]
        sample = cloud.points.take(indices, axis=0)
        points = cloud.points.take(tile_indices, axis=0)
        points, floor_height = move_to_floor(
            points,
            sample,
            weights[indices],
            max_points,
            is_sweep,
            is_upper_storey=bottom > -math.inf,
        )
        points -= np.array([*center, 0], np.float32)
        yield replace(cloud, points=points, origin=np.add(cloud.origin, (*center, floor_height)))


def split_into_tiles(
    cloud: PreprocessedCloud, weights: ndarray, preprocessing: PreprocessingConfig, max_points: int
) -> tuple[PreprocessedCloud, ...]:
    """Split `cloud`, whose points have `weights` [P], into tiles of up to `max_points`."""
    core_size = get_core_size(preprocessing)
    if _count_cores(cloud.points, core_size) > MAX_SMALL_CORES:
        core_size *= LARGE_CORE_FRACTION / CORE_FRACTION
    columns = ColumnIndex(cloud.points, core_size)
    centers = columns.get_centers(MIN_CORE_POINTS)
    sample = slice(SCAN_SAMPLE_SIZE)
    scan_floors = find_storey_floors(cloud.points[sample, 2], weights[sample], preprocessing.reach)
    tiles: list[PreprocessedCloud] = []
    for center_index, center in enumerate(centers):
        if (min_tile_count := len(tiles) + len(centers) - center_index) > MAX_TILES:
            raise TooLargeError(
                f"with unit {cloud.frame.unit}, the scan covers at least {min_tile_count:,} tiles "
                f"of {get_tile_size(preprocessing):g} m, which exceeds the limit of {MAX_TILES:,}",
                remedy="Check `unit`, or split the scan.",
            )
        tiles += _make_storey_tiles(
            cloud, weights, columns, center, scan_floors, preprocessing, max_points
        )
    return tuple(tiles)
