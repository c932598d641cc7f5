"""PointNet++ layers. Features are channels last: [B, N, F]."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from coteach3d.core import ops
from coteach3d.core.detectors.config import Metres, PointCount, Width
from coteach3d.core.ops.layers import LayerParameters, NormParameters


class SetAbstractionConfig(BaseModel, frozen=True):
    """The sizes of one set abstraction layer."""

    centers: PointCount
    radius: Metres
    neighbours: int = Field(ge=1, le=128)
    widths: tuple[Width, ...] = Field(min_length=2, max_length=3)

    def scale_sizes(self, radius_scale: float, count_scale: float = 1) -> "SetAbstractionConfig":
        """Return a copy with the radius and the centre count multiplied by these factors."""
        update = {
            "radius": self.radius * radius_scale,
            "centers": round(self.centers * count_scale),
        }
        return self.model_copy(update=update)


class LinearBNReLU(nn.Module):
    """A linear map, a batch norm and a ReLU, over the last axis of any shape."""

    mean: Tensor
    variance: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Linear(in_features, out_features, bias=False).weight
        self.gain = nn.Parameter(torch.ones(out_features))
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.register_buffer("mean", torch.zeros(out_features))
        self.register_buffer("variance", torch.ones(out_features))

    @property
    def norm(self) -> NormParameters:
        return NormParameters(self.gain, self.bias, self.mean, self.variance)

    def forward(self, features: Tensor) -> Tensor:
        return ops.batch_norm_relu(
            nn.functional.linear(features, self.weight), self.norm, self.training
        )


def make_shared_mlp(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(
        *(LinearBNReLU(in_features, out_features) for in_features, out_features in pairwise(widths))
    )


def make_near_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Create a linear layer with near-zero weights, so that its residual starts near zero."""
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=0.03 / in_features**0.5)
    nn.init.zeros_(layer.bias)
    return layer


@dataclass(frozen=True, slots=True)
class Neighbourhoods:
    centers: Tensor  # [B, K, 3] metres
    neighbour_indices: Tensor  # [B, K, S] indices into the input points
    offsets: Tensor  # [B, K, S, 4] offset from the centre in radii, then height in metres

    @classmethod
    def from_centers(
        cls, centers: Tensor, xyz: Tensor, config: SetAbstractionConfig
    ) -> "Neighbourhoods":
        """Run a ball query in `xyz` [B, N, 3] around `centers` [B, K, 3], both in metres."""
        centers = centers.contiguous()
        neighbour_indices = ops.ball_query(xyz, centers, config.radius, config.neighbours)
        return cls(
            centers,
            neighbour_indices,
            ops.compute_ball_offsets(xyz, centers, neighbour_indices, config.radius),
        )


class SetAbstraction(nn.Module):
    """A shared MLP and max pooling over each neighbourhood. Without features, it uses height.

    Two reorderings save work and keep the parameters and the function family: the first layer is
    applied before features are gathered, and the last norm after the pooling.
    """

    def __init__(self, in_width: int | None, widths: Sequence[int]) -> None:
        super().__init__()
        self.project = nn.Linear(in_width, widths[0], bias=False) if in_width else None
        self.layers = make_shared_mlp([3 if in_width else 4, *widths])

    def forward(self, features: Tensor | None, neighbourhoods: Neighbourhoods) -> Tensor:
        """Pool `features` [B, N, F] over `neighbourhoods` into [B, K, widths[-1]]."""
        projected_features = self.project(features) if self.project else None
        layers = [LayerParameters(layer.weight, layer.norm) for layer in self.layers]  # type: ignore[arg-type]
        return ops.set_abstraction(
            neighbourhoods.offsets,
            neighbourhoods.neighbour_indices,
            projected_features,
            layers,
            self.training,
        )
