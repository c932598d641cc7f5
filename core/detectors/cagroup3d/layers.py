"""Sparse convolution, normalisation and residual layers on [N, F] voxel features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.cagroup3d.grids import Downsampling, SparseGrid
from coteach3d.core.ops.layers import EPSILON, MOMENTUM, KernelMap, NormParameters


class BatchNorm(nn.Module):
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, relu: bool = True) -> None:
        super().__init__()
        self._relu = relu
        self.gain = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        training = self.training and len(features) > 1
        if self._relu:
            return ops.batch_norm_relu(
                features, NormParameters(self.gain, self.bias, self.mean, self.variance), training
            )
        return functional.batch_norm(
            features, self.mean, self.variance, self.gain, self.bias, training, MOMENTUM, EPSILON
        )


class SparseConv(nn.Module):
    """A sparse convolution. Its weight is a [kernel_size³ · in, out] matrix, as Muon requires."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self._in_channels = in_channels
        self.weight = nn.Parameter(
            torch.randn(kernel_size**3 * in_channels, out_channels)
            / (kernel_size**2 * in_channels) ** 0.5
            / 2
        )

    def forward(self, features: Tensor, kernel_map: KernelMap | None = None) -> Tensor:
        """Convolve `features` [N, in_channels]. `kernel_map` is None for a kernel size of 1."""
        if kernel_map is None:
            return ops.matmul_rows(features, self.weight)
        return ops.sparse_conv(
            features, self.weight.unflatten(0, (-1, self._in_channels)), kernel_map
        )


class Linear(SparseConv):
    """A convolution of kernel size 1 with a bias. `near_zero_init` scales its weights down."""

    def __init__(self, in_channels: int, out_channels: int, near_zero_init: bool) -> None:
        super().__init__(in_channels, out_channels, 1)
        self.weight.data *= 0.06 if near_zero_init else 1
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, features: Tensor, kernel_map: KernelMap | None = None) -> Tensor:
        return super().forward(features) + self.bias


class SparseConvNorm(SparseConv):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, relu: bool = True
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size)
        self.norm = BatchNorm(out_channels, relu)

    def forward(self, features: Tensor, kernel_map: KernelMap | None = None) -> Tensor:
        return self.norm(super().forward(features, kernel_map))


class ResidualBlock(nn.Module):
    """A basic or bottleneck residual block, without the final ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, is_strided: bool, bottleneck: bool = False
    ) -> None:
        super().__init__()
        hidden_channels = out_channels // 2 if bottleneck else out_channels
        self.narrowing = SparseConvNorm(in_channels, hidden_channels, 1) if bottleneck else None
        self.first = SparseConvNorm(
            hidden_channels if bottleneck else in_channels, hidden_channels, 3
        )
        self.second = SparseConvNorm(
            hidden_channels, out_channels, 1 if bottleneck else 3, relu=False
        )
        self.shortcut = (
            SparseConvNorm(in_channels, out_channels, 1, relu=False)
            if is_strided or in_channels != out_channels
            else None
        )

    def forward(self, features: Tensor, grid_or_downsampling: SparseGrid | Downsampling) -> Tensor:
        if isinstance(grid_or_downsampling, Downsampling):
            identity = grid_or_downsampling.pooling.average_by_cell(features)
            kernel_map = grid_or_downsampling.down_kernel_map
            grid = grid_or_downsampling.coarse
        else:
            identity = features
            kernel_map = grid_or_downsampling.get_submanifold_map(3)
            grid = grid_or_downsampling
        if self.narrowing:
            residual = self.second(self.first(self.narrowing(features), kernel_map))
        else:
            residual = self.second(self.first(features, kernel_map), grid.get_submanifold_map(3))
        return residual + (self.shortcut(identity) if self.shortcut else identity)


class ResidualStage(nn.ModuleList):
    """A sequence of basic residual blocks, each preceded by a ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, block_count: int, is_strided: bool
    ) -> None:
        remaining_blocks = (
            ResidualBlock(out_channels, out_channels, is_strided=False)
            for _ in range(block_count - 1)
        )
        super().__init__([ResidualBlock(in_channels, out_channels, is_strided), *remaining_blocks])

    def forward(self, features: Tensor, grid_or_downsampling: SparseGrid | Downsampling) -> Tensor:
        for block in self:
            features = block(features.relu(), grid_or_downsampling)
            grid_or_downsampling = (
                grid_or_downsampling.coarse
                if isinstance(grid_or_downsampling, Downsampling)
                else grid_or_downsampling
            )
        return features
