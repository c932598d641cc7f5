"""Numba forward and backward kernels for gather, scatter, the first layer and max pooling."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from coteach3d.core.ops.cpu.launch import PARTITION_COUNT, get_partition_range, launch_kernel
from coteach3d.core.ops.cpu.norms import (
    compute_norm_gradients,
    normalise_rows,
    update_batch_statistics,
)
from coteach3d.core.runtime.jit import jit_parallel, jit_serial

__all__ = ["compute_norm_gradients", "normalise_rows", "update_batch_statistics"]

CACHE_CAPACITY_VALUES = 1 << 17  # activations per core in one chunk


def get_balls_per_chunk(neighbour_count: int, width: int) -> int:
    return max(1, CACHE_CAPACITY_VALUES * torch.get_num_threads() // (neighbour_count * width))


@jit_parallel
def _gather_rows_kernel(features: ndarray, index: ndarray, rows: ndarray) -> None:
    for batch_index in range(len(index)):
        for row in prange(index.shape[1]):
            point_index = np.uint64(index[batch_index, row])
            for channel in range(rows.shape[2]):
                rows[batch_index, row, channel] = features[batch_index, point_index, channel]


def gather_rows(features: Tensor, index: Tensor) -> Tensor:
    """Gather `features` [B, N, F] by `index` [B, R], giving [B, R, F]."""
    rows = features.new_empty(*index.shape, features.shape[2])
    launch_kernel(_gather_rows_kernel, features, index, rows)
    return rows


@jit_parallel
def _scatter_rows_kernel(rows: ndarray, index: ndarray, sums: ndarray) -> None:
    for batch_index in prange(len(index)):
        for row in range(index.shape[1]):
            point_index = np.uint64(index[batch_index, row])
            for channel in range(rows.shape[2]):
                sums[batch_index, point_index, channel] += rows[batch_index, row, channel]


def scatter_rows(rows: Tensor, index: Tensor, point_count: int) -> Tensor:
    """Sum `rows` [B, R, F] by `index` [B, R], giving [B, point_count, F]."""
    sums = rows.new_zeros(len(rows), point_count, rows.shape[2])
    launch_kernel(_scatter_rows_kernel, rows, index, sums)
    return sums


def prepare_first_layer_inputs(
    offsets: Tensor, neighbour_indices: Tensor, projected_features: Tensor | None, weight: Tensor
) -> tuple[ndarray, ...]:
    """Return the arrays that `compute_first_layer_ball` reads, with `weight` padded to [4, F].

    If `projected_features` is None, one row of zeros per cloud replaces it, so that one kernel
    covers both cases.
    """
    offset_weights = np.zeros((4, len(weight)), np.float32)
    offset_weights[: weight.shape[1]] = weight.numpy(force=True).T
    rows = (
        np.zeros((len(neighbour_indices), 1, len(weight)), np.float32)
        if projected_features is None
        else projected_features.numpy(force=True)
    )
    return offsets.numpy(), neighbour_indices.numpy(), rows, offset_weights


@jit_serial
def compute_first_layer_ball(inputs: tuple, flat_ball_index: int, rows: ndarray) -> None:
    """Write one ball's activations to `rows[:S]`. `flat_ball_index` runs over B * K."""
    offsets, neighbour_indices, projected_features, offset_weights = inputs
    batch_index, ball_index = divmod(flat_ball_index, neighbour_indices.shape[1])
    for neighbour in range(neighbour_indices.shape[2]):
        x, y, z, height = offsets[batch_index, ball_index, neighbour]
        point_features = projected_features[
            batch_index,
            min(
                neighbour_indices[batch_index, ball_index, neighbour],
                projected_features.shape[1] - 1,
            ),
        ]
        for channel in range(rows.shape[1]):
            xy_term = x * offset_weights[0, channel] + y * offset_weights[1, channel]
            z_term = z * offset_weights[2, channel] + height * offset_weights[3, channel]
            rows[neighbour, channel] = point_features[channel] + xy_term + z_term


