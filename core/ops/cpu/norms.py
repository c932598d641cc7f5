"""Numba forward and backward kernels for fused batch norm and ReLU, on rows [R, F]."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from coteach3d.core.ops.cpu.launch import PARTITION_COUNT, get_partition_range, launch_kernel
from coteach3d.core.ops.layers import EPSILON, MOMENTUM, NormParameters
from coteach3d.core.runtime.jit import jit_parallel, jit_serial

ZERO = np.float32(0)


@jit_serial
def compute_scale_and_shift(norm: tuple) -> tuple[ndarray, ndarray]:
    weight, bias, mean, variance = norm
    scale = weight / np.sqrt(variance + np.float32(EPSILON))
    return scale, bias - mean * scale


@jit_serial
def apply_relu(value: np.float32) -> np.float32:
    """Return max(`value`, 0). NaN propagates, so that divergence is detected."""
    return ZERO if value < 0 else value


@jit_parallel
def _normalise_kernel(rows: ndarray, norm: tuple, output: ndarray) -> None:
    scale, shift = compute_scale_and_shift(norm)
    for row in prange(len(rows)):
        for channel in range(rows.shape[1]):
            output[row, channel] = apply_relu(rows[row, channel] * scale[channel] + shift[channel])


def normalise_rows(rows: Tensor, norm: NormParameters) -> Tensor:
    output = torch.empty_like(rows)
    launch_kernel(_normalise_kernel, rows, norm, output)
    return output


@jit_parallel
def _moments_kernel(rows: ndarray, partial_sums: ndarray) -> None:
    """Sum x and x squared, where x = `rows` - `rows[0]` to avoid cancellation in the variance."""
    for partition in prange(PARTITION_COUNT):
        sums = partial_sums[partition, 0]
        squared_sums = partial_sums[partition, 1]
        origin = rows[0]
        for row in get_partition_range(partition, len(rows)):
            for channel in range(rows.shape[1]):
                value = rows[row, channel] - origin[channel]
                sums[channel] += value
                squared_sums[channel] += value * value


def update_batch_statistics(rows: Tensor, norm: NormParameters) -> tuple[Tensor, Tensor]:
    """Return the mean and variance [F] of `rows`, and update the running statistics of `norm`."""
    row_count = len(rows)
    partial_sums = rows.new_zeros(PARTITION_COUNT, 2, rows.shape[1])
    launch_kernel(_moments_kernel, rows, partial_sums)
    shifted_mean, mean_square = partial_sums.sum(0) / row_count
    mean = rows[0] + shifted_mean
    variance = (mean_square - shifted_mean * shifted_mean).clamp(min=0)
    norm.mean.lerp_(mean, MOMENTUM)
    norm.variance.lerp_(variance * (row_count / max(row_count - 1, 1)), MOMENTUM)
    return mean, variance


@jit_parallel
def _gradient_sums_kernel(grad: ndarray, rows: ndarray, norm: tuple, partial_sums: ndarray) -> None:
    scale, shift = compute_scale_and_shift(norm)
    mean = norm[2]
    for partition in prange(PARTITION_COUNT):
        grad_sums = partial_sums[partition, 0]
        product_sums = partial_sums[partition, 1]
        for row in get_partition_range(partition, len(rows)):
            for channel in range(rows.shape[1]):
                value = rows[row, channel]
                output_grad = grad[row, channel]
                relu_grad = output_grad if value * scale[channel] + shift[channel] > 0 else ZERO
                grad_sums[channel] += relu_grad
                product_sums[channel] += relu_grad * (value - mean[channel])


@jit_parallel
def _row_gradients_kernel(
    grad: ndarray, rows: ndarray, norm: tuple, statistics_coefficients: ndarray, rows_grad: ndarray
) -> None:
    scale, shift = compute_scale_and_shift(norm)
    mean = norm[2]
    for row in prange(len(rows)):
        for channel in range(rows.shape[1]):
            value = rows[row, channel]
            output_grad = grad[row, channel]
            relu_grad = output_grad if value * scale[channel] + shift[channel] > 0 else ZERO
            statistics_grad = statistics_coefficients[0, channel] + statistics_coefficients[
                1, channel
            ] * (value - mean[channel])
            rows_grad[row, channel] = (relu_grad - statistics_grad) * scale[channel]


def compute_norm_gradients(
    grad: Tensor, rows: Tensor, norm: NormParameters, training: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `rows` [R, F], and those of the bias and the weight as [2, F]."""
    partial_sums = rows.new_zeros(PARTITION_COUNT, 2, rows.shape[1])
    rows_grad = torch.empty_like(rows)
    launch_kernel(_gradient_sums_kernel, grad, rows, norm, partial_sums)
    sums = partial_sums.sum(0)
    inverse_std = (norm.variance + EPSILON).rsqrt()
    sums[1] *= inverse_std
    # The gradient through the batch statistics is affine in the centred row.
    statistics_coefficients = sums * (training / len(rows))
    statistics_coefficients[1] *= inverse_std
    launch_kernel(_row_gradients_kernel, grad, rows, norm, statistics_coefficients, rows_grad)
    return rows_grad, sums
