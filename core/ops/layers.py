"""The parameter types of the layer operators, shared by every backend."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# Used by every batch norm.
EPSILON = 1e-5
MOMENTUM = 0.1


class NormParameters(NamedTuple):
    """A batch norm's affine parameters and running statistics, each [F]."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor


class LayerParameters(NamedTuple):
    """A linear layer without bias, followed by batch norm and ReLU."""

    weight: Tensor  # [G, F]
    norm: NormParameters


@dataclass(frozen=True)
class KernelMap:
    """The input row that each output row reads at each of a sparse kernel's T offsets.

    An input row appears at most once per kernel offset.
    """

    table: Tensor  # [T, outputs] int32; -1 where there is no voxel
    input_count: int

    @cached_property
    def transposed(self) -> "KernelMap":
        """The kernel map with inputs and outputs exchanged."""
        offset_count, output_count = self.table.shape
        output_indices = torch.arange(
            output_count, dtype=torch.int32, device=self.table.device
        ).expand(offset_count, -1)
        table = self.table.new_full((offset_count, 1 + self.input_count), -1)
        table.scatter_(1, self.table.long() + 1, output_indices)  # column 0 collects the -1 entries
        return KernelMap(table[:, 1:].contiguous(), output_count)
