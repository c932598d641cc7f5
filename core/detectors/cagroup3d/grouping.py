"""Class-aware grouping: the voxels and votes of one class, pooled on a class-specific grid."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.cagroup3d.backbone import Voxels
from coteach3d.core.detectors.cagroup3d.config import CAGroupConfig
from coteach3d.core.detectors.cagroup3d.grids import CellPooling, Downsampling, SparseGrid
from coteach3d.core.detectors.cagroup3d.layers import Linear, SparseConv
from coteach3d.core.ops.layers import KernelMap

COARSE_STRIDE = 3
MIN_ANCHOR_SIZE = 0.001  # metres; a model file may hold any size, including 0


@dataclass(frozen=True, slots=True)
class ClassGroup:
    """The S voxels assigned to a class, and the G cells that they and their votes occupy."""

    voxel_indices: Tensor  # [S]
    pooling: CellPooling  # inputs are the S votes, then the S voxels
    downsampling: Downsampling  # from the cells to the coarser grid
    xyz: Tensor  # [G, 3] metres: the mean position of each cell's inputs
    cell_offsets: Tensor  # [G, 3] `xyz` relative to the cell centre, from -0.5 to 0.5

    @classmethod
    def from_votes(
        cls, voxel_indices: Tensor, votes: Tensor, voxels: Voxels, cell_size: Tensor
    ) -> "ClassGroup":
        """Pool `voxel_indices` [S] and their `votes` [V, 3] at `cell_size` [3], in metres."""
        xyz = torch.cat([votes[voxel_indices], voxels.xyz[voxel_indices]])
        grid, pooling = SparseGrid.from_cells(
            voxels.grid.batch_index[voxel_indices].repeat(2), (xyz / cell_size).floor()
        )
        xyz = pooling.average_by_cell(xyz)
        cell_offsets = (xyz / cell_size - grid.cells - 0.5).clamp(-0.5, 0.5)
        return cls(voxel_indices, pooling, grid.downsample(COARSE_STRIDE), xyz, cell_offsets)

    @property
    def vote_cell_indices(self) -> Tensor:
        """The [S] index of the cell that contains each voxel's vote."""
        return self.pooling.cell_indices[: len(self.voxel_indices)]


class _SparseConvLayerNorm(SparseConv):
    """Sparse convolution, layer norm and ELU. A class may have too few cells for batch norm."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size)
        self.norm = nn.LayerNorm(out_channels)

    def forward(self, features: Tensor, kernel_map: KernelMap | None = None) -> Tensor:
        return functional.elu(self.norm(super().forward(features, kernel_map)))


class Grouper(nn.Module):
    """The class-specific layers of the grouping stage."""

    size: Tensor  # [3] metres: the mean footprint side, twice, and the mean height

    def __init__(self, config: CAGroupConfig) -> None:
        super().__init__()
        width = config.width
        self._kernel_sizes = config.kernels
        self._cell_fraction = config.cell_share
        self.placing = Linear(4, width, near_zero_init=False)
        self.fine, self.coarse = (
            _SparseConvLayerNorm(width, width, kernel_size) for kernel_size in config.kernels
        )
        self.up = _SparseConvLayerNorm(width, width, COARSE_STRIDE)
        self.joining = _SparseConvLayerNorm(2 * width, width, 1)
        self.register_buffer("size", torch.ones(3))

    @property
    def anchor_size(self) -> Tensor:
        return self.size.clamp(min=MIN_ANCHOR_SIZE)

    def get_cell_size(self, min_size: float) -> Tensor:
        return (self._cell_fraction * self.anchor_size).clamp(min=min_size)

    def forward(self, group: ClassGroup, vote_features: Tensor, features: Tensor) -> Tensor:
        """Pool `vote_features` and `features` [V, F] into the [G, F] cell features of `group`."""
        grouped_features = [
            ops.group_points(source[None], group.voxel_indices[None])[0]
            for source in (vote_features, features)
        ]
        log_counts = group.pooling.input_counts[:, None].log() / 2
        cell_features = group.pooling.average_by_cell(torch.cat(grouped_features))
        cell_features = cell_features + self.placing(
            torch.cat([group.cell_offsets, log_counts], dim=1)
        )
        downsampling = group.downsampling
        fine_kernel_size, coarse_kernel_size = self._kernel_sizes
        coarse_features = self.coarse(
            downsampling.pooling.average_by_cell(cell_features),
            downsampling.coarse.get_submanifold_map(coarse_kernel_size),
        )
        fine_features = self.fine(
            cell_features, downsampling.fine.get_submanifold_map(fine_kernel_size)
        )
        return self.joining(
            torch.cat([fine_features, self.up(coarse_features, downsampling.up_kernel_map)], dim=1)
        )
