"""CAGroup3D's second stage: RoI grid pooling and box delta regression."""

import math

import torch
from torch import Tensor, nn

from coteach3d.core import ops
from coteach3d.core.detectors.cagroup3d.backbone import Voxels
from coteach3d.core.detectors.cagroup3d.config import CAGroupConfig
from coteach3d.core.detectors.cagroup3d.grids import SparseGrid, get_kernel_offsets
from coteach3d.core.detectors.cagroup3d.layers import SparseConvNorm
from coteach3d.core.detectors.common.pointnet import LinearBNReLU, make_near_zero_linear
from coteach3d.core.geometry.boxes import Boxes, rotate_about_z

BOX_DELTA_SIZE = 7  # centre offset in the proposal's axes, log size ratios, yaw difference
MAX_LOG_SCALE = 2.0


def _compute_offset_units(proposals: Boxes) -> Tensor:
    diagonal = proposals.size[..., :2].norm(dim=-1)
    return torch.stack([diagonal, diagonal, proposals.size[..., 2]], dim=-1)


def encode_box_deltas(proposals: Boxes, target_boxes: Boxes) -> Tensor:
    """Encode `target_boxes` relative to `proposals` as deltas [..., 7].

    Of the equivalent parameterisations of `target_boxes`, the one with the nearest yaw is used.
    """
    quarter_turns = ((target_boxes.yaw - proposals.yaw) / (math.pi / 2)).round()
    size = torch.where(
        quarter_turns[..., None] % 2 == 1, target_boxes.size[..., [1, 0, 2]], target_boxes.size
    )
    center_delta = rotate_about_z(
        target_boxes.center - proposals.center, -proposals.yaw
    ) / _compute_offset_units(proposals)
    yaw_delta = target_boxes.yaw - proposals.yaw - quarter_turns * math.pi / 2
    return torch.cat([center_delta, (size / proposals.size).log(), yaw_delta[..., None]], dim=-1)


def apply_box_deltas(proposals: Boxes, deltas: Tensor) -> Boxes:
    """Apply `deltas` [..., 7] to `proposals`; the inverse of `encode_box_deltas`."""
    return Boxes(
        proposals.center
        + rotate_about_z(deltas[..., :3] * _compute_offset_units(proposals), proposals.yaw),
        proposals.size * deltas[..., 3:6].clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp(),
        (proposals.yaw + deltas[..., 6] + math.pi) % math.tau - math.pi,
    )


class RoiPooling(nn.Module):
    grid_points: Tensor  # [grid³, 3] in a box of size 1

    def __init__(self, config: CAGroupConfig) -> None:
        super().__init__()
        self._kernel_size = config.grid_kernel
        grid_width = config.grid_width
        width = config.refining_width
        self.reading = SparseConvNorm(config.width, grid_width, config.grid_kernel)
        self.layers = nn.Sequential(
            LinearBNReLU(config.grid**3 * grid_width, max(grid_width, width // 2)),
            LinearBNReLU(max(grid_width, width // 2), width),
            nn.Dropout(config.dropout),
            LinearBNReLU(width, width),
        )
        self.correcting = make_near_zero_linear(width, BOX_DELTA_SIZE)
        axis_positions = (torch.arange(config.grid) + 0.5) / config.grid - 0.5
        self.register_buffer(
            "grid_points",
            torch.cartesian_prod(axis_positions, axis_positions, axis_positions),
            persistent=False,
        )

    def forward(self, proposals: Boxes, voxels: Voxels, features: Tensor) -> tuple[Tensor, Tensor]:
        """Pool `features` [V, F] in `proposals` [B, K].

        Return box deltas [B, K, 7] and RoI features [B, K, refining_width].
        """
        expanded_boxes = proposals[:, :, None]
        xyz = expanded_boxes.center + rotate_about_z(
            self.grid_points * expanded_boxes.size, expanded_boxes.yaw
        )
        batch_index = torch.arange(len(xyz), device=xyz.device).repeat_interleave(
            xyz[0, ..., 0].numel()
        )
        grid, cell_mapping = SparseGrid.from_cells(
            batch_index, (xyz.flatten(0, 2) / voxels.voxel_size).floor()
        )
        kernel_map = voxels.grid.build_kernel_map(
            grid.keys, get_kernel_offsets(self._kernel_size, xyz.device)
        )
        grid_features = ops.group_points(
            self.reading(features, kernel_map)[None], cell_mapping.cell_indices[None]
        )
        roi_features = self.layers(grid_features.view(*proposals.yaw.shape, -1))
        return self.correcting(roi_features), roi_features
