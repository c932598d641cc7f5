"""The interface of an operator backend, and the static check that each backend module has it.

`coteach3d.core.ops` defines each operator's result; the docstrings here give what differs. Points,
boxes, scores and costs arrive as contiguous float32. A packed box is [7]: centre, size, yaw.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from coteach3d.core.ops.layers import KernelMap, LayerParameters, NormParameters


class OperatorBackend(Protocol):
    """The operators that every backend implements."""

    SUPPORTS_CUDA_GRAPHS: bool

    def farthest_point_sample(self, xyz: Tensor, sample_count: int, /) -> Tensor: ...

    def ball_query(
        self, xyz: Tensor, centers: Tensor, radius_squared: float, neighbour_count: int, /
    ) -> Tensor: ...

    def compute_ball_offsets(
        self, xyz: Tensor, centers: Tensor, neighbour_indices: Tensor, radius: float, /
    ) -> Tensor: ...

    def three_nn(self, xyz: Tensor, queries: Tensor, /) -> tuple[Tensor, Tensor]:
        """Return the indices [B, K, 3] and the squared distances [B, K, 3]."""

    def group_points(self, features: Tensor, index: Tensor, /) -> Tensor:
        """Gather `features` [B, N, F] by `index` [B, R], giving [B, R, F]."""

    def scatter_add(self, rows: Tensor, index: Tensor, output_count: int, /) -> Tensor: ...

    def gather_first_layer(
        self,
        offsets: Tensor,
        neighbour_indices: Tensor,
        projected_features: Tensor | None,
        weight: Tensor,
        /,
    ) -> Tensor:
        """Return a set abstraction's first activations, before batch norm: [B * K * S, F]."""

    def batch_norm_relu(self, rows: Tensor, norm: NormParameters, training: bool, /) -> Tensor:
        """Apply batch norm and ReLU to `rows` [R, F]."""

    def linear_max_pool(self, rows: Tensor, weight: Tensor, /) -> Tensor:
        """Return the maximum over S of `rows` [R, S, F] times `weight` [G, F]: [R, G]."""

    def supports_fusion(self, device: torch.device, hidden_width: int, /) -> bool:
        """Return whether this is a `FusingBackend` that handles `device` and `hidden_width`."""

    def points_in_boxes(self, xyz: Tensor, packed_boxes: Tensor, /) -> Tensor: ...

    def has_min_points(self, xyz: Tensor, packed_boxes: Tensor, min_points: int, /) -> Tensor: ...

    def box_iou(self, first_packed: Tensor, second_packed: Tensor, /) -> Tensor: ...

    def nms(self, overlap_mask: Tensor, score: Tensor, candidate_mask: Tensor, /) -> Tensor: ...

    def solve_assignment(self, cost: Tensor, valid_mask: Tensor, /) -> Tensor:
        """Match a finite `cost` [B, M, K]; `valid_mask` [B, M] has at most K rows per cloud."""

    def find_keys(self, keys: Tensor, queries: Tensor, shifts: Tensor, /) -> Tensor: ...

    def matmul_rows(self, rows: Tensor, weight: Tensor, /) -> Tensor: ...

    def sparse_conv(self, features: Tensor, weight: Tensor, kernel_map: KernelMap, /) -> Tensor: ...


class FusingBackend(OperatorBackend, Protocol):
    """A backend that can also run a whole set abstraction in one call, without gradients."""

    def fused_set_abstraction(
        self,
        offsets: Tensor,
        neighbour_indices: Tensor,
        projected_features: Tensor | None,
        layers: Sequence[LayerParameters],
        /,
    ) -> Tensor: ...


if TYPE_CHECKING:
    # Backends are imported by name at run time, so only these assignments let mypy check them.
    from coteach3d.core.ops import cpu, gpu, pointnet2_ops, reference

    _reference_backend: OperatorBackend = reference
    _pointnet2_ops_backend: OperatorBackend = pointnet2_ops
    _cpu_backend: FusingBackend = cpu
    _gpu_backend: FusingBackend = gpu
