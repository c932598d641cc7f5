"""An index of points by vertical column, for taking the first points of a square."""

import math

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial
from coteach3d.core.spatial.cells import (
    AXIS_MASK,
    AXIS_OFFSET,
    EMPTY_SLOT,
    X_STEP,
    Y_STEP,
    CellTable,
    compute_cell_keys,
    find_cell,
    group_keys,
)


@jit_serial
def _sort_by_column(
    points: ndarray, column_indices: ndarray, starts: ndarray
) -> tuple[ndarray, ndarray]:
    """Return the [N] indices and the [N, 3] `points`, in a stable order by `column_indices` [N]."""
    order = np.empty(len(points), np.int32)
    sorted_points = np.empty_like(points)
    positions = starts.copy()
    for index in range(len(points)):
        position = positions[column_indices[index]]
        positions[column_indices[index]] += 1
        order[position] = index
        for axis in range(3):
            sorted_points[position, axis] = points[index, axis]
    return order, sorted_points


@jit_serial
def _select_in_box(
    table: CellTable,
    starts: ndarray,
    order: ndarray,
    sorted_points: ndarray,
    column_size: float,
    bounds: ndarray,  # [2, 3]
    min_count: int,
) -> ndarray:
    """Return the indices of the points within `bounds`: the lowest `min_count`, or more."""
    (min_x, min_y, min_z), (max_x, max_y, max_z) = bounds
    columns = [
        column_index
        for x in range(math.floor(min_x / column_size), math.floor(max_x / column_size) + 1)
        for y in range(math.floor(min_y / column_size), math.floor(max_y / column_size) + 1)
        for key in [(x + AXIS_OFFSET) * X_STEP + (y + AXIS_OFFSET) * Y_STEP + AXIS_OFFSET]
        for column_index in [find_cell(table, key)]
        if column_index != EMPTY_SLOT
    ]
    positions = [starts[column_index] for column_index in columns]
    total_count = 0
    for column_index in columns:
        total_count += starts[column_index + 1] - starts[column_index]
    selected_indices = np.empty(total_count, np.int32)
    selected_count = index_limit = 0
    # Each round reads about `min_count` / 2 points: those below the next limit of the index.
    while selected_count < min_count and total_count and index_limit < len(order):
        index_limit += len(order) * min_count // (2 * total_count) + 1
        for rank, column_index in enumerate(columns):
            position = positions[rank]
            while position < starts[column_index + 1] and order[position] < index_limit:
                x, y, z = sorted_points[position]
                selected_indices[selected_count] = order[position]
                selected_count += (
                    (min_x <= x)
                    & (x < max_x)
                    & (min_y <= y)
                    & (y < max_y)
                    & (min_z <= z)
                    & (z < max_z)
                )
                position += 1
            positions[rank] = position
    return selected_indices[:selected_count]


class ColumnIndex:
    """`points` [N, 3] float32 in a random order, grouped in columns of `column_size`."""

    def __init__(self, points: ndarray, column_size: float) -> None:
        self._column_size = column_size
        self._table, column_indices = group_keys(compute_cell_keys(points, column_size, math.inf))
        self._starts = np.r_[0, np.bincount(column_indices).cumsum()]
        self._order, self._sorted_points = _sort_by_column(points, column_indices, self._starts)

    def get_centers(self, min_point_count: int) -> ndarray:
        """Return the sorted [C, 2] centres of the columns with `min_point_count` points or more."""
        keys = np.sort(self._table.keys[np.diff(self._starts) >= min_point_count])
        cells = np.c_[keys // X_STEP, keys // Y_STEP & AXIS_MASK] - AXIS_OFFSET
        return (cells + 0.5) * self._column_size

    def select_indices(
        self,
        center: ndarray,
        side_length: float,
        max_count: int,
        z_range: tuple[float, float] = (-math.inf, math.inf),
    ) -> ndarray:
        """Return the lowest `max_count` indices of the points in a square around `center` [2]."""
        bounds = np.column_stack([np.add(center, [[-side_length / 2], [side_length / 2]]), z_range])
        indices = _select_in_box(
            self._table,
            self._starts,
            self._order,
            self._sorted_points,
            self._column_size,
            bounds,
            max_count,
        )
        indices.sort()
        return indices[:max_count]
