"""Hungarian matching in Triton, by shortest augmenting paths, vectorised over the columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.launch import launch_kernel


@triton.jit
def _select_column(values: tl.tensor, column: tl.tensor, selected_column: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(column == selected_column, values, 0))


@triton.jit
def _assignment_kernel(
    cost: tl.tensor,
    row_mask: tl.tensor,
    assignment: tl.tensor,
    row_count: int,
    column_count: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    batch_index = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK_SIZE)
    column_mask = column < column_count
    cost_pointers = cost + batch_index * row_count * column_count + column
    assigned_row = tl.full((BLOCK_SIZE,), -1, tl.int32)
    potential = tl.zeros((BLOCK_SIZE,), tl.float32)
    new_row = tl.program_id(0) * 0
    while new_row < row_count:
        if tl.load(row_mask + batch_index * row_count + new_row) != 0:
            distance = tl.full((BLOCK_SIZE,), float("inf"), tl.float32)
            predecessor = tl.full((BLOCK_SIZE,), -1, tl.int32)
            visited_mask = column < 0
            row = new_row
            last_column = new_row * 0 - 1
            path_cost = tl.sum(potential * 0)
            while row >= 0:
                # A row's potential is its reduced cost at its assigned column.
                reduced_cost = (
                    tl.load(cost_pointers + row * column_count, column_mask, 0.0) - potential
                )
                new_distance = (
                    path_cost + reduced_cost - _select_column(reduced_cost, column, last_column)
                )
                improved_mask = column_mask & ~visited_mask & (new_distance < distance)
                distance = tl.where(improved_mask, new_distance, distance)
                predecessor = tl.where(improved_mask, last_column, predecessor)
                unvisited_distance = tl.where(visited_mask, float("inf"), distance)
                path_cost = tl.min(unvisited_distance)
                last_column = tl.min(
                    tl.where((unvisited_distance == path_cost) & ~visited_mask, column, BLOCK_SIZE)
                )
                visited_mask |= column == last_column
                row = _select_column(assigned_row, column, last_column)
            potential = tl.where(visited_mask, potential + distance - path_cost, potential)
            while last_column >= 0:
                previous_column = _select_column(predecessor, column, last_column)
                replacement_row = tl.where(
                    previous_column < 0,
                    new_row,
                    _select_column(assigned_row, column, previous_column),
                )
                assigned_row = tl.where(column == last_column, replacement_row, assigned_row)
                last_column = previous_column
        new_row += 1
    tl.store(assignment + batch_index * column_count + column, assigned_row, column_mask)


def solve_assignment(cost: Tensor, row_mask: Tensor) -> Tensor:
    batch_size, row_count, column_count = cost.shape
    assignment = cost.new_empty(batch_size, column_count, dtype=torch.int64)
    arguments = (cost, row_mask.contiguous(), assignment, row_count, column_count)
    launch_kernel(
        _assignment_kernel,
        (batch_size,),
        *arguments,
        BLOCK_SIZE=triton.next_power_of_2(column_count),
        num_warps=1,
    )
    return assignment
