"""Sparse voxel grids of a batch of clouds, and the index maps between them.

A key packs a cell's batch index, x, y and z into one integer, so that each neighbour is at a
constant key offset.
"""

from dataclasses import dataclass, field
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.ops.layers import KernelMap

BITS_PER_AXIS = 16
COORDINATE_OFFSET = 1 << (BITS_PER_AXIS - 1)
MAX_COORDINATE = COORDINATE_OFFSET - 64  # in cells; the margin of 64 is for kernel offsets


def _pack_coordinates(cells: Tensor) -> Tensor:
    return (cells[..., 0] << 2 * BITS_PER_AXIS) + (cells[..., 1] << BITS_PER_AXIS) + cells[..., 2]


def encode_keys(batch_index: Tensor, cells: Tensor) -> Tensor:
    """Encode `batch_index` [N] and the integer coordinates `cells` [N, 3] as keys [N]."""
    return (batch_index << 3 * BITS_PER_AXIS) + _pack_coordinates(
        cells.long().clamp(-MAX_COORDINATE, MAX_COORDINATE) + COORDINATE_OFFSET
    )


@cache
def get_kernel_offsets(
    kernel_size: int, device: torch.device, first_offset: int | None = None
) -> Tensor:
    """Return [kernel_size³] key offsets in dense kernel order, centred or from `first_offset`."""
    axis_offsets = torch.arange(kernel_size, device=device) + (
        -(kernel_size // 2) if first_offset is None else first_offset
    )
    return _pack_coordinates(torch.cartesian_prod(axis_offsets, axis_offsets, axis_offsets))


@dataclass(frozen=True)
class SparseGrid:
    keys: Tensor  # [N] ascending
    _kernel_maps: dict[int, KernelMap] = field(default_factory=dict)

    @classmethod
    def from_cells(cls, batch_index: Tensor, cells: Tensor) -> tuple["SparseGrid", "CellPooling"]:
        """Return the grid of the distinct `cells` [N, 3], and the pooling from inputs to cells."""
        keys, cell_indices, input_counts = encode_keys(batch_index, cells).unique(
            return_inverse=True, return_counts=True
        )
        return cls(keys), CellPooling(cell_indices, input_counts)

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def batch_index(self) -> Tensor:
        return self.keys >> 3 * BITS_PER_AXIS

    @cached_property
    def cells(self) -> Tensor:
        axes = [self.keys >> shift for shift in (2 * BITS_PER_AXIS, BITS_PER_AXIS, 0)]
        return (torch.stack(axes, dim=-1) & (2 * COORDINATE_OFFSET - 1)) - COORDINATE_OFFSET

    def build_kernel_map(self, keys: Tensor, key_offsets: Tensor) -> KernelMap:
        """Build the map of a kernel with `key_offsets`, applied at each of the distinct `keys`."""
        return KernelMap(ops.find_keys(self.keys, keys, key_offsets), len(self))

    def get_submanifold_map(self, kernel_size: int) -> KernelMap:
        """Return the cached kernel map of a convolution whose output grid is this grid."""
        if kernel_size not in self._kernel_maps:
            self._kernel_maps[kernel_size] = self.build_kernel_map(
                self.keys, get_kernel_offsets(kernel_size, self.keys.device)
            )
        return self._kernel_maps[kernel_size]

    def downsample(self, stride: int) -> "Downsampling":
        return Downsampling(
            self, *SparseGrid.from_cells(self.batch_index, self.cells // stride), stride
        )


@dataclass(frozen=True, slots=True)
class CellPooling:
    """An assignment of N inputs to K cells."""

    cell_indices: Tensor  # [N] the cell of each input
    input_counts: Tensor  # [K]

    def average_by_cell(self, values: Tensor) -> Tensor:
        """Average `values` [N, F] over each cell into [K, F]."""
        return (
            ops.scatter_add(values, self.cell_indices, len(self.input_counts))
            / self.input_counts[:, None]
        )


@dataclass(frozen=True)
class Downsampling:
    """The maps between a `fine` grid and a `coarse` grid with cells `stride` times as wide."""

    fine: SparseGrid
    coarse: SparseGrid
    pooling: CellPooling
    stride: int

    def _build_kernel_map(self, key_offsets: Tensor) -> KernelMap:
        corners = encode_keys(self.coarse.batch_index, self.coarse.cells * self.stride)
        return self.fine.build_kernel_map(corners, key_offsets)

    @cached_property
    def down_kernel_map(self) -> KernelMap:
        """The map of a strided convolution with kernel size 3 and padding 1."""
        return self._build_kernel_map(get_kernel_offsets(3, self.fine.keys.device))

    @cached_property
    def up_kernel_map(self) -> KernelMap:
        """The map of a transposed convolution whose kernel size equals the stride."""
        return self._build_kernel_map(
            get_kernel_offsets(self.stride, self.fine.keys.device, 0)
        ).transposed


@dataclass(frozen=True, slots=True)
class TrilinearInterpolation:
    """Trilinear interpolation over the occupied cells among the eight nearest."""

    neighbour_indices: Tensor  # [N, 8]
    weight: Tensor  # [N, 8]

    @classmethod
    def from_grids(
        cls, coarse: SparseGrid, fine: SparseGrid, cell_size_ratio: int
    ) -> "TrilinearInterpolation":
        position = (fine.cells + 0.5) / cell_size_ratio - 0.5
        corner = position.floor()
        neighbour_indices = ops.find_keys(
            coarse.keys,
            encode_keys(fine.batch_index, corner),
            get_kernel_offsets(2, position.device, 0),
        ).T
        x, y, z = torch.stack([1 - (position - corner), position - corner], dim=-1).unbind(1)
        weight = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None]).flatten(1)
        weight = weight * (neighbour_indices >= 0)
        return cls(
            neighbour_indices.clamp(min=0).contiguous(), weight / weight.sum(1, keepdim=True)
        )

    def __call__(self, features: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.neighbour_indices, features, mode="sum", per_sample_weights=self.weight
        )


@dataclass(frozen=True, slots=True)
class PaddedBatchIndex:
    """Indices that arrange sparse rows as a padded batch. Each cloud needs at least one row."""

    row_indices: Tensor  # [B, S]; 0 in padding slots
    valid_mask: Tensor  # [B, S] bool

    @classmethod
    def from_batch_index(cls, batch_index: Tensor) -> "PaddedBatchIndex":
        row_counts = batch_index.bincount()
        order = batch_index.argsort(stable=True)
        slot_indices = torch.arange(int(row_counts.max()), device=batch_index.device)
        valid_mask = slot_indices < row_counts[:, None]
        return cls(
            order[(slot_indices + (row_counts.cumsum(0) - row_counts)[:, None]) * valid_mask],
            valid_mask,
        )

    def __call__(self, values: Tensor) -> Tensor:
        """Gather `values` [N, ...] into [B, S, ...]."""
        return values.index_select(0, self.row_indices.flatten()).unflatten(
            0, self.row_indices.shape
        )
