"""Scale factors that adapt a preset to a dataset without changing weight shapes."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Resolution:
    """Multipliers of a preset's sizes. The default of 1 suits indoor furniture."""

    voxel_scale: float = 1  # voxel size and smallest radii
    point_count_scale: float = 1  # point, seed and token counts
    radius_scale: float = 1  # largest radii

    @property
    def mid_radius_scale(self) -> float:
        """The multiplier of intermediate radii: the geometric mean of the smallest and largest."""
        return (self.voxel_scale * self.radius_scale) ** 0.5
