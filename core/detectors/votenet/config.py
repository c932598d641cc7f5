"""VoteNet's config and presets. Field names are stored in model files."""

from itertools import pairwise
from typing import Self

from pydantic import model_validator

from coteach3d.core.detectors.common.pointnet import SetAbstractionConfig
from coteach3d.core.detectors.config import DetectorConfig, PointCount, Width
from coteach3d.core.detectors.resolution import Resolution


class VoteNetConfig(DetectorConfig, frozen=True):
    # The centres of the second level are the seeds.
    levels: tuple[
        SetAbstractionConfig, SetAbstractionConfig, SetAbstractionConfig, SetAbstractionConfig
    ]
    seed_width: Width
    vote_width: Width
    candidates: PointCount  # votes with the highest foreground scores that may be cluster centres
    clusters: SetAbstractionConfig

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        center_counts = [level.centers for level in self.levels]
        if any(
            center_count > previous_count
            for previous_count, center_count in pairwise(center_counts)
        ):
            raise ValueError(f"levels have {center_counts} centers; expected non-increasing counts")
        vote_count = min(self.candidates, center_counts[1])
        if self.clusters.centers > vote_count:
            raise ValueError(
                f"clusters.centers is {self.clusters.centers}; "
                f"expected at most the {vote_count} candidate votes"
            )
        return self

    def scale_to_resolution(self, resolution: Resolution) -> "VoteNetConfig":
        first_level, second_level, third_level, last_level = self.levels
        count_scale = resolution.point_count_scale
        sqrt_count_scale = resolution.point_count_scale**0.5
        levels = (
            first_level.scale_sizes(resolution.voxel_scale, count_scale),
            second_level.scale_sizes(resolution.voxel_scale, count_scale),
            third_level.scale_sizes(resolution.mid_radius_scale, sqrt_count_scale),
            last_level.scale_sizes(resolution.radius_scale),
        )
        update = {
            "levels": levels,
            "candidates": round(self.candidates * count_scale),
            "clusters": self.clusters.scale_sizes(resolution.mid_radius_scale, sqrt_count_scale),
        }
        return self.model_copy(update=update)


PAPER_CONFIG = VoteNetConfig(
    levels=(
        SetAbstractionConfig(centers=2048, radius=0.2, neighbours=64, widths=(64, 64, 128)),
        SetAbstractionConfig(centers=1024, radius=0.4, neighbours=32, widths=(128, 128, 256)),
        SetAbstractionConfig(centers=512, radius=0.8, neighbours=16, widths=(128, 128, 256)),
        SetAbstractionConfig(centers=256, radius=1.2, neighbours=16, widths=(128, 128, 256)),
    ),
    seed_width=256,
    vote_width=256,
    candidates=1024,
    clusters=SetAbstractionConfig(centers=128, radius=0.3, neighbours=16, widths=(128, 128, 128)),
)

SMALL_CONFIG = VoteNetConfig(
    levels=(
        SetAbstractionConfig(centers=1024, radius=0.2, neighbours=16, widths=(32, 64)),
        SetAbstractionConfig(centers=512, radius=0.4, neighbours=16, widths=(64, 128)),
        SetAbstractionConfig(centers=128, radius=0.8, neighbours=16, widths=(128, 128)),
        SetAbstractionConfig(centers=64, radius=1.2, neighbours=16, widths=(128, 128)),
    ),
    seed_width=128,
    vote_width=64,
    candidates=256,
    clusters=SetAbstractionConfig(centers=64, radius=0.3, neighbours=16, widths=(64, 128)),
)
