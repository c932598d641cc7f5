"""Removal of isolated points, judged against the sampling density around them.

A surface with n points in a cell has about √n along one side of it, and so has the thinnest pole
or LiDAR ring. A point is an outlier if it has far fewer neighbours than that. Where a scan is
sparse, as in the distance, n is small and nothing is removed.
"""

import math

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial
from coteach3d.core.spatial.cells import (
    AXIS_BITS,
    EMPTY_SLOT,
    X_STEP,
    Y_STEP,
    Z_STEP,
    CellTable,
    coarsen_keys,
    find_cell,
    group_keys,
    sum_by_cell,
)
from coteach3d.core.spatial.voxels import Voxels

# Sizes are powers of two of the voxel size: with 3 cm voxels, 6 cm, 12 cm, 48 cm and 1.92 m.
NEAR_LEVEL = 1
FINE_LEVEL = 2
COARSE_LEVEL = 4
COLUMN_LEVEL = 6  # the density is the mean over a column and its eight neighbours
# The least point count in the eight cells around an inlier, relative to √n. A line has about 2.
# Fine cells have the higher ratio where √n is in or above the range, and the count is less noisy.
LINE_RATIOS = (0.5, 1.0)
DENSE_LINE_RANGE = (4.0, 6.0)
# Far from every surface, the whole scan's density is the fallback, up to this many points per cell.
MAX_FALLBACK_DENSITY = 36.0


@jit_serial
def _compute_line_counts(
    columns: CellTable, point_counts: ndarray, cell_counts: ndarray, min_density: float
) -> ndarray:
    """Return each column's √n, from its `point_counts` and `cell_counts`."""
    line_counts = np.empty(len(columns.keys))
    for column_index in range(len(line_counts)):
        point_count = cell_count = 0.0
        for offset in range(9):
            step = (offset // 3 - 1) * X_STEP + (offset % 3 - 1) * Y_STEP
            neighbour_index = find_cell(columns, columns.keys[column_index] + step)
            if neighbour_index != EMPTY_SLOT:
                point_count += point_counts[neighbour_index]
                cell_count += cell_counts[neighbour_index]
        density = max(point_count / cell_count, min_density)
        line_counts[column_index] = math.sqrt(density)
    return line_counts


@jit_serial
def _clear_isolated_voxels(
    voxel_keys: ndarray,  # [V]
    cell_indices: ndarray,  # [V]
    cells: CellTable,  # C cells, 2 ** `level` voxels wide
    level: int,
    point_counts: ndarray,  # [C]
    thresholds: ndarray,  # [C]
    inlier_mask: ndarray,  # [V] updated in place
) -> None:
    """Clear the voxels whose eight nearest cells have fewer points than their threshold."""
    for voxel_index in range(len(voxel_keys)):
        cell_index = cell_indices[voxel_index]
        point_count = point_counts[cell_index]
        corner = 1
        while corner < 8 and point_count < thresholds[cell_index]:
            key = cells.keys[cell_index]
            for axis, step in enumerate((Z_STEP, Y_STEP, X_STEP)):
                is_in_upper_half = voxel_keys[voxel_index] >> axis * AXIS_BITS + level - 1 & 1
                key += (corner >> axis & 1) * (2 * is_in_upper_half - 1) * step
            neighbour_index = find_cell(cells, key)
            if neighbour_index != EMPTY_SLOT:
                point_count += point_counts[neighbour_index]
            corner += 1
        if point_count < thresholds[cell_index]:
            inlier_mask[voxel_index] = False


def find_inliers(voxels: Voxels) -> tuple[ndarray, ndarray]:
    """Return the [V] mask of the `voxels` to keep, and the [V] point counts of their fine cells."""
    near_cells, near_indices = group_keys(coarsen_keys(voxels.keys, NEAR_LEVEL))
    fine_cells, fine_of_near = group_keys(coarsen_keys(near_cells.keys, FINE_LEVEL - NEAR_LEVEL))
    fine_indices = fine_of_near[near_indices]
    coarse_cells, coarse_of_fine = group_keys(
        coarsen_keys(fine_cells.keys, COARSE_LEVEL - FINE_LEVEL)
    )
    columns, column_of_coarse = group_keys(
        coarsen_keys(coarse_cells.keys, COLUMN_LEVEL - COARSE_LEVEL, make_columns=True)
    )
    near_counts = sum_by_cell(near_indices, voxels.point_counts, len(near_cells.keys))
    fine_counts = sum_by_cell(fine_of_near, near_counts, len(fine_cells.keys))
    coarse_counts = sum_by_cell(coarse_of_fine, fine_counts, len(coarse_cells.keys))
    column_counts = np.bincount(column_of_coarse, coarse_counts)
    # The fine cells' median, since stray points may occupy most of the coarse cells.
    fallback_density = min(float(np.median(coarse_counts[coarse_of_fine])), MAX_FALLBACK_DENSITY)
    fine_line_counts, coarse_line_counts = (
        _compute_line_counts(columns, column_counts, np.bincount(indices), min_density)[indices]
        for indices, min_density in (
            (column_of_coarse[coarse_of_fine], 0.0),
            (column_of_coarse, fallback_density),
        )
    )
    fine_thresholds = np.interp(fine_line_counts, DENSE_LINE_RANGE, LINE_RATIOS) * fine_line_counts
    near_thresholds = fine_thresholds[fine_of_near] / 2 ** (FINE_LEVEL - NEAR_LEVEL)
    coarse_indices = coarse_of_fine[fine_indices]
    inlier_mask = np.ones(len(voxels.keys), bool)
    for level_arguments in (
        (near_indices, near_cells, NEAR_LEVEL, near_counts, near_thresholds),
        (fine_indices, fine_cells, FINE_LEVEL, fine_counts, fine_thresholds),
        (
            coarse_indices,
            coarse_cells,
            COARSE_LEVEL,
            coarse_counts,
            LINE_RATIOS[0] * coarse_line_counts,
        ),
    ):
        _clear_isolated_voxels(voxels.keys, *level_arguments, inlier_mask)
    return inlier_mask, fine_counts.astype(np.float32)[fine_indices]
