"""CAGroup3D's bilateral backbone: a downsampling branch and a high-resolution one at stride 4."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from coteach3d.core.detectors.cagroup3d.config import CAGroupConfig
from coteach3d.core.detectors.cagroup3d.grids import (
    Downsampling,
    PaddedBatchIndex,
    SparseGrid,
    TrilinearInterpolation,
)
from coteach3d.core.detectors.cagroup3d.layers import (
    BatchNorm,
    ResidualBlock,
    ResidualStage,
    SparseConv,
    SparseConvNorm,
)

INPUT_CHANNELS = 5  # constant 1, height, and the mean xyz offset within the voxel
POOLED_STRIDES = (2, 4, 8, 16)  # relative to the coarsest grid


@dataclass(frozen=True, slots=True)
class Voxels:
    """The weight-independent sparse grids of a batch. The backbone outputs V voxels at stride 2."""

    inputs: Tensor  # [N, INPUT_CHANNELS] at stride 1
    downsamplings: list[Downsampling]  # to strides 2, 4, 8, 16 and 32
    upsamplers: list[TrilinearInterpolation]  # from strides 8, 16 and 32
    pyramid_pools: list[tuple[Downsampling, TrilinearInterpolation]]
    xyz: Tensor  # [V, 3] metres
    padded_batch: PaddedBatchIndex
    voxel_size: float  # metres, at stride 2

    @classmethod
    def from_points(cls, points: Tensor, voxel_size: float) -> "Voxels":
        """Voxelise `points` [B, N, 3] at `voxel_size`, both in metres."""
        batch_index = torch.arange(len(points), device=points.device).repeat_interleave(
            points.shape[1]
        )
        xyz = points.flatten(0, 1)
        grid, pooling = SparseGrid.from_cells(batch_index, (xyz / voxel_size).floor())
        xyz = pooling.average_by_cell(xyz)
        cell_offsets = (xyz / voxel_size - grid.cells - 0.5).clamp(-0.5, 0.5)
        inputs = torch.cat(
            [torch.ones_like(xyz[:, :1]), xyz[:, 2:] / (20 * voxel_size), 2 * cell_offsets], dim=1
        )
        downsamplings = [grid.downsample(2)]
        while len(downsamplings) < 5:
            downsamplings.append(downsamplings[-1].coarse.downsample(2))
        high_resolution_grid = downsamplings[1].coarse
        coarsest_grid = downsamplings[-1].coarse
        pools = [coarsest_grid.downsample(stride) for stride in POOLED_STRIDES]
        return cls(
            inputs,
            downsamplings,
            [
                TrilinearInterpolation.from_grids(
                    downsampling.coarse, high_resolution_grid, 2 << index
                )
                for index, downsampling in enumerate(downsamplings[2:])
            ],
            [
                (pool, TrilinearInterpolation.from_grids(pool.coarse, coarsest_grid, pool.stride))
                for pool in pools
            ],
            downsamplings[0].pooling.average_by_cell(xyz),
            PaddedBatchIndex.from_batch_index(downsamplings[0].coarse.batch_index),
            2 * voxel_size,
        )

    @property
    def grid(self) -> SparseGrid:
        return self.downsamplings[0].coarse


def _make_preactivated_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(BatchNorm(in_channels), SparseConv(in_channels, out_channels, 1))


class PyramidPooling(nn.Module):
    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.unpooled = _make_preactivated_conv(in_channels, hidden_channels)
        # A pooled grid has about one cell per cloud, too few for batch norm.
        self.pooled = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(in_channels), nn.ReLU(), SparseConv(in_channels, hidden_channels, 1)
            )
            for _ in POOLED_STRIDES
        )
        self.norms = nn.ModuleList(BatchNorm(hidden_channels) for _ in POOLED_STRIDES)
        self.mixing = nn.ModuleList(
            SparseConv(hidden_channels, hidden_channels, 3) for _ in POOLED_STRIDES
        )
        self.joining = _make_preactivated_conv(
            hidden_channels * (1 + len(POOLED_STRIDES)), out_channels
        )
        self.shortcut = _make_preactivated_conv(in_channels, out_channels)

    def forward(
        self, features: Tensor, pools: list[tuple[Downsampling, TrilinearInterpolation]]
    ) -> Tensor:
        scale_features = [self.unpooled(features)]
        for (pool, upsample), projection, norm, conv in zip(
            pools, self.pooled, self.norms, self.mixing, strict=True
        ):
            summed_features = (
                upsample(projection(pool.pooling.average_by_cell(features))) + scale_features[-1]
            )
            scale_features.append(conv(norm(summed_features), pool.fine.get_submanifold_map(3)))
        return self.joining(torch.cat(scale_features, dim=1)) + self.shortcut(features)


class Backbone(nn.Module):
    def __init__(self, config: CAGroupConfig) -> None:
        super().__init__()
        stem_width, stride2_width, stride4_width, stride8_width, stride16_width = config.widths
        block_count = config.blocks
        self.stem = nn.ModuleList(
            [
                SparseConvNorm(INPUT_CHANNELS, stem_width, 3),
                SparseConvNorm(stem_width, stem_width, 3, relu=False),
            ]
        )
        self.low = nn.ModuleList(
            ResidualStage(in_channels, out_channels, block_count, is_strided=True)
            for in_channels, out_channels in pairwise(config.widths)
        )
        self.high = nn.ModuleList(
            ResidualStage(stride4_width, stride4_width, block_count, is_strided=False)
            for _ in range(2)
        )
        self.to_high = nn.ModuleList(
            SparseConvNorm(low_width, stride4_width, 1, relu=False)
            for low_width in (stride8_width, stride16_width)
        )
        self.to_third = nn.ModuleList([SparseConvNorm(stride4_width, stride8_width, 3, relu=False)])
        self.to_fourth = nn.ModuleList(
            [
                SparseConvNorm(stride4_width, stride8_width, 3),
                SparseConvNorm(stride8_width, stride16_width, 3, relu=False),
            ]
        )
        self.lowest = ResidualBlock(
            stride16_width, 2 * stride16_width, is_strided=True, bottleneck=True
        )
        self.highest = ResidualBlock(
            stride4_width, 2 * stride4_width, is_strided=False, bottleneck=True
        )
        self.pyramid = PyramidPooling(2 * stride16_width, stride4_width, 2 * stride4_width)
        self.up = SparseConvNorm(2 * stride4_width, 4 * stride2_width, 2)
        self.out = SparseConvNorm(4 * stride2_width, config.width, 1)

    def forward(self, voxels: Voxels) -> Tensor:
        """Return the [V, width] features of `voxels` at stride 2."""
        downsamplings = voxels.downsamplings
        low_features = voxels.inputs
        for layer in self.stem:
            low_features = layer(low_features, downsamplings[0].fine.get_submanifold_map(3))
        high_features = low_features = self.low[1](
            self.low[0](low_features, downsamplings[0]), downsamplings[1]
        )
        high_resolution_grid = downsamplings[1].coarse
        for stage_index, down_layers in enumerate([self.to_third, self.to_fourth]):
            low_features = self.low[2 + stage_index](low_features, downsamplings[2 + stage_index])
            high_features = self.high[stage_index](high_features, high_resolution_grid)
            downsampled = high_features.relu()
            for layer, downsampling in zip(down_layers, downsamplings[2:], strict=False):
                downsampled = layer(downsampled, downsampling.down_kernel_map)
            upsampled_features = voxels.upsamplers[stage_index](
                self.to_high[stage_index](low_features.relu())
            )
            low_features = low_features + downsampled
            high_features = high_features + upsampled_features
        context = self.pyramid(
            self.lowest(low_features.relu(), downsamplings[4]), voxels.pyramid_pools
        )
        high_features = self.highest(high_features.relu(), high_resolution_grid)
        high_features = high_features + voxels.upsamplers[2](context)
        return self.out(self.up(high_features, downsamplings[1].up_kernel_map))
