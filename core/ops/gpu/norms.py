"""Triton forward and backward kernels for fused batch norm and ReLU, on float rows [R, F]."""

import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops import layers
from coteach3d.core.ops.gpu.launch import get_tile_shape, launch_kernel
from coteach3d.core.ops.layers import NormParameters

EPSILON = tl.constexpr(layers.EPSILON)
MOMENTUM = tl.constexpr(layers.MOMENTUM)
MAX_PARTITIONS = 512  # programs in one reduction over the rows


@triton.jit
def load_norm(norm: tl.tuple, channel: tl.tensor, width: int) -> tl.tuple:
    """Load the weight, bias, mean and inverse standard deviation of `norm` at `channel`."""
    valid_mask = channel < width
    weight = tl.load(norm[0] + channel, valid_mask, 0.0)
    bias = tl.load(norm[1] + channel, valid_mask, 0.0)
    variance = tl.load(norm[3] + channel, valid_mask, 1.0)
    return weight, bias, tl.load(norm[2] + channel, valid_mask, 0.0), tl.rsqrt(variance + EPSILON)


@triton.jit
def apply_norm_relu(rows: tl.tensor, norm: tl.tuple, channel: tl.tensor, width: int) -> tl.tensor:
    weight, bias, mean, inverse_std = load_norm(norm, channel, width)
    return tl.maximum((rows - mean) * inverse_std * weight + bias, 0.0, tl.PropagateNan.ALL)


