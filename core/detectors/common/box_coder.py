"""Class-agnostic encoding of box size and yaw as an 8-value shape code.

The first six values are invariant to a rotation by π, or by π/2 with the sides swapped, and are
continuous in the box, square footprints included. Heading bins have neither property.

| Slice | Holds |
|---|---|
| SCALE_COLUMNS | ln √(length · width), ln height |
| ASPECT_COLUMNS | ln(length / width) · (cos 2θ, sin 2θ) |
| AXES_COLUMNS | (cos 4θ, sin 4θ) |
| FACING_COLUMNS | (cos θ, sin θ), used only for classes whose yaw is a facing direction |
"""

import math

import torch
from torch import Tensor

from coteach3d.core.geometry.boxes import Boxes

SCALE_COLUMNS, ASPECT_COLUMNS, AXES_COLUMNS, FACING_COLUMNS = (
    slice(start, start + 2) for start in range(0, 8, 2)
)
CODE_SIZE = 8
MAX_LOG_SIZE = 7.0  # keeps an untrained network's sizes finite


def _angle_to_vector(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], dim=-1)


def _vector_to_angle(vector: Tensor) -> Tensor:
    return torch.atan2(vector[..., 1], vector[..., 0])


def encode_boxes(boxes: Boxes) -> Tensor:
    """Encode `boxes` [..., M] as shape codes [..., M, 8]."""
    log_length, log_width, log_height = boxes.size.log().unbind(-1)
    log_scale = torch.stack([(log_length + log_width) / 2, log_height], dim=-1)
    aspect_vector = (log_length - log_width)[..., None] * _angle_to_vector(2 * boxes.yaw)
    return torch.cat(
        [log_scale, aspect_vector, _angle_to_vector(4 * boxes.yaw), _angle_to_vector(boxes.yaw)],
        dim=-1,
    )


def decode_boxes(center: Tensor, shape_code: Tensor, facing: Tensor) -> Boxes:
    """Decode `center` [..., 3] in metres and `shape_code` [..., 8] into boxes.

    Where `facing` [...] is false, the length is the long side and yaw is within ±π/2.
    """
    with torch.no_grad():
        aspect_vector = shape_code[..., ASPECT_COLUMNS]
        # The more elongated the box, the more its aspect vector determines its axes.
        aspect_angle = _vector_to_angle(aspect_vector)
        axes_angle = _vector_to_angle(
            shape_code[..., AXES_COLUMNS]
            + aspect_vector.norm(dim=-1, keepdim=True) * _angle_to_vector(2 * aspect_angle)
        )
        approximate_yaw = torch.where(
            facing, _vector_to_angle(shape_code[..., FACING_COLUMNS]), aspect_angle / 2
        )
        yaw = axes_angle / 4 + ((approximate_yaw - axes_angle / 4) / (math.pi / 2)).round() * (
            math.pi / 2
        )
        period = torch.where(facing, 2 * math.pi, math.pi)
        yaw = (yaw + period / 2) % period - period / 2
    log_aspect = (shape_code[..., ASPECT_COLUMNS] * _angle_to_vector(2 * yaw)).sum(-1)
    mean_log_side, log_height = shape_code[..., SCALE_COLUMNS].unbind(-1)
    log_size = torch.stack(
        [mean_log_side + log_aspect / 2, mean_log_side - log_aspect / 2, log_height], dim=-1
    )
    return Boxes(center, log_size.clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp(), yaw)


def decode_detached_boxes(center: Tensor, shape_code: Tensor) -> Boxes:
    """Decode like `decode_boxes`, without gradients and ignoring the facing direction."""
    return decode_boxes(
        center.detach(), shape_code.detach(), torch.zeros_like(shape_code[..., 0], dtype=torch.bool)
    )
