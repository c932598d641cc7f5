"""Triton forward and backward kernels for gather, scatter, the first layer and max pooling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.launch import get_tile_shape, launch_kernel
from coteach3d.core.ops.gpu.norms import (
    compute_norm_gradients,
    normalise_rows,
    update_batch_statistics,
)

__all__ = ["compute_norm_gradients", "normalise_rows", "update_batch_statistics"]


def get_grouped_feature_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of per-neighbour activations, which dominate training's memory traffic.

    It is bfloat16 if the process allows TF32 and `device` is Ampere or later, and otherwise
    float32.
    """
    allows_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    use_bfloat16 = allows_tf32 and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if use_bfloat16 else torch.float32


@triton.jit
def _gather_scatter_kernel(
    features: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    point_count: int,
    row_count: int,
    width: int,
    SCATTER: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    valid_mask = (row < row_count) & (channel < width)
    point_index = tl.load(index + batch_index * row_count + row, row < row_count, 0)
    feature_pointers = features + (batch_index * point_count + point_index) * width + channel
    row_pointers = rows + (batch_index * row_count + row) * width + channel
    if SCATTER:
        tl.atomic_add(
            feature_pointers,
            tl.load(row_pointers, valid_mask).to(tl.float32),
            valid_mask,
            sem="relaxed",
        )
    else:
        tl.store(row_pointers, tl.load(feature_pointers, valid_mask), valid_mask)


def _launch_gather_scatter(features: Tensor, index: Tensor, rows: Tensor, scatter: bool) -> None:
    batch_size, row_count, width = rows.shape
    tile_shape = get_tile_shape(rows.shape[2])
    grid = (triton.cdiv(row_count, tile_shape["BLOCK_ROWS"]), batch_size)
    arguments = (features, index, rows, features.shape[1], row_count, width)
    launch_kernel(_gather_scatter_kernel, grid, *arguments, SCATTER=scatter, **tile_shape)


def gather_rows(features: Tensor, index: Tensor) -> Tensor:
    """Gather `features` [B, N, F] by `index` [B, R], giving [B, R, F]."""
    rows = features.new_empty(*index.shape, features.shape[2])
    _launch_gather_scatter(features, index, rows, scatter=False)
    return rows


def scatter_rows(rows: Tensor, index: Tensor, point_count: int) -> Tensor:
    """Sum `rows` [B, R, F] by `index` [B, R], giving float32 [B, point_count, F]."""
    sums = rows.new_zeros(len(rows), point_count, rows.shape[2], dtype=torch.float32)
    _launch_gather_scatter(sums, index, rows, scatter=True)
    return sums


@triton.jit
def compute_first_layer_tile(
    offsets: tl.tensor,
    neighbour_indices: tl.tensor,
    projected_features: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    batch_offset: tl.tensor,
    width: int,
    COLUMN_COUNT: tl.constexpr,
) -> tl.tensor:
    valid_mask = channel < width
    activations = tl.load(offsets + 4 * row) * tl.load(
        weight + channel * COLUMN_COUNT, valid_mask, 0.0
    )
    for column in tl.static_range(1, COLUMN_COUNT):
        column_weight = tl.load(weight + channel * COLUMN_COUNT + column, valid_mask, 0.0)
        activations += tl.load(offsets + 4 * row + column) * column_weight
    if projected_features is not None:
        activations += tl.load(
            projected_features
            + (batch_offset + tl.load(neighbour_indices + row)) * width
            + channel,
            valid_mask,
            0.0,
        )
    return activations


@triton.jit
def _first_layer_kernel(
    offsets: tl.tensor,
    neighbour_indices: tl.tensor,
    projected_features: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    point_count: int,
    row_count: int,
    width: int,
    COLUMN_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    row = batch_index * row_count + tl.minimum(
        tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], row_count - 1
    )
    activations = compute_first_layer_tile(
        offsets,
        neighbour_indices,
        projected_features,
        weight,
        row,
        channel,
        batch_index * point_count,
        width,
        COLUMN_COUNT,
    )
    tl.store(rows + row * width + channel, activations, channel < width)


def compute_first_layer(
    offsets: Tensor, neighbour_indices: Tensor, projected_features: Tensor | None, weight: Tensor
) -> Tensor:
    """Return the first layer's activations before batch norm: [B * K * S, F]."""
    width, column_count = weight.shape
    row_count = neighbour_indices[0].numel()
    rows = offsets.new_empty(
        neighbour_indices.numel(), width, dtype=get_grouped_feature_dtype(offsets.device)
    )
    point_count = 0 if projected_features is None else projected_features.shape[1]
    tile_shape = get_tile_shape(width)
    arguments = (
        offsets,
        neighbour_indices,
        projected_features,
        weight,
        rows,
        point_count,
        row_count,
        width,
    )
    grid = (triton.cdiv(row_count, tile_shape["BLOCK_ROWS"]), len(neighbour_indices))
    launch_kernel(
        _first_layer_kernel, grid, *arguments, exact=False, COLUMN_COUNT=column_count, **tile_shape
    )
    return rows


@triton.jit
def _offset_gradients_kernel(
    grad: tl.tensor,
    offsets: tl.tensor,
    partial_sums: tl.tensor,
    row_count: int,
    width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    channel = tl.arange(0, BLOCK_WIDTH)[None, :, None]
    column = tl.arange(0, 4)[:, None, None]
    sums = tl.zeros((4, BLOCK_WIDTH, BLOCK_ROWS), tl.float32)
    for first_row in range(
        tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS
    ):
        row = (first_row + tl.arange(0, BLOCK_ROWS)[None, None, :]).to(tl.int64)
        output_grad = tl.load(
            grad + row * width + channel, (row < row_count) & (channel < width), 0.0
        )
        sums += output_grad.to(tl.float32) * tl.load(
            offsets + 4 * row + column, row < row_count, 0.0
        )
    output_pointers = partial_sums + (tl.program_id(0) * width + channel) * 4 + column
    tl.store(output_pointers, tl.sum(sums, 2, keep_dims=True), channel < width)


def compute_offset_gradients(grad: Tensor, offsets: Tensor) -> Tensor:
    """Return `grad.T` [F, R] @ `offsets` [R, 4], a product too narrow for cuBLAS to be fast."""
    tile_shape = get_tile_shape(grad.shape[1])
    tile_shape["BLOCK_ROWS"] = max(1, tile_shape["BLOCK_ROWS"] // 2)
    partial_sums = offsets.new_empty(
        min(1024, triton.cdiv(len(grad), tile_shape["BLOCK_ROWS"])), grad.shape[1], 4
    )
    launch_kernel(
        _offset_gradients_kernel,
        (len(partial_sums),),
        grad,
        offsets,
        partial_sums,
        *grad.shape,
        exact=False,
        **tile_shape,
    )
    return partial_sums.sum(0)


@triton.jit
def _compute_ball_tile(
    neighbour_count: int, width: int, BLOCK_NEIGHBOURS: tl.constexpr, BLOCK_WIDTH: tl.constexpr
) -> tl.tuple:
    """Return this program's neighbours, then its offsets and masks in [R, S, G] and in [R, G]."""
    ball_index = tl.program_id(0).to(tl.int64)
    neighbour_index = tl.arange(0, BLOCK_NEIGHBOURS)[:, None]
    channel = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    neighbour_offsets = (ball_index * neighbour_count + neighbour_index) * width + channel
    return (
        neighbour_index,
        neighbour_offsets,
        (neighbour_index < neighbour_count) & (channel < width),
        ball_index * width + channel,
        channel < width,
    )


@triton.jit
def _max_pool_kernel(
    activations: tl.tensor,
    pooled_features: tl.tensor,
    argmax: tl.tensor,
    neighbour_count: int,
    width: int,
    BLOCK_NEIGHBOURS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    neighbour_index, neighbour_offsets, neighbour_mask, ball_offsets, ball_mask = (
        _compute_ball_tile(neighbour_count, width, BLOCK_NEIGHBOURS, BLOCK_WIDTH)
    )
    value = tl.load(activations + neighbour_offsets, neighbour_mask, -3e38).to(tl.float32)
    maximum = tl.max(value, 0, keep_dims=True)
    tl.store(pooled_features + ball_offsets, maximum, ball_mask)
    tl.store(
        argmax + ball_offsets,
        tl.min(tl.where(value == maximum, neighbour_index, BLOCK_NEIGHBOURS), 0, keep_dims=True),
        ball_mask,
    )


@triton.jit
def _max_unpool_kernel(
    activation_grad: tl.tensor,
    grad: tl.tensor,
    argmax: tl.tensor,
    neighbour_count: int,
    width: int,
    BLOCK_NEIGHBOURS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    neighbour_index, neighbour_offsets, neighbour_mask, ball_offsets, ball_mask = (
        _compute_ball_tile(neighbour_count, width, BLOCK_NEIGHBOURS, BLOCK_WIDTH)
    )
    is_argmax = tl.load(argmax + ball_offsets, ball_mask) == neighbour_index
    tl.store(
        activation_grad + neighbour_offsets,
        tl.where(is_argmax, tl.load(grad + ball_offsets, ball_mask), 0.0),
        neighbour_mask,
    )


def _launch_per_ball(
    kernel: object, neighbour_values: Tensor, ball_values: Tensor, argmax: Tensor
) -> None:
    ball_count, neighbour_count, width = neighbour_values.shape
    tile_shape = {
        "BLOCK_NEIGHBOURS": triton.next_power_of_2(neighbour_count),
        "BLOCK_WIDTH": 64 if neighbour_count > 32 else 128,
    }
    grid = (ball_count, triton.cdiv(width, tile_shape["BLOCK_WIDTH"]))
    launch_kernel(
        kernel,
        grid,
        neighbour_values,
        ball_values,
        argmax,
        neighbour_count,
        width,
        num_warps=1,
        **tile_shape,
    )


def pool_rows(rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the max and argmax [R, G] over S of `rows` [R, S, F] times `weight` [G, F]."""
    pooled_features = rows.new_empty(len(rows), len(weight), dtype=torch.float32)
    argmax = torch.empty_like(pooled_features, dtype=torch.int16)
    _launch_per_ball(_max_pool_kernel, rows @ weight.T, pooled_features, argmax)
    return pooled_features, argmax


def compute_pool_gradients(
    grad: Tensor, rows: Tensor, weight: Tensor, argmax: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `pool_rows` for `rows` and `weight`, from `grad` [R, G]."""
    activation_grad = rows.new_empty(*rows.shape[:2], len(weight))
    _launch_per_ball(_max_unpool_kernel, activation_grad, grad, argmax)
    return activation_grad @ weight, activation_grad.flatten(0, 1).T @ rows.flatten(0, 1)
