"""VoteNet's backbone. Features are channels last: [B, N, F]."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from coteach3d.core import ops
from coteach3d.core.detectors.common.pointnet import (
    Neighbourhoods,
    SetAbstraction,
    SetAbstractionConfig,
    make_shared_mlp,
)


@dataclass(frozen=True, slots=True)
class SamplingHierarchy:
    """The weight-independent sampling, grouping and interpolation indices of all levels."""

    neighbourhoods: list[Neighbourhoods]
    interpolations: list[tuple[Tensor, Tensor]]  # `ops.three_nn` for each upsampling step

    @classmethod
    def from_points(
        cls, xyz: Tensor, levels: Sequence[SetAbstractionConfig]
    ) -> "SamplingHierarchy":
        """Sample and group `xyz` [B, N, 3], in metres, at each of `levels`."""
        # A prefix of a farthest-point sample is also one, so a single run serves all levels.
        sampled_xyz = ops.group_points(xyz, ops.farthest_point_sample(xyz, levels[0].centers))
        neighbourhoods = []
        for level in levels:
            neighbourhoods.append(
                Neighbourhoods.from_centers(sampled_xyz[:, : level.centers], xyz, level)
            )
            xyz = neighbourhoods[-1].centers
        level_pairs = pairwise(neighbourhood.centers for neighbourhood in neighbourhoods[:0:-1])
        return cls(neighbourhoods, [ops.three_nn(coarse, fine) for coarse, fine in level_pairs])

    @property
    def seeds(self) -> Tensor:
        """The [B, V, 3] seed positions in metres."""
        return self.neighbourhoods[1].centers


class Backbone(nn.Module):
    """PointNet++: set abstraction through all levels, then feature propagation to the second."""

    def __init__(self, levels: Sequence[SetAbstractionConfig], seed_width: int) -> None:
        super().__init__()
        widths = [level.widths[-1] for level in levels]
        self.down = nn.ModuleList(
            SetAbstraction(width, level.widths)
            for width, level in zip([None, *widths], levels, strict=False)
        )
        skip_widths = widths[-2:0:-1]
        coarse_widths = [widths[-1], *[seed_width] * (len(skip_widths) - 1)]
        self.up = nn.ModuleList(
            make_shared_mlp([coarse_width + skip_width, seed_width, seed_width])
            for coarse_width, skip_width in zip(coarse_widths, skip_widths, strict=True)
        )

    def forward(self, hierarchy: SamplingHierarchy) -> Tensor:
        """Return the [B, V, seed_width] seed features."""
        level_features: list[Tensor] = []
        for layer, neighbourhood in zip(self.down, hierarchy.neighbourhoods, strict=True):
            level_features.append(
                layer(level_features[-1] if level_features else None, neighbourhood)
            )
        features = level_features.pop()
        for layer, interpolation in zip(self.up, hierarchy.interpolations, strict=True):
            features = layer(
                torch.cat(
                    [ops.three_interpolate(features, *interpolation), level_features.pop()], dim=-1
                )
            )
        return features
