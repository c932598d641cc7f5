"""Numba kernels for farthest point sampling, ball query and three nearest neighbours.

They use no fast-math, so distances equal the reference's bit for bit.
"""

import numpy as np
import torch
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray
from torch import Tensor

from coteach3d.core.ops.cpu.launch import launch_kernel, to_channels_first
from coteach3d.core.runtime.jit import jit_parallel, jit_serial

SAMPLING_BLOCK_SIZE = 512  # points scanned for the argmax, once its block is known
BALL_BLOCK_SIZE = 64  # points per bit mask
QUERY_BLOCK_SIZE = 128


@jit_serial
def _update_min_distances(
    x: ndarray, y: ndarray, z: ndarray, min_distances: ndarray, sample: tuple
) -> int:
    """Lower the squared `min_distances` [N] for the new `sample`; return their maximum's bits.

    An integer maximum vectorises, whereas a float maximum does not.
    """
    max_bits = np.int32(0)
    for point_index in range(len(min_distances)):
        dx, dy, dz = (
            x[point_index] - sample[0],
            y[point_index] - sample[1],
            z[point_index] - sample[2],
        )
        min_distance = np.float32(min(min_distances[point_index], dx * dx + dy * dy + dz * dz))
        min_distances[point_index] = min_distance
        max_bits = max(max_bits, min_distance.view(np.int32))
    return int(max_bits)


@jit_serial
def _sample_cloud(xyz_channels: ndarray, sample_indices: ndarray) -> None:
    x, y, z = xyz_channels[0], xyz_channels[1], xyz_channels[2]
    min_distances = np.full(len(x), np.inf, np.float32)
    distance_bits = min_distances.view(np.int32)
    last_index = 0
    for step in range(len(sample_indices)):
        sample_indices[step] = last_index
        sample = (x[last_index], y[last_index], z[last_index])
        farthest_distance_bits = -1
        for start in range(0, len(x), SAMPLING_BLOCK_SIZE):
            block = slice(start, start + SAMPLING_BLOCK_SIZE)
            max_bits = _update_min_distances(
                x[block], y[block], z[block], min_distances[block], sample
            )
            if max_bits > farthest_distance_bits:
                farthest_distance_bits = max_bits
                last_index = start
        while last_index < len(x) - 1 and distance_bits[last_index] < farthest_distance_bits:
            last_index += 1


@jit_parallel
def _farthest_point_sample_kernel(xyz_channels: ndarray, sample_indices: ndarray) -> None:
    for batch_index in prange(len(xyz_channels)):
        _sample_cloud(xyz_channels[batch_index], sample_indices[batch_index])


def farthest_point_sample(xyz: Tensor, sample_count: int) -> Tensor:
    sample_indices = torch.empty(len(xyz), sample_count, dtype=torch.int64)
    launch_kernel(_farthest_point_sample_kernel, to_channels_first(xyz), sample_indices)
    return sample_indices


@jit_serial
def _fill_neighbour_indices(
    blocks: ndarray, center: ndarray, radius_squared: float, neighbour_indices: ndarray
) -> None:
    """Fill `neighbour_indices` [S] for `center` [3] from `blocks` [blocks, 3, BALL_BLOCK_SIZE]."""
    cx, cy, cz = center[0], center[1], center[2]
    hit_count = 0
    for block_index in range(len(blocks)):
        hit_bits = 0
        for lane in range(blocks.shape[2]):
            dx = blocks[block_index, 0, lane] - cx
            dy = blocks[block_index, 1, lane] - cy
            dz = blocks[block_index, 2, lane] - cz
            hit_bits |= int(dx * dx + dy * dy + dz * dz < radius_squared) << lane
        while hit_bits:
            neighbour_indices[hit_count] = block_index * BALL_BLOCK_SIZE + trailing_zeros(hit_bits)
            hit_count += 1
            if hit_count == len(neighbour_indices):
                return
            hit_bits &= hit_bits - 1
    neighbour_indices[hit_count:] = neighbour_indices[0] if hit_count else 0


@jit_parallel
def _ball_query_kernel(
    blocks: ndarray, centers: ndarray, radius_squared: float, neighbour_indices: ndarray
) -> None:
    batch_size, ball_count, _ = centers.shape
    for task_index in prange(batch_size * ball_count):
        batch_index, ball_index = divmod(np.int64(task_index), ball_count)
        _fill_neighbour_indices(
            blocks[batch_index],
            centers[batch_index, ball_index],
            radius_squared,
            neighbour_indices[batch_index, ball_index],
        )


