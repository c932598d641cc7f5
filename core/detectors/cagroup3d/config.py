"""CAGroup3D's config and presets. Field names are stored in model files."""

from typing import Annotated, Literal

from pydantic import Field

from coteach3d.core.detectors.config import DetectorConfig, Metres, PointCount, Width
from coteach3d.core.detectors.resolution import Resolution

KernelSize = Literal[3, 5, 7, 9]


class CAGroupConfig(DetectorConfig, frozen=True):
    voxel: Metres
    widths: tuple[Width, Width, Width, Width, Width]  # stem, then strides 2, 4, 8 and 16
    blocks: int = Field(ge=1, le=4)  # residual blocks per stage
    width: Width  # channels of the backbone output and of the heads
    threshold: float = Field(gt=0, lt=1)  # minimum semantic score of a voxel in a class group
    cell_share: float = Field(ge=0.05, le=1)  # class grid cell size / class mean size
    kernels: tuple[KernelSize, KernelSize]  # on the class grid, and on that grid at stride 3
    positives: int = Field(ge=1, le=100)  # positive cells per box
    candidates: PointCount  # cells per cloud that enter proposal NMS
    proposals: PointCount
    grid: int = Field(ge=2, le=9)  # RoI grid points along each side of a proposal
    grid_kernel: KernelSize
    grid_width: Width
    refining_width: Width
    dropout: Annotated[float, Field(ge=0, le=0.9)] = 0

    def scale_to_resolution(self, resolution: Resolution) -> "CAGroupConfig":
        """Scale the voxel size and the proposal counts by `resolution`.

        No radius is scaled: the backbone covers the scan, and class grids follow class sizes.
        """
        count_scale = resolution.point_count_scale**0.5
        update = {
            "voxel": self.voxel * resolution.voxel_scale,
            "candidates": round(self.candidates * count_scale),
            "proposals": round(self.proposals * count_scale),
        }
        return self.model_copy(update=update)


PAPER_CONFIG = CAGroupConfig(
    voxel=0.02,
    widths=(64, 64, 128, 256, 512),
    blocks=2,
    width=64,
    threshold=0.05,
    cell_share=0.15,
    kernels=(9, 5),
    positives=18,
    candidates=1024,
    proposals=128,
    grid=7,
    grid_kernel=5,
    grid_width=128,
    refining_width=256,
    dropout=0.3,
)

SMALL_CONFIG = CAGroupConfig(
    voxel=0.05,
    widths=(16, 32, 48, 64, 64),
    blocks=1,
    width=32,
    threshold=0.15,
    cell_share=0.22,
    kernels=(3, 3),
    positives=12,
    candidates=192,
    proposals=32,
    grid=4,
    grid_kernel=3,
    grid_width=16,
    refining_width=64,
)
