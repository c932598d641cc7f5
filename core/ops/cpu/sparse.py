"""Numba kernels for sparse convolution, which visit only existing input-output voxel pairs."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.nn import functional

from coteach3d.core.ops.autograd import sparse_conv
from coteach3d.core.ops.cpu.launch import launch_kernel
from coteach3d.core.ops.cpu.products import TILE_ROWS, VECTOR_LANES, accumulate_tile
from coteach3d.core.ops.layers import KernelMap
from coteach3d.core.runtime.jit import jit_parallel, jit_serial

ROWS_PER_CHUNK = 256
LINEAR_SEARCH_LENGTH = 4  # keys scanned linearly before falling back to binary search

Offsets = tuple[ndarray, ndarray]


@jit_parallel
def _find_keys_kernel(keys: ndarray, queries: ndarray, shifts: ndarray, table: ndarray) -> None:
    last_index = len(keys) - 1
    for offset_index in prange(len(shifts)):
        key_index = 0
        for query_index in range(len(queries)):
            query = queries[query_index] + shifts[offset_index]
            if (
                key_index + LINEAR_SEARCH_LENGTH > last_index
                or keys[key_index + LINEAR_SEARCH_LENGTH] < query
                or (key_index and keys[key_index - 1] >= query)
            ):
                key_index = min(np.searchsorted(keys, query), last_index)
            else:
                smaller_count = 0
                for step in range(LINEAR_SEARCH_LENGTH):
                    smaller_count += keys[key_index + step] < query
                key_index += smaller_count
            table[offset_index, query_index] = key_index if keys[key_index] == query else -1


def find_keys(keys: Tensor, queries: Tensor, shifts: Tensor) -> Tensor:
    table = torch.empty(len(shifts), len(queries), dtype=torch.int32)
    launch_kernel(_find_keys_kernel, keys, queries, shifts, table)
    return table


@jit_serial
def _allocate_offsets(in_channels: int, out_channels: int) -> tuple[Offsets, Offsets]:
    """Return empty buffers for the pairs' row offsets, and the input channels' flat offsets."""
    pair_offsets = np.empty((2, ROWS_PER_CHUNK), np.int64)
    return (pair_offsets[0], pair_offsets[1]), (
        np.arange(in_channels),
        np.arange(in_channels) * out_channels,
    )


@jit_serial
def _find_pairs(
    input_indices: ndarray,
    start: int,
    end: int,
    in_channels: int,
    out_channels: int,
    pair_offsets: Offsets,
) -> int:
    """Fill `pair_offsets` for the rows `start` to `end` that have an input; return their count."""
    pair_count = 0
    for row in range(start, min(end, len(input_indices))):
        pair_offsets[0][pair_count] = input_indices[row] * in_channels
        pair_offsets[1][pair_count] = row * out_channels
        pair_count += input_indices[row] >= 0
    return pair_count


@jit_serial
def _convolve_span(
    features: ndarray, table: ndarray, weight: ndarray, output: ndarray, start: int, end: int
) -> None:
    _, in_channels, out_channels = weight.shape
    pair_offsets, channel_offsets = _allocate_offsets(in_channels, out_channels)
    for offset_index in range(len(table)):
        pair_count = _find_pairs(
            table[offset_index], start, end, in_channels, out_channels, pair_offsets
        )
        values = (features, weight[offset_index], output)
        for column in range(0, out_channels, VECTOR_LANES):
            for first_row in range(0, pair_count, TILE_ROWS):
                accumulate_tile(
                    values,
                    pair_offsets,
                    channel_offsets,
                    first_row,
                    pair_count,
                    in_channels,
                    column,
                )


@jit_parallel
def _sparse_conv_kernel(
    features: ndarray, table: ndarray, weight: ndarray, output: ndarray, partition_count: int
) -> None:
    for partition in prange(partition_count):
        start = len(output) * partition // partition_count
        end = len(output) * (partition + 1) // partition_count
        _convolve_span(features, table, weight, output, np.int64(start), np.int64(end))


def _pad_to_vector_lanes(rows: Tensor) -> Tensor:
    padding = -rows.shape[-1] % VECTOR_LANES
    return functional.pad(rows, (0, padding)) if padding else rows


def convolve_rows(features: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """Convolve `features` [N, F] by `table` [T, R] and `weight` [T, F, G], giving [R, G]."""
    padded_weight = _pad_to_vector_lanes(weight)
    output = features.new_zeros(table.shape[1], padded_weight.shape[2])
    thread_count = torch.get_num_threads()
    partition_count = thread_count * (1 + table.shape[1] // (thread_count * ROWS_PER_CHUNK))
    launch_kernel(_sparse_conv_kernel, features, table, padded_weight, output, partition_count)
    return output[:, : weight.shape[2]]


@jit_serial
def _accumulate_weight_gradient(
    features: ndarray, input_indices: ndarray, grad: ndarray, output: ndarray
) -> None:
    """Accumulate one kernel offset's gradient: the forward product, pairs and channels swapped."""
    in_channels, out_channels = output.shape
    pair_offsets, channel_offsets = _allocate_offsets(in_channels, out_channels)
    values = (features, grad, output)
    for start in range(0, len(grad), ROWS_PER_CHUNK):
        pair_count = _find_pairs(
            input_indices, start, start + ROWS_PER_CHUNK, in_channels, out_channels, pair_offsets
        )
        for column in range(0, out_channels if pair_count else 0, VECTOR_LANES):
            for first_row in range(0, in_channels, TILE_ROWS):
                accumulate_tile(
                    values,
                    channel_offsets,
                    pair_offsets,
                    first_row,
                    in_channels,
                    pair_count,
                    column,
                )


@jit_parallel
def _weight_gradients_kernel(
    features: ndarray, table: ndarray, grad: ndarray, output: ndarray
) -> None:
    for offset_index in prange(len(table)):
        _accumulate_weight_gradient(features, table[offset_index], grad, output[offset_index])


def compute_weight_gradients(features: Tensor, table: Tensor, grad: Tensor) -> Tensor:
    """Return the weight gradient [T, F, G] of `convolve_rows`, from `grad` [R, G]."""
    padded_grad = _pad_to_vector_lanes(grad)
    output = features.new_zeros(len(table), features.shape[1], padded_grad.shape[1])
    launch_kernel(_weight_gradients_kernel, features, table, padded_grad, output)
    return output[..., : grad.shape[1]]


def matmul_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply as a 1x1x1 convolution, since torch.matmul recompiles for every new shape."""
    identity_table = torch.arange(len(rows), dtype=torch.int32)[None]
    return sparse_conv(rows, weight[None], KernelMap(identity_table, len(rows)))
