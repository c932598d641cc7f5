"""Numba kernels for points in boxes and oriented IoU. A box is [7]: centre, size, yaw."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from coteach3d.core.ops.cpu.launch import launch_kernel, to_channels_first
from coteach3d.core.runtime.jit import jit_inline, jit_parallel, jit_serial

EPSILON = 1e-20
COUNT_BLOCK_SIZE = 512  # points tested between early-exit checks


@jit_serial
def _fill_inside_mask(
    x: ndarray, y: ndarray, z: ndarray, box: ndarray, inside_mask: ndarray
) -> None:
    cx, cy, cz, cos, sin = box[0], box[1], box[2], np.cos(box[6]), np.sin(box[6])
    half = np.float32(0.5)
    half_length = box[3] * half
    half_width = box[4] * half
    half_height = box[5] * half
    for point_index in range(len(x)):
        dx, dy, dz = x[point_index] - cx, y[point_index] - cy, z[point_index] - cz
        inside_mask[point_index] = (
            (abs(cos * dx + sin * dy) <= half_length)
            & (abs(cos * dy - sin * dx) <= half_width)
            & (abs(dz) <= half_height)
        )


@jit_parallel
def _points_in_boxes_kernel(xyz_channels: ndarray, boxes: ndarray, inside_mask: ndarray) -> None:
    batch_size, box_count, _ = boxes.shape
    for task_index in prange(batch_size * box_count):
        batch_index, box_index = divmod(np.int64(task_index), box_count)
        channels = xyz_channels[batch_index]
        _fill_inside_mask(
            channels[0],
            channels[1],
            channels[2],
            boxes[batch_index, box_index],
            inside_mask[batch_index, box_index],
        )


def points_in_boxes(xyz: Tensor, boxes: Tensor) -> Tensor:
    inside_mask = torch.empty(*boxes.shape[:2], xyz.shape[1], dtype=torch.bool)
    launch_kernel(_points_in_boxes_kernel, to_channels_first(xyz), boxes, inside_mask)
    return inside_mask


@jit_serial
def _contains_min_points(xyz_channels: ndarray, box: ndarray, min_points: int) -> bool:
    inside_mask = np.empty(COUNT_BLOCK_SIZE, np.bool_)
    inside_count = 0
    for start in range(0, xyz_channels.shape[1], COUNT_BLOCK_SIZE):
        x, y, z = xyz_channels[0, start:], xyz_channels[1, start:], xyz_channels[2, start:]
        _fill_inside_mask(x[:COUNT_BLOCK_SIZE], y, z, box, inside_mask)
        inside_count += int(inside_mask[: len(x)].sum())
        if inside_count >= min_points:
            break
    return inside_count >= min_points


@jit_parallel
def _has_min_points_kernel(
    xyz_channels: ndarray, boxes: ndarray, min_points: int, box_mask: ndarray
) -> None:
    batch_size, box_count, _ = boxes.shape
    for task_index in prange(batch_size * box_count):
        batch_index, box_index = divmod(np.int64(task_index), box_count)
        box_mask[batch_index, box_index] = _contains_min_points(
            xyz_channels[batch_index], boxes[batch_index, box_index], min_points
        )


def has_min_points(xyz: Tensor, boxes: Tensor, min_points: int) -> Tensor:
    box_mask = torch.empty(boxes.shape[:2], dtype=torch.bool)
    launch_kernel(_has_min_points_kernel, to_channels_first(xyz), boxes, min_points, box_mask)
    return box_mask


@jit_inline
def _clamp_value(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@jit_inline
def _integrate_edge(
    x: float, y: float, dx: float, dy: float, half_length: float, half_width: float
) -> float:
    """Integrate clamp(x) d clamp(y) along the edge from (`x`, `y`) to (`x + dx`, `y + dy`).

    The clamp is to ±`half_length` and ±`half_width`. Summed around a polygon, this is the area of
    its intersection with that rectangle (Green's theorem). Unlike polygon clipping, it has no
    branches and no special case for coincident edges.
    """
    y_enter, y_exit = (
        _clamp_value(y, -half_width, half_width),
        _clamp_value(y + dy, -half_width, half_width),
    )
    inverse_dy = 1 / max(abs(dy), EPSILON)
    x_enter = x + dx * min(abs(y_enter - y) * inverse_dy, 1.0)
    x_exit = x + dx * min(abs(y_exit - y) * inverse_dy, 1.0)
    low, high = min(x_enter, x_exit), max(x_enter, x_exit)
    inverse_span = 1 / max(high - low, EPSILON)
    left_fraction = _clamp_value((-half_length - low) * inverse_span, 0.0, 1.0)
    right_fraction = _clamp_value((high - half_length) * inverse_span, 0.0, 1.0)
    mean_x = (
        _clamp_value(low, -half_length, half_length) + _clamp_value(high, -half_length, half_length)
    ) / 2
    return (y_exit - y_enter) * (
        half_length * (right_fraction - left_fraction)
        + mean_x * (1 - left_fraction - right_fraction)
    )


@jit_parallel
def _box_iou_kernel(
    first_packed: ndarray, second_channels: ndarray, headings: ndarray, iou: ndarray
) -> None:
    batch_size, box_count, _ = first_packed.shape
    for task_index in prange(batch_size * box_count):
        batch_index, first_index = divmod(np.int64(task_index), box_count)
        first_box = first_packed[batch_index, first_index]
        second_boxes = second_channels[batch_index]
        heading = headings[batch_index]
        x, y, z, cos, sin = (
            first_box[0],
            first_box[1],
            first_box[2],
            np.cos(first_box[6]),
            np.sin(first_box[6]),
        )
        half_length = first_box[3] / 2
        half_width = first_box[4] / 2
        height = first_box[5]
        volume = first_box[3] * first_box[4] * first_box[5]
        for second_index in range(second_channels.shape[2]):
            # The second box in the first box's frame: edge vectors u and v from corner p.
            relative_cos = cos * heading[0, second_index] + sin * heading[1, second_index]
            relative_sin = cos * heading[1, second_index] - sin * heading[0, second_index]
            ux, uy = (
                second_boxes[3, second_index] * relative_cos,
                second_boxes[3, second_index] * relative_sin,
            )
            vx, vy = (
                -second_boxes[4, second_index] * relative_sin,
                second_boxes[4, second_index] * relative_cos,
            )
            dx, dy, dz = (
                second_boxes[0, second_index] - x,
                second_boxes[1, second_index] - y,
                second_boxes[2, second_index] - z,
            )
            px, py = cos * dx + sin * dy - (ux + vx) / 2, cos * dy - sin * dx - (uy + vy) / 2
            area = (
                _integrate_edge(px, py, ux, uy, half_length, half_width)
                + _integrate_edge(px + ux, py + uy, vx, vy, half_length, half_width)
                + _integrate_edge(px + ux + vx, py + uy + vy, -ux, -uy, half_length, half_width)
                + _integrate_edge(px + vx, py + vy, -vx, -vy, half_length, half_width)
            )
            z_overlap = _clamp_value(
                (height + second_boxes[5, second_index]) / 2 - abs(dz),
                0.0,
                min(height, second_boxes[5, second_index]),
            )
            intersection = max(area, 0.0) * z_overlap
            union = (
                volume
                + second_boxes[3, second_index]
                * second_boxes[4, second_index]
                * second_boxes[5, second_index]
                - intersection
            )
            iou[batch_index, first_index, second_index] = min(
                intersection / max(union, EPSILON), 1.0
            )


def box_iou(first_packed: Tensor, second_packed: Tensor) -> Tensor:
    iou = first_packed.new_empty(*first_packed.shape[:2], second_packed.shape[1])
    second_channels = to_channels_first(second_packed.double())
    headings = torch.stack([second_channels[:, 6].cos(), second_channels[:, 6].sin()], dim=1)
    launch_kernel(_box_iou_kernel, first_packed.double(), second_channels, headings, iou)
    return iou
