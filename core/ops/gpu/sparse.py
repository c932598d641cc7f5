"""Triton kernels for sparse convolution, as an implicit GEMM that gathers its input rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.launch import launch_kernel

TILE_ROWS = 64
GRADIENT_ROWS_PER_PROGRAM = 4096  # rows that one program sums into a weight's gradient


def _get_tile_config(in_channels: int, out_channels: int) -> dict[str, Any]:
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    block_sizes = (
        min(max(triton.next_power_of_2(width), 16), 64) for width in (in_channels, out_channels)
    )
    return dict(zip(("BLOCK_IN", "BLOCK_OUT"), block_sizes, strict=True)) | {
        "BLOCK_ROWS": TILE_ROWS,
        "PRECISION": "tf32" if allows_tf32 else "ieee",
        "num_stages": 2,
    }


@triton.jit
def _load_rows(values: tl.tensor, row: tl.tensor, channel: tl.tensor, width: int) -> tl.tensor:
    """Load `values` at `row` and `channel`; 0 where `row` < 0 or `channel` >= `width`."""
    valid_mask = (row[:, None] >= 0) & (channel[None, :] < width)
    return tl.load(values + row[:, None].to(tl.int64) * width + channel[None, :], valid_mask, 0.0)


@triton.jit
def _sparse_conv_kernel(
    features: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    output_count: int,
    OFFSET_COUNT: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    table_pointers = table + row
    for offset_index in range(OFFSET_COUNT):
        input_row = tl.load(table_pointers, row < output_count, -1)
        table_pointers += output_count
        if tl.max(input_row) >= 0:
            for start in range(0, IN_CHANNELS, BLOCK_IN):
                channel = start + tl.arange(0, BLOCK_IN)
                weight_row = tl.where(
                    channel < IN_CHANNELS, offset_index * IN_CHANNELS + channel, -1
                )
                weight_tile = _load_rows(weight, weight_row, column, OUT_CHANNELS)
                gathered_features = _load_rows(features, input_row, channel, IN_CHANNELS)
                accumulator = tl.dot(
                    gathered_features, weight_tile, accumulator, input_precision=PRECISION
                )
    valid_mask = (row[:, None] < output_count) & (column[None, :] < OUT_CHANNELS)
    tl.store(output + row[:, None] * OUT_CHANNELS + column[None, :], accumulator, valid_mask)


def convolve_rows(features: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """Convolve `features` [N, F] by `table` [T, R] and `weight` [T, F, G], giving [R, G]."""
    offset_count, in_channels, out_channels = weight.shape
    output_count = table.shape[1]
    output = features.new_empty(output_count, out_channels)
    tile_config = _get_tile_config(in_channels, out_channels)
    grid = (
        triton.cdiv(output_count, TILE_ROWS),
        triton.cdiv(out_channels, tile_config["BLOCK_OUT"]),
    )
    arguments = (
        features,
        table,
        weight,
        output,
        output_count,
        offset_count,
        in_channels,
        out_channels,
    )
    launch_kernel(_sparse_conv_kernel, grid, *arguments, exact=False, **tile_config)
    return output


@triton.jit
def _weight_gradients_kernel(
    features: tl.tensor,
    table: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    output_count: int,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    ROWS_PER_PROGRAM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    offset_index = tl.program_id(0).to(tl.int64)
    column_block_count = tl.cdiv(OUT_CHANNELS, BLOCK_OUT)
    channel = tl.program_id(1) // column_block_count * BLOCK_IN + tl.arange(0, BLOCK_IN)
    column = tl.program_id(1) % column_block_count * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    accumulator = tl.zeros((BLOCK_IN, BLOCK_OUT), tl.float32)
    start = tl.program_id(2) * ROWS_PER_PROGRAM
    end = tl.minimum(start + ROWS_PER_PROGRAM, output_count)
    while start < end:
        row = start + tl.arange(0, BLOCK_ROWS)
        input_row = tl.load(table + offset_index * output_count + row, row < end, -1)
        if tl.max(input_row) >= 0:
            gathered_features = tl.trans(_load_rows(features, input_row, channel, IN_CHANNELS))
            grad_tile = _load_rows(grad, tl.where(input_row >= 0, row, -1), column, OUT_CHANNELS)
            accumulator = tl.dot(
                gathered_features, grad_tile, accumulator, input_precision=PRECISION
            )
        start += BLOCK_ROWS
    valid_mask = (channel[:, None] < IN_CHANNELS) & (column[None, :] < OUT_CHANNELS)
    output_pointers = (
        output + (offset_index * IN_CHANNELS + channel[:, None]) * OUT_CHANNELS + column[None, :]
    )
    tl.atomic_add(output_pointers, accumulator, valid_mask, sem="relaxed")


def compute_weight_gradients(features: Tensor, table: Tensor, grad: Tensor) -> Tensor:
    """Return the weight gradient [T, F, G] of `convolve_rows`, from `grad` [R, G]."""
    offset_count, output_count = table.shape
    in_channels = features.shape[1]
    out_channels = grad.shape[1]
    output = features.new_zeros(offset_count, in_channels, out_channels)
    tile_config = _get_tile_config(in_channels, out_channels)
    block_count = triton.cdiv(in_channels, tile_config["BLOCK_IN"]) * triton.cdiv(
        out_channels, tile_config["BLOCK_OUT"]
    )
    arguments = (
        features,
        table,
        grad,
        output,
        output_count,
        in_channels,
        out_channels,
        GRADIENT_ROWS_PER_PROGRAM,
    )
    grid = (offset_count, block_count, triton.cdiv(output_count, GRADIENT_ROWS_PER_PROGRAM))
    launch_kernel(_weight_gradients_kernel, grid, *arguments, exact=False, **tile_config)
    return output
