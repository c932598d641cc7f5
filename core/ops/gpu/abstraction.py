"""Fused set abstraction for inference: one Triton kernel, with no activations in global memory."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.features import compute_first_layer_tile
from coteach3d.core.ops.gpu.launch import launch_kernel
from coteach3d.core.ops.gpu.norms import apply_norm_relu
from coteach3d.core.ops.layers import LayerParameters

NEIGHBOURS_PER_PROGRAM = 128
MAX_HIDDEN_WIDTH = 128  # the widest hidden layer that fits in shared memory
OUTPUT_BLOCK_SIZE = tl.constexpr(64)  # output channels per step, to fit older GPUs' shared memory


@triton.jit
def _apply_linear(
    rows: tl.tensor,
    weight: tl.tensor,
    output_channel: tl.tensor,
    in_features: int,
    out_features: int,
) -> tl.tensor:
    """Multiply `rows` by a block of `weight` in float16, accumulating in float32."""
    column = tl.arange(0, rows.shape[1])[:, None]
    matrix = tl.load(
        weight + output_channel * in_features + column,
        (column < in_features) & (output_channel < out_features),
        0.0,
    )
    return tl.dot(rows, matrix.to(tl.float16))


@triton.jit
def _set_abstraction_kernel(
    offsets: tl.tensor,
    neighbour_indices: tl.tensor,
    projected_features: tl.tensor,
    output: tl.tensor,
    weights: tl.tuple,
    norms: tl.tuple,
    point_count: int,
    ball_count: int,
    neighbour_count: int,
    FIRST_WIDTH: tl.constexpr,
    HIDDEN_WIDTH: tl.constexpr,
    LAST_WIDTH: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    BLOCK_BALLS: tl.constexpr,
    BLOCK_NEIGHBOURS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1).to(tl.int64)
    first_ball = tl.program_id(0) * BLOCK_BALLS
    lane = tl.arange(0, BLOCK_BALLS * BLOCK_NEIGHBOURS)[:, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    # Padding repeats a ball or a neighbour, which changes no maximum.
    ball_index = batch_index * ball_count + tl.minimum(
        first_ball + lane // BLOCK_NEIGHBOURS, ball_count - 1
    )
    row = ball_index * neighbour_count + tl.minimum(lane % BLOCK_NEIGHBOURS, neighbour_count - 1)
    first_activations = compute_first_layer_tile(
        offsets,
        neighbour_indices,
        projected_features,
        weights[0],
        row,
        channel,
        batch_index * point_count,
        FIRST_WIDTH,
        COLUMN_COUNT,
    )
    rows = apply_norm_relu(first_activations, norms[0], channel, FIRST_WIDTH).to(tl.float16)
    if len(weights) == 3:
        activations = _apply_linear(rows, weights[1], channel, FIRST_WIDTH, HIDDEN_WIDTH)
        rows = apply_norm_relu(activations, norms[1], channel, HIDDEN_WIDTH).to(tl.float16)
    output_ball = first_ball + tl.arange(0, BLOCK_BALLS)[:, None]
    for start in range(0, LAST_WIDTH, OUTPUT_BLOCK_SIZE):
        output_channel = start + tl.arange(0, OUTPUT_BLOCK_SIZE)[None, :]
        product = _apply_linear(
            rows, weights[len(weights) - 1], output_channel, HIDDEN_WIDTH, LAST_WIDTH
        )
        pooled_features = tl.max(
            tl.reshape(product, (BLOCK_BALLS, BLOCK_NEIGHBOURS, OUTPUT_BLOCK_SIZE)), 1
        )
        result = apply_norm_relu(pooled_features, norms[len(norms) - 1], output_channel, LAST_WIDTH)
        tl.store(
            output + (batch_index * ball_count + output_ball) * LAST_WIDTH + output_channel,
            result,
            (output_ball < ball_count) & (output_channel < LAST_WIDTH),
        )


def supports_fusion(device: torch.device, hidden_width: int) -> bool:
    """Return whether the fused kernel fits in shared memory on `device` for `hidden_width`.

    Before Ampere it does not, because `tl.dot` uses no tensor cores there.
    """
    is_supported_device = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (
        8,
        0,
    )
    return is_supported_device and hidden_width <= MAX_HIDDEN_WIDTH


def fused_set_abstraction(
    offsets: Tensor,
    neighbour_indices: Tensor,
    projected_features: Tensor | None,
    layers: Sequence[LayerParameters],
) -> Tensor:
    assert len(layers) in (2, 3)
    batch_size, ball_count, neighbour_count = neighbour_indices.shape
    first_width, column_count = layers[0].weight.shape
    last_width, hidden_width = layers[-1].weight.shape
    output = offsets.new_empty(batch_size, ball_count, last_width)
    padded_neighbour_count = triton.next_power_of_2(neighbour_count)
    balls_per_program = max(1, NEIGHBOURS_PER_PROGRAM // padded_neighbour_count)
    launch_kernel(
        _set_abstraction_kernel,
        (triton.cdiv(ball_count, balls_per_program), batch_size),
        *(offsets, neighbour_indices, projected_features, output),
        tuple(layer.weight for layer in layers),
        tuple(tuple(layer.norm) for layer in layers),
        *(
            0 if projected_features is None else projected_features.shape[1],
            ball_count,
            neighbour_count,
        ),
        FIRST_WIDTH=first_width,
        HIDDEN_WIDTH=hidden_width,
        LAST_WIDTH=last_width,
        COLUMN_COUNT=column_count,
        BLOCK_BALLS=balls_per_program,
        BLOCK_NEIGHBOURS=padded_neighbour_count,
        BLOCK_WIDTH=max(16, triton.next_power_of_2(max(first_width, hidden_width))),
        exact=False,
        num_warps=4 if max(first_width, hidden_width) <= 64 else 8,
        num_stages=1,
    )
    return output
