"""Triton kernels for ball query and three nearest neighbours. The last grid axis is the batch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from coteach3d.core.ops.gpu.launch import launch_kernel
from coteach3d.core.ops.gpu.points import compute_squared_norm, load_points

BITS_PER_WORD = tl.constexpr(24)  # points per bit mask; float32 represents each bit exactly
MAX_SQUARED_DISTANCE = tl.constexpr(3e38)


@triton.jit
def _find_lowest_bit(mask: tl.tensor) -> tl.tensor:
    """Return the index of the lowest set bit of `mask`, read from a float32 exponent."""
    return ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _count_bits(mask: tl.tensor) -> tl.tensor:
    mask -= (mask >> 1) & 0x555555
    mask = (mask & 0x333333) + ((mask >> 2) & 0x333333)
    mask = (mask + (mask >> 4)) & 0x0F0F0F
    return (mask + (mask >> 8) + (mask >> 16)) & 0xFF


@triton.jit
def _ball_query_kernel(
    xyz_by_bit: tl.tensor,
    centers: tl.tensor,
    neighbour_indices: tl.tensor,
    word_count: int,
    ball_count: int,
    radius_squared: float,
    neighbour_count: int,
    BLOCK_BALLS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    BLOCK_NEIGHBOURS: tl.constexpr,
) -> None:
    """Pack hits into bit masks, so that ordering them takes one prefix sum step per word."""
    batch_index = tl.program_id(1).to(tl.int64)
    ball_index = tl.minimum(
        tl.program_id(0) * BLOCK_BALLS + tl.arange(0, BLOCK_BALLS)[:, None], ball_count - 1
    )
    cx, cy, cz = load_points(centers, batch_index * ball_count + ball_index, ball_index >= 0)
    xyz_by_bit += batch_index * BITS_PER_WORD * 3 * word_count
    neighbour_indices += (batch_index * ball_count + ball_index) * neighbour_count
    start = tl.full((), 0, tl.int32)
    hit_count = tl.zeros((BLOCK_BALLS, 1), tl.int32)
    first_hit = tl.full((BLOCK_BALLS, 1), 0x7FFFFFFF, tl.int32)
    while (start < word_count) & (tl.min(hit_count) < neighbour_count):
        word = start + tl.arange(0, BLOCK_WORDS)[None, :]
        hit_bits = tl.zeros((BLOCK_BALLS, BLOCK_WORDS), tl.int32)
        for bit in tl.static_range(BITS_PER_WORD):
            x_pointers = xyz_by_bit + 3 * bit * word_count + word
            dx, dy, dz = (
                tl.load(x_pointers) - cx,
                tl.load(x_pointers + word_count) - cy,
                tl.load(x_pointers + 2 * word_count) - cz,
            )
            hit_bits |= tl.where(compute_squared_norm(dx, dy, dz) < radius_squared, 1 << bit, 0)
        word_hit_count = _count_bits(hit_bits)
        output_index = hit_count + tl.cumsum(word_hit_count, 1) - word_hit_count
        word_first_hit = tl.where(
            hit_bits != 0, word * BITS_PER_WORD + _find_lowest_bit(hit_bits), 0x7FFFFFFF
        )
        first_hit = tl.minimum(first_hit, tl.min(word_first_hit, 1, keep_dims=True))
        for _ in range(tl.max(tl.minimum(word_hit_count, neighbour_count - output_index))):
            tl.store(
                neighbour_indices + output_index,
                word * BITS_PER_WORD + _find_lowest_bit(hit_bits),
                (hit_bits != 0) & (output_index < neighbour_count),
            )
            hit_bits &= hit_bits - 1
            output_index += 1
        hit_count += tl.sum(word_hit_count, 1, keep_dims=True)
        start += BLOCK_WORDS
    padding_index = tl.arange(0, BLOCK_NEIGHBOURS)[None, :]
    tl.store(
        neighbour_indices + padding_index,
        tl.where(hit_count > 0, first_hit, 0),
        (padding_index >= hit_count) & (padding_index < neighbour_count),
    )


def ball_query(xyz: Tensor, centers: Tensor, radius_squared: float, neighbour_count: int) -> Tensor:
    batch_size, ball_count, _ = centers.shape
    point_count = xyz.shape[1]
    tile_shape: dict[str, Any] = {
        "BLOCK_BALLS": 4,
        "BLOCK_WORDS": 32 if point_count <= 4608 else 64,
        "num_warps": 1,
    }
    padding = -point_count % (BITS_PER_WORD.value * tile_shape["BLOCK_WORDS"])
    padded_xyz = functional.pad(xyz, (0, 0, 0, padding), value=torch.inf)
    xyz_by_bit = (
        padded_xyz.view(batch_size, -1, 3 * BITS_PER_WORD.value).transpose(1, 2).contiguous()
    )
    neighbour_indices = xyz.new_empty(batch_size, ball_count, neighbour_count, dtype=torch.int64)
    arguments = (
        xyz_by_bit,
        centers,
        neighbour_indices,
        xyz_by_bit.shape[2],
        ball_count,
        radius_squared,
        neighbour_count,
    )
    grid = (triton.cdiv(ball_count, tile_shape["BLOCK_BALLS"]), batch_size)
    launch_kernel(
        _ball_query_kernel,
        grid,
        *arguments,
        BLOCK_NEIGHBOURS=triton.next_power_of_2(neighbour_count),
        **tile_shape,
    )
    return neighbour_indices


@triton.jit
def _ball_offsets_kernel(
    xyz: tl.tensor,
    centers: tl.tensor,
    neighbour_indices: tl.tensor,
    offsets: tl.tensor,
    point_count: int,
    ball_count: int,
    neighbour_count: int,
    radius: float,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1).to(tl.int64)
    flat_neighbour = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    column = tl.arange(0, 4)[None, :]
    valid_mask = flat_neighbour < ball_count * neighbour_count
    row = batch_index * ball_count * neighbour_count + flat_neighbour
    axis = tl.minimum(column, 2)
    point_index = batch_index * point_count + tl.load(neighbour_indices + row, valid_mask, 0)
    coordinate = tl.load(xyz + 3 * point_index + axis, valid_mask, 0.0)
    center = tl.load(
        centers + 3 * (batch_index * ball_count + flat_neighbour // neighbour_count) + axis,
        valid_mask,
        0.0,
    )
    offset = tl.where(column < 3, (coordinate - center) / radius, coordinate)
    tl.store(offsets + 4 * row + column, offset, valid_mask)


def compute_ball_offsets(
    xyz: Tensor, centers: Tensor, neighbour_indices: Tensor, radius: float
) -> Tensor:
    batch_size, ball_count, neighbour_count = neighbour_indices.shape
    offsets = xyz.new_empty(*neighbour_indices.shape, 4)
    arguments = (
        xyz,
        centers,
        neighbour_indices,
        offsets,
        xyz.shape[1],
        ball_count,
        neighbour_count,
        float(radius),
    )
    launch_kernel(
        _ball_offsets_kernel,
        (triton.cdiv(ball_count * neighbour_count, 256), batch_size),
        *arguments,
        BLOCK_SIZE=256,
    )
    return offsets


@triton.jit
def _three_nn_kernel(
    xyz: tl.tensor,
    queries: tl.tensor,
    indices: tl.tensor,
    squared_distances: tl.tensor,
    point_count: int,
    query_count: int,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1).to(tl.int64)
    query_index = tl.program_id(0) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[:, None]
    row = batch_index * query_count + query_index
    valid_mask = query_index < query_count
    point_index = tl.arange(0, BLOCK_POINTS)[None, :]
    qx, qy, qz = load_points(queries, row, valid_mask)
    x, y, z = load_points(xyz, batch_index * point_count + point_index, point_index < point_count)
    candidate_distances = tl.where(
        point_index < point_count,
        compute_squared_norm(qx - x, qy - y, qz - z),
        MAX_SQUARED_DISTANCE,
    )
    for rank in tl.static_range(3):
        min_distance = tl.min(candidate_distances, 1, keep_dims=True)
        index = tl.min(
            tl.where(candidate_distances == min_distance, point_index, point_count - 1),
            1,
            keep_dims=True,
        )
        tl.store(indices + 3 * row + rank, index, valid_mask)
        tl.store(squared_distances + 3 * row + rank, min_distance, valid_mask)
        candidate_distances = tl.where(
            point_index == index, MAX_SQUARED_DISTANCE, candidate_distances
        )


def three_nn(xyz: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    batch_size, query_count, _ = queries.shape
    padded_point_count = triton.next_power_of_2(xyz.shape[1])
    indices = torch.empty_like(queries, dtype=torch.int64)
    squared_distances = torch.empty_like(queries)
    tile_shape = {
        "BLOCK_QUERIES": max(1, 1024 // padded_point_count),
        "BLOCK_POINTS": padded_point_count,
    }
    grid = (triton.cdiv(query_count, tile_shape["BLOCK_QUERIES"]), batch_size)
    arguments = (xyz, queries, indices, squared_distances, xyz.shape[1], query_count)
    launch_kernel(
        _three_nn_kernel,
        grid,
        *arguments,
        num_warps=1 if padded_point_count <= 1024 else 8,
        **tile_shape,
    )
    return indices, squared_distances
