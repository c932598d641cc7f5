"""Triton kernels for points in boxes and oriented IoU.

A box is [7]: centre, size, yaw. The last grid axis is the batch index.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.launch import launch_kernel
from coteach3d.core.ops.gpu.points import load_points

EPSILON = tl.constexpr(1e-20)


@triton.jit
def _load_box(boxes: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    x, y, z = load_points(boxes + 7 * index, 0, mask)
    length, width, height = load_points(boxes + 7 * index, 1, mask)
    return x, y, z, length, width, height, tl.load(boxes + 7 * index + 6, mask, 0.0)


@triton.jit
def _compute_inside_mask(
    xyz: tl.tensor, index: tl.tensor, point_count: int, box: tl.tuple
) -> tl.tensor:
    cx, cy, cz, length, width, height, yaw = box
    cos, sin = tl.cos(yaw), tl.sin(yaw)
    x, y, z = load_points(xyz, index, index < point_count)
    within_length = tl.abs(cos * (x - cx) + sin * (y - cy)) <= length * 0.5
    within_width = tl.abs(cos * (y - cy) - sin * (x - cx)) <= width * 0.5
    return within_length & within_width & (tl.abs(z - cz) <= height * 0.5) & (index < point_count)


@triton.jit
def _points_in_boxes_kernel(
    xyz: tl.tensor,
    boxes: tl.tensor,
    inside_mask: tl.tensor,
    point_count: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1).to(tl.int64)
    box_index = batch_index * tl.num_programs(0) + tl.program_id(0)
    box = _load_box(boxes, box_index, box_index >= 0)
    for start in range(0, point_count, BLOCK_SIZE):
        index = start + tl.arange(0, BLOCK_SIZE)
        block_mask = _compute_inside_mask(
            xyz + batch_index * point_count * 3, index, point_count, box
        )
        tl.store(inside_mask + box_index * point_count + index, block_mask, index < point_count)


def points_in_boxes(xyz: Tensor, boxes: Tensor) -> Tensor:
    batch_size, box_count, _ = boxes.shape
    inside_mask = xyz.new_empty(batch_size, box_count, xyz.shape[1], dtype=torch.bool)
    launch_kernel(
        _points_in_boxes_kernel,
        (box_count, batch_size),
        xyz,
        boxes,
        inside_mask,
        xyz.shape[1],
        BLOCK_SIZE=1024,
    )
    return inside_mask


@triton.jit
def _has_min_points_kernel(
    xyz: tl.tensor,
    boxes: tl.tensor,
    box_mask: tl.tensor,
    point_count: int,
    min_points: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1).to(tl.int64)
    box_index = batch_index * tl.num_programs(0) + tl.program_id(0)
    box = _load_box(boxes, box_index, box_index >= 0)
    start = tl.full((), 0, tl.int32)
    inside_count = tl.full((), 0, tl.int32)
    while (start < point_count) & (inside_count < min_points):
        block_mask = _compute_inside_mask(
            xyz + batch_index * point_count * 3, start + tl.arange(0, BLOCK_SIZE), point_count, box
        )
        inside_count += tl.sum(block_mask.to(tl.int32))
        start += BLOCK_SIZE
    tl.store(box_mask + box_index, inside_count >= min_points)


def has_min_points(xyz: Tensor, boxes: Tensor, min_points: int) -> Tensor:
    batch_size, box_count, _ = boxes.shape
    box_mask = xyz.new_empty(batch_size, box_count, dtype=torch.bool)
    arguments = (xyz, boxes, box_mask, xyz.shape[1], min_points)
    launch_kernel(
        _has_min_points_kernel, (box_count, batch_size), *arguments, BLOCK_SIZE=2048, num_warps=8
    )
    return box_mask


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _integrate_edge(
    x: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    half_length: tl.tensor,
    half_width: tl.tensor,
) -> tl.tensor:
    """Return an edge's term of the intersection area; see `cpu.boxes._integrate_edge`."""
    y_enter, y_exit = _clamp(y, -half_width, half_width), _clamp(y + dy, -half_width, half_width)
    abs_dy = tl.maximum(tl.abs(dy), EPSILON)
    x_enter = x + dx * tl.minimum(tl.abs(y_enter - y) / abs_dy, 1.0)
    x_exit = x + dx * tl.minimum(tl.abs(y_exit - y) / abs_dy, 1.0)
    low, high = tl.minimum(x_enter, x_exit), tl.maximum(x_enter, x_exit)
    span = tl.maximum(high - low, EPSILON)
    left_fraction = _clamp((-half_length - low) / span, 0.0, 1.0)
    right_fraction = _clamp((high - half_length) / span, 0.0, 1.0)
    mean_x = (
        _clamp(low, -half_length, half_length) + _clamp(high, -half_length, half_length)
    ) * 0.5
    return (y_exit - y_enter) * (
        half_length * (right_fraction - left_fraction)
        + mean_x * (1 - left_fraction - right_fraction)
    )


@triton.jit
def _box_iou_kernel(
    first: tl.tensor, second: tl.tensor, iou: tl.tensor, second_count: int, BLOCK_SIZE: tl.constexpr
) -> None:
    batch_index = tl.program_id(2).to(tl.int64)
    first_index = batch_index * tl.num_programs(0) + tl.program_id(0)
    second_index = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x, y, z, length, width, height, yaw = _load_box(first, first_index, first_index >= 0)
    x2, y2, z2, length2, width2, height2, yaw2 = _load_box(
        second, batch_index * second_count + second_index, second_index < second_count
    )
    # The second box in the first box's frame: edge vectors u and v from corner p.
    cos, sin, relative_cos, relative_sin = (
        tl.cos(yaw),
        tl.sin(yaw),
        tl.cos(yaw2 - yaw),
        tl.sin(yaw2 - yaw),
    )
    ux, uy, vx, vy = (
        length2 * relative_cos,
        length2 * relative_sin,
        -width2 * relative_sin,
        width2 * relative_cos,
    )
    px = cos * (x2 - x) + sin * (y2 - y) - (ux + vx) * 0.5
    py = cos * (y2 - y) - sin * (x2 - x) - (uy + vy) * 0.5
    area = _integrate_edge(px, py, ux, uy, length * 0.5, width * 0.5)
    area += _integrate_edge(px + ux, py + uy, vx, vy, length * 0.5, width * 0.5)
    area += _integrate_edge(px + ux + vx, py + uy + vy, -ux, -uy, length * 0.5, width * 0.5)
    area += _integrate_edge(px + vx, py + vy, -vx, -vy, length * 0.5, width * 0.5)
    z_overlap = _clamp((height + height2) * 0.5 - tl.abs(z2 - z), 0.0, tl.minimum(height, height2))
    intersection = tl.maximum(area, 0.0) * z_overlap
    union = tl.maximum(length * width * height + length2 * width2 * height2 - intersection, EPSILON)
    tl.store(
        iou + first_index * second_count + second_index,
        tl.minimum(intersection / union, 1.0),
        second_index < second_count,
    )


def box_iou(first_packed: Tensor, second_packed: Tensor) -> Tensor:
    batch_size, box_count, _ = first_packed.shape
    second_count = second_packed.shape[1]
    iou = first_packed.new_empty(batch_size, box_count, second_count)
    launch_kernel(
        _box_iou_kernel,
        (box_count, triton.cdiv(second_count, 128), batch_size),
        first_packed,
        second_packed,
        iou,
        second_count,
        BLOCK_SIZE=128,
    )
    return iou