def ball_query(xyz: Tensor, centers: Tensor, radius_squared: float, neighbour_count: int) -> Tensor:
    padded_xyz = torch.nn.functional.pad(
        xyz, (0, 0, 0, -xyz.shape[1] % BALL_BLOCK_SIZE), value=torch.inf
    )
    blocks = padded_xyz.unflatten(1, (-1, BALL_BLOCK_SIZE)).transpose(2, 3).contiguous()
    neighbour_indices = torch.empty(*centers.shape[:2], neighbour_count, dtype=torch.int64)
    launch_kernel(
        _ball_query_kernel, blocks, centers, np.float32(radius_squared), neighbour_indices
    )
    return neighbour_indices


@jit_parallel
def _ball_offsets_kernel(
    xyz: ndarray, centers: ndarray, neighbour_indices: ndarray, radius: float, offsets: ndarray
) -> None:
    batch_size, ball_count, neighbour_count = neighbour_indices.shape
    for task_index in prange(batch_size * ball_count):
        batch_index, ball_index = divmod(np.int64(task_index), ball_count)
        for neighbour in range(neighbour_count):
            point_index = np.uint64(neighbour_indices[batch_index, ball_index, neighbour])
            for axis in range(3):
                offset = (
                    xyz[batch_index, point_index, axis] - centers[batch_index, ball_index, axis]
                )
                offsets[batch_index, ball_index, neighbour, axis] = offset / radius
            offsets[batch_index, ball_index, neighbour, 3] = xyz[batch_index, point_index, 2]


def compute_ball_offsets(
    xyz: Tensor, centers: Tensor, neighbour_indices: Tensor, radius: float
) -> Tensor:
    offsets = xyz.new_empty(*neighbour_indices.shape, 4)
    launch_kernel(
        _ball_offsets_kernel, xyz, centers, neighbour_indices, np.float32(radius), offsets
    )
    return offsets


@jit_serial
def _search_query_block(
    xyz: ndarray, x: ndarray, y: ndarray, z: ndarray, nearest_keys: ndarray
) -> None:
    # A key holds the distance's bits above the index, so one comparison also breaks ties.
    keys = np.full((3, len(x)), np.iinfo(np.int64).max)
    first_keys = keys[0]
    second_keys = keys[1]
    third_keys = keys[2]
    for point_index in range(len(xyz)):
        px, py, pz = xyz[point_index, 0], xyz[point_index, 1], xyz[point_index, 2]
        for query_index in range(len(x)):
            dx, dy, dz = x[query_index] - px, y[query_index] - py, z[query_index] - pz
            key = (
                np.int64(np.float32(dx * dx + dy * dy + dz * dz).view(np.int32)) << 32 | point_index
            )
            third_keys[query_index] = min(
                third_keys[query_index], max(second_keys[query_index], key)
            )
            second_keys[query_index] = min(
                second_keys[query_index], max(first_keys[query_index], key)
            )
            first_keys[query_index] = min(first_keys[query_index], key)
    for query_index in range(len(x)):
        for rank in range(3):
            nearest_keys[query_index, rank] = keys[rank, query_index]


@jit_parallel
def _three_nn_kernel(xyz: ndarray, xyz_channels: ndarray, keys: ndarray) -> None:
    block_count = -(-xyz_channels.shape[2] // QUERY_BLOCK_SIZE)
    for task_index in prange(len(xyz) * block_count):
        batch_index, block_index = divmod(np.int64(task_index), block_count)
        span = slice(block_index * QUERY_BLOCK_SIZE, (block_index + 1) * QUERY_BLOCK_SIZE)
        x, y, z = (
            xyz_channels[batch_index, 0, span],
            xyz_channels[batch_index, 1, span],
            xyz_channels[batch_index, 2, span],
        )
        _search_query_block(xyz[batch_index], x, y, z, keys[batch_index, span])


def three_nn(xyz: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    keys = torch.empty(queries.shape, dtype=torch.int64)
    launch_kernel(_three_nn_kernel, xyz, to_channels_first(queries), keys)
    return keys & 0xFFFFFFFF, (keys >> 32).int().view(torch.float32)