@jit_parallel
def _first_layer_kernel(
    offsets: ndarray,
    neighbour_indices: ndarray,
    projected_features: ndarray,
    offset_weights: ndarray,
    rows: ndarray,
) -> None:
    neighbour_count = neighbour_indices.shape[2]
    for ball_index in prange(len(rows) // neighbour_count):
        compute_first_layer_ball(
            (offsets, neighbour_indices, projected_features, offset_weights),
            np.int64(ball_index),
            rows[ball_index * neighbour_count :],
        )


def compute_first_layer(
    offsets: Tensor, neighbour_indices: Tensor, projected_features: Tensor | None, weight: Tensor
) -> Tensor:
    """Return the first layer's activations before batch norm: [B * K * S, F]."""
    rows = offsets.new_empty(neighbour_indices.numel(), len(weight))
    launch_kernel(
        _first_layer_kernel,
        *prepare_first_layer_inputs(offsets, neighbour_indices, projected_features, weight),
        rows,
    )
    return rows


@jit_parallel
def _offset_gradients_kernel(grad: ndarray, offsets: ndarray, partial_sums: ndarray) -> None:
    for partition in prange(PARTITION_COUNT):
        for row in get_partition_range(partition, len(grad)):
            for column in range(4):
                offset = offsets[row, column]
                for channel in range(grad.shape[1]):
                    partial_sums[partition, column, channel] += offset * grad[row, channel]


def compute_offset_gradients(grad: Tensor, offsets: Tensor) -> Tensor:
    """Return the weight gradient [F, 4] from `grad` [R, F] and `offsets` [R, 4]."""
    partial_sums = grad.new_zeros(PARTITION_COUNT, 4, grad.shape[1])
    launch_kernel(_offset_gradients_kernel, grad, offsets, partial_sums)
    return partial_sums.sum(0).T


@jit_parallel
def _max_pool_kernel(activations: ndarray, pooled_features: ndarray, argmax: ndarray) -> None:
    for ball_index in prange(len(activations)):
        for channel in range(activations.shape[2]):
            pooled_features[ball_index, channel] = activations[ball_index, 0, channel]
            argmax[ball_index, channel] = 0
        for neighbour in range(1, activations.shape[1]):
            for channel in range(activations.shape[2]):
                value = activations[ball_index, neighbour, channel]
                maximum = pooled_features[ball_index, channel]
                argmax[ball_index, channel] = max(
                    argmax[ball_index, channel], np.int32(neighbour * (value > maximum))
                )
                pooled_features[ball_index, channel] = value if value > maximum else maximum


def pool_rows(rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the max and argmax [R, G] over S of `rows` [R, S, F] times `weight` [G, F]."""
    pooled_features = rows.new_empty(len(rows), len(weight))
    argmax = torch.empty(pooled_features.shape, dtype=torch.int32)
    chunk_size = get_balls_per_chunk(rows.shape[1], len(weight))
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        launch_kernel(
            _max_pool_kernel, rows[chunk] @ weight.T, pooled_features[chunk], argmax[chunk]
        )
    return pooled_features, argmax


@jit_parallel
def _pool_gradients_kernel(
    grad: ndarray,
    rows: ndarray,
    weight: ndarray,
    argmax: ndarray,
    rows_grad: ndarray,
    weight_grads: ndarray,
) -> None:
    """Backpropagate through the `argmax` neighbour only: S times less work than a dense pass."""
    for partition in prange(PARTITION_COUNT):
        for ball_index in get_partition_range(partition, len(rows)):
            for neighbour in range(rows.shape[1]):
                for channel in range(rows.shape[2]):
                    rows_grad[ball_index, neighbour, channel] = 0
            for output_channel in range(len(weight)):
                max_neighbour = np.uint64(argmax[ball_index, output_channel])
                output_grad = grad[ball_index, output_channel]
                for channel in range(rows.shape[2]):
                    rows_grad[ball_index, max_neighbour, channel] += (
                        output_grad * weight[output_channel, channel]
                    )
                    weight_grads[partition, output_channel, channel] += (
                        output_grad * rows[ball_index, max_neighbour, channel]
                    )


def compute_pool_gradients(
    grad: Tensor, rows: Tensor, weight: Tensor, argmax: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `pool_rows` for `rows` and `weight`, from `grad` [R, G]."""
    rows_grad = torch.empty_like(rows)
    weight_grads = rows.new_zeros(PARTITION_COUNT, *weight.shape)
    launch_kernel(_pool_gradients_kernel, grad, rows, weight, argmax, rows_grad, weight_grads)
    return rows_grad, weight_grads.sum(0)