@triton.jit
def _compute_tile_offsets(
    first_row: tl.tensor,
    row_count: int,
    width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> tl.tuple:
    row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    return row.to(tl.int64) * width + channel, channel, (row < row_count) & (channel < width)


@triton.jit
def _normalise_kernel(
    rows: tl.tensor,
    output: tl.tensor,
    norm: tl.tuple,
    row_count: int,
    width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    offsets, channel, valid_mask = _compute_tile_offsets(
        tl.program_id(0) * BLOCK_ROWS, row_count, width, BLOCK_ROWS, BLOCK_WIDTH
    )
    tl.store(
        output + offsets,
        apply_norm_relu(tl.load(rows + offsets, valid_mask).to(tl.float32), norm, channel, width),
        valid_mask,
    )


def normalise_rows(rows: Tensor, norm: NormParameters) -> Tensor:
    output = rows.new_empty(rows.shape)
    tile_shape = get_tile_shape(rows.shape[1])
    grid = (triton.cdiv(len(rows), tile_shape["BLOCK_ROWS"]),)
    launch_kernel(
        _normalise_kernel, grid, rows, output, tuple(norm), *rows.shape, exact=False, **tile_shape
    )
    return output


@triton.jit
def _backpropagate_relu(grad: tl.tensor, rows: tl.tensor, norm_values: tl.tuple) -> tl.tuple:
    """Return `grad` masked by the ReLU, and the standardised `rows`."""
    weight, bias, mean, inverse_std = norm_values
    standardised_values = (rows.to(tl.float32) - mean) * inverse_std
    return tl.where(
        standardised_values * weight + bias > 0, grad.to(tl.float32), 0.0
    ), standardised_values


@triton.jit
def _partial_sums_kernel(
    rows: tl.tensor,
    grad: tl.tensor,
    partial_sums: tl.tensor,
    norm: tl.tuple,
    row_count: int,
    width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Sum the ReLU gradient g and g * standardised `rows`; if `grad` is None, x and x squared.

    x is `rows` - `rows[0]`, which avoids cancellation in the variance when the mean is large.
    """
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    norm_values = load_norm(norm, channel, width)
    origin = tl.load(rows + channel, channel < width)
    term_sums = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    product_sums = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    for first_row in range(
        tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS
    ):
        offsets, _, valid_mask = _compute_tile_offsets(
            first_row, row_count, width, BLOCK_ROWS, BLOCK_WIDTH
        )
        value = tl.load(rows + offsets, valid_mask, 0.0)
        if grad is None:
            term = tl.where(valid_mask, value.to(tl.float32) - origin.to(tl.float32), 0.0)
            factor = term
        else:
            term, factor = _backpropagate_relu(
                tl.load(grad + offsets, valid_mask, 0.0), value, norm_values
            )
        term_sums += term
        product_sums += term * factor
    partial_sums += tl.program_id(0) * 2 * width + channel
    tl.store(partial_sums, tl.sum(term_sums, 0, keep_dims=True), channel < width)
    tl.store(partial_sums + width, tl.sum(product_sums, 0, keep_dims=True), channel < width)


def _compute_partial_sums(rows: Tensor, grad: Tensor | None, norm: NormParameters) -> Tensor:
    """Return the per-program sums of `_partial_sums_kernel`: [partitions, 2, F]."""
    tile_shape = get_tile_shape(rows.shape[1])
    partial_sums = norm.mean.new_empty(
        min(MAX_PARTITIONS, triton.cdiv(len(rows), tile_shape["BLOCK_ROWS"])), 2, rows.shape[1]
    )
    arguments = (rows, grad, partial_sums, tuple(norm), *rows.shape)
    launch_kernel(
        _partial_sums_kernel,
        (len(partial_sums),),
        *arguments,
        exact=False,
        num_warps=8,
        **tile_shape,
    )
    return partial_sums


@triton.jit
def _batch_statistics_kernel(
    rows: tl.tensor,
    partial_sums: tl.tensor,
    moments: tl.tensor,
    norm: tl.tuple,
    partition_count: int,
    row_count: float,
    width: int,
    BLOCK_PARTITIONS: tl.constexpr,
) -> None:
    partition = tl.arange(0, BLOCK_PARTITIONS)[:, None]
    channel = tl.program_id(0) * 8 + tl.arange(0, 8)
    valid_mask = channel < width
    partial_sums += partition * 2 * width + channel[None, :]
    shifted_mean = (
        tl.sum(tl.load(partial_sums, (partition < partition_count) & valid_mask[None, :], 0.0), 0)
        / row_count
    )
    mean_square = (
        tl.sum(
            tl.load(partial_sums + width, (partition < partition_count) & valid_mask[None, :], 0.0),
            0,
        )
        / row_count
    )
    mean = tl.load(rows + channel, valid_mask).to(tl.float32) + shifted_mean
    variance = tl.maximum(mean_square - shifted_mean * shifted_mean, 0.0)
    tl.store(moments + channel, mean, valid_mask)
    tl.store(moments + width + channel, variance, valid_mask)
    running_mean = tl.load(norm[2] + channel, valid_mask)
    running_variance = tl.load(norm[3] + channel, valid_mask)
    unbiased_variance = variance * row_count / tl.maximum(row_count - 1, 1.0)
    tl.store(norm[2] + channel, running_mean + MOMENTUM * (mean - running_mean), valid_mask)
    tl.store(
        norm[3] + channel,
        running_variance + MOMENTUM * (unbiased_variance - running_variance),
        valid_mask,
    )


def update_batch_statistics(rows: Tensor, norm: NormParameters) -> Tensor:
    """Return the mean and variance of `rows` as [2, F]; update the running statistics of `norm`."""
    row_count, width = rows.shape
    partial_sums = _compute_partial_sums(rows, None, norm)
    moments = partial_sums.new_empty(2, width)
    arguments = (
        rows,
        partial_sums,
        moments,
        tuple(norm),
        len(partial_sums),
        float(row_count),
        width,
    )
    launch_kernel(
        _batch_statistics_kernel,
        (triton.cdiv(width, 8),),
        *arguments,
        BLOCK_PARTITIONS=MAX_PARTITIONS,
    )
    return moments


@triton.jit
def _norm_gradients_kernel(
    rows: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,
    rows_grad: tl.tensor,
    norm: tl.tuple,
    statistics_weight: float,
    row_count: int,
    width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    offsets, channel, valid_mask = _compute_tile_offsets(
        tl.program_id(0) * BLOCK_ROWS, row_count, width, BLOCK_ROWS, BLOCK_WIDTH
    )
    norm_values = load_norm(norm, channel, width)
    relu_grad, standardised_values = _backpropagate_relu(
        tl.load(grad + offsets, valid_mask), tl.load(rows + offsets, valid_mask), norm_values
    )
    term_sums = tl.load(sums + channel, channel < width)
    product_sums = tl.load(sums + width + channel, channel < width)
    tl.store(
        rows_grad + offsets,
        (relu_grad - statistics_weight * (term_sums + standardised_values * product_sums))
        * norm_values[0]
        * norm_values[3],
        valid_mask,
    )


def compute_norm_gradients(
    grad: Tensor, rows: Tensor, norm: NormParameters, training: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `rows` [R, F], and those of the bias and the weight as [2, F]."""
    sums = _compute_partial_sums(rows, grad, norm).sum(0)
    rows_grad = rows.new_empty(rows.shape)
    tile_shape = get_tile_shape(rows.shape[1])
    arguments = (rows, grad, sums, rows_grad, tuple(norm), training / len(rows), *rows.shape)
    launch_kernel(
        _norm_gradients_kernel,
        (triton.cdiv(len(rows), tile_shape["BLOCK_ROWS"]),),
        *arguments,
        exact=False,
        **tile_shape,
    )
    return rows_grad, sums
