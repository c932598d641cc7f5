"""Fused set abstraction for inference, in chunks of balls that fit the CPU cache.

If the CPU has bfloat16 instructions and the process allows them, the activations of a large layer
are bfloat16. Numba has no such type, so the kernels receive them as uint16.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numba
import numpy as np
import torch
from numba import prange
from numba.extending import overload
from numpy import ndarray
from torch import Tensor

from coteach3d.core.ops.cpu.features import (
    compute_first_layer_ball,
    get_balls_per_chunk,
    prepare_first_layer_inputs,
)
from coteach3d.core.ops.cpu.launch import launch_kernel
from coteach3d.core.ops.cpu.norms import apply_relu, compute_scale_and_shift
from coteach3d.core.ops.layers import LayerParameters
from coteach3d.core.runtime.jit import jit_parallel, jit_serial

MIN_BFLOAT16_MULTIPLICATIONS = 1 << 25  # multiplications in the last layer, for one cloud


def _convert_to_float32(stored_value: np.generic) -> np.float32:
    raise NotImplementedError("this overloaded function can only be called from a Numba kernel")


def _convert_to_storage(value: np.float32, destination: ndarray) -> np.generic:
    raise NotImplementedError("this overloaded function can only be called from a Numba kernel")


@overload(_convert_to_float32, inline="always", strict=False)
def _overload_convert_to_float32(stored_value: numba.types.Type) -> Callable:
    if stored_value == numba.uint16:
        return lambda stored_value: np.uint32(np.uint32(stored_value) << 16).view(np.float32)
    return lambda stored_value: stored_value


@overload(_convert_to_storage, inline="always", strict=False)
def _overload_convert_to_storage(
    value: numba.types.Type, destination: numba.types.Array
) -> Callable:
    if destination.dtype == numba.uint16:
        return lambda value, destination: np.uint16(
            (np.float32(value).view(np.uint32) + 0x8000) >> 16
        )
    return lambda value, destination: value


@jit_serial
def _apply_norm_relu(rows: ndarray, scale: ndarray, shift: ndarray, output: ndarray) -> None:
    for row in range(len(rows)):
        for channel in range(rows.shape[1]):
            value = apply_relu(
                _convert_to_float32(rows[row, channel]) * scale[channel] + shift[channel]
            )
            output[row, channel] = _convert_to_storage(value, output)


@jit_serial
def _compute_first_layer_balls(inputs: tuple, norm: tuple, first_ball: int, rows: ndarray) -> None:
    """Write the first layer's output to `rows` [balls * S, F], from ball `first_ball` on."""
    scale, shift = compute_scale_and_shift(norm)
    neighbour_count = inputs[1].shape[2]
    activations = np.empty((neighbour_count, rows.shape[1]), np.float32)
    for ball_index in range(len(rows) // neighbour_count):
        compute_first_layer_ball(inputs, first_ball + ball_index, activations)
        _apply_norm_relu(activations, scale, shift, rows[ball_index * neighbour_count :])


@jit_serial
def _max_pool_balls(
    activations: ndarray, norm: tuple, neighbour_count: int, output: ndarray
) -> None:
    """Max-pool `activations` [balls * S, G] into `output` [balls, G], then apply norm and ReLU."""
    scale, shift = compute_scale_and_shift(norm)
    for ball_index in range(len(output)):
        ball_activations = activations[ball_index * neighbour_count :]
        maxima = output[ball_index]
        for channel in range(len(maxima)):
            maxima[channel] = _convert_to_float32(ball_activations[0, channel])
        for neighbour in range(1, neighbour_count):
            for channel in range(len(maxima)):
                value = _convert_to_float32(ball_activations[neighbour, channel])
                maximum = maxima[channel]
                maxima[channel] = value if value > maximum else maximum
        for channel in range(len(maxima)):
            maxima[channel] = apply_relu(maxima[channel] * scale[channel] + shift[channel])


@jit_parallel
def _first_layer_kernel(
    inputs: tuple, norm: tuple, first_ball: int, rows: ndarray, partition_count: int
) -> None:
    offsets, neighbour_indices, projected_features, offset_weights = inputs
    neighbour_count = neighbour_indices.shape[2]
    for partition in prange(partition_count):
        start = len(rows) // neighbour_count * partition // partition_count
        end = len(rows) // neighbour_count * (partition + 1) // partition_count
        _compute_first_layer_balls(
            (offsets, neighbour_indices, projected_features, offset_weights),
            norm,
            first_ball + start,
            rows[start * neighbour_count : end * neighbour_count],
        )


@jit_parallel
def _middle_layer_kernel(
    activations: ndarray, norm: tuple, output: ndarray, partition_count: int
) -> None:
    scale, shift = compute_scale_and_shift(norm)
    for partition in prange(partition_count):
        start = len(output) * partition // partition_count
        end = len(output) * (partition + 1) // partition_count
        _apply_norm_relu(activations[start:end], scale, shift, output[start:end])


@jit_parallel
def _last_layer_kernel(
    activations: ndarray, norm: tuple, output: ndarray, partition_count: int
) -> None:
    neighbour_count = len(activations) // len(output)
    for partition in prange(partition_count):
        start = len(output) * partition // partition_count
        end = len(output) * (partition + 1) // partition_count
        _max_pool_balls(
            activations[start * neighbour_count :], norm, neighbour_count, output[start:end]
        )


@cache
def _supports_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def _view_as_numba_dtype(rows: Tensor) -> Tensor:
    return rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows


def supports_fusion(device: torch.device, hidden_width: int) -> bool:
    return True


def fused_set_abstraction(
    offsets: Tensor,
    neighbour_indices: Tensor,
    projected_features: Tensor | None,
    layers: Sequence[LayerParameters],
) -> Tensor:
    first_layer, *middle_layers, last_layer = layers
    batch_size, ball_count, neighbour_count = neighbour_indices.shape
    use_bfloat16 = (
        ball_count * neighbour_count * last_layer.weight.numel() >= MIN_BFLOAT16_MULTIPLICATIONS
        and torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
        and _supports_bfloat16()
    )
    dtype = torch.bfloat16 if use_bfloat16 else torch.float32
    thread_count = torch.get_num_threads()
    inputs = prepare_first_layer_inputs(
        offsets, neighbour_indices, projected_features, first_layer.weight
    )
    *middle_weights, last_weight = (layer.weight.detach().to(dtype).T for layer in layers[1:])
    output = offsets.new_empty(batch_size * ball_count, len(last_layer.weight))
    chunk_size = get_balls_per_chunk(neighbour_count, len(last_layer.weight)) * (1 + use_bfloat16)
    for start in range(0, len(output), chunk_size):
        pooled_features = output[start : start + chunk_size]
        rows = torch.empty(
            len(pooled_features) * neighbour_count, len(first_layer.weight), dtype=dtype
        )
        launch_kernel(
            _first_layer_kernel,
            inputs,
            first_layer.norm,
            start,
            _view_as_numba_dtype(rows),
            thread_count,
        )
        for weight, layer in zip(middle_weights, middle_layers, strict=True):
            activations = rows @ weight
            rows = torch.empty_like(activations)
            launch_kernel(
                _middle_layer_kernel,
                _view_as_numba_dtype(activations),
                layer.norm,
                _view_as_numba_dtype(rows),
                thread_count,
            )
        launch_kernel(
            _last_layer_kernel,
            _view_as_numba_dtype(rows @ last_weight),
            last_layer.norm,
            pooled_features,
            thread_count,
        )
    return output.view(batch_size, ball_count, -1)
