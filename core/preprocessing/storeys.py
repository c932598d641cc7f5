"""The floors of the upper storeys: large level surfaces with a storey's contents on them."""

import math

from numpy import ndarray

from coteach3d.core.preprocessing.floor import FLOOR_QUANTILE
from coteach3d.core.preprocessing.heights import HeightDistribution, LevelSurface

# Lengths are in metres. Ratios are of point weights.
MIN_STOREY_HEIGHT = 2.1
TYPICAL_STOREY_HEIGHT = 3.0
MIN_SURFACE_RATIO = 0.15  # of a floor to the largest level surface
MIN_FLOOR_RATIO = 0.07  # of a floor to its storey
MIN_SIZE_RATIO = 0.125  # of one storey to another
SURFACE_MARGIN = 0.08  # half the thickness of a noisy surface
# Walls and legs fill the layer up to SEAT_HEIGHT over a floor. Over a ceiling it is empty.
SEAT_HEIGHT = 0.4
MIN_LAYER_HEIGHT = 0.1
MIN_LAYER_RATIO = 0.3  # of the density in that layer to the mean density over the storey
TABLE_HEIGHT = 0.8
MIN_FURNITURE_HEIGHT, MAX_FURNITURE_HEIGHT = 0.25, 1.2
MIN_TALL_RATIO = 0.04  # of the points above TABLE_HEIGHT to their storey


def _score_floor(
    distribution: HeightDistribution,
    surface: LevelSurface,
    next_height: float,
    storey_height: float,
    bottom: float,
) -> float:
    """Return how much `surface` resembles a floor; 0 if it is none.

    The next level surface above is at `next_height`, and the scan starts at `bottom`.
    """
    height, fraction = surface
    layer_top = min(SEAT_HEIGHT, next_height - height - SURFACE_MARGIN)
    if layer_top - SURFACE_MARGIN < MIN_LAYER_HEIGHT:
        return 0.0
    below_slab, below_surface, below_floor, below_layer_top, below_tables, below_ceiling = (
        distribution.get_fraction_below(height + offset)
        for offset in (
            -SEAT_HEIGHT,
            -SURFACE_MARGIN,
            SURFACE_MARGIN,
            layer_top,
            TABLE_HEIGHT,
            storey_height,
        )
    )
    layer_density = (below_layer_top - below_floor) / (layer_top - SURFACE_MARGIN)
    storey_fraction = fraction + below_ceiling - below_floor
    storey_fractions = (
        storey_fraction,
        below_slab * min(TYPICAL_STOREY_HEIGHT / (height - bottom), 1),
    )
    if not (
        layer_density > MIN_LAYER_RATIO * (below_ceiling - below_floor) / storey_height
        and below_ceiling - below_tables > MIN_TALL_RATIO * storey_fraction
        and fraction > MIN_FLOOR_RATIO * storey_fraction
        and min(storey_fractions) > MIN_SIZE_RATIO * max(storey_fractions)
    ):
        return 0.0
    # A ceiling or a table has as many points just under it as over it, and a floor has fewer.
    lower_density = (below_surface - below_slab) / (SEAT_HEIGHT - SURFACE_MARGIN)
    return fraction * (layer_density / (layer_density + lower_density)) ** 3


def find_storey_floors(heights: ndarray, weights: ndarray, scale: float) -> list[float]:
    """Return the heights of the floors above the lowest one, ascending.

    `heights` [N >= 1] is a uniform sample with `weights` [N]. `scale` multiplies MIN_STOREY_HEIGHT.
    """
    storey_height = MIN_STOREY_HEIGHT * scale
    distribution = HeightDistribution(heights, weights)
    floors = [distribution.get_quantile(FLOOR_QUANTILE)]
    surfaces = distribution.find_level_surfaces()
    min_fraction = MIN_SURFACE_RATIO * max((surface.fraction for surface in surfaces), default=0)
    surfaces = [surface for surface in surfaces if surface.fraction > min_fraction]
    next_heights = [*(surface.height for surface in surfaces[1:]), math.inf]
    candidates = [
        (_score_floor(distribution, surface, next_height, storey_height, floors[0]), surface.height)
        for surface, next_height in zip(surfaces, next_heights, strict=False)
        if surface.height > floors[0] + storey_height
    ]
    for score, height in sorted(candidates, reverse=True):
        if score and all(abs(height - floor) > storey_height for floor in floors):
            floors.append(height)
    return sorted(floors[1:])


def align_floors(floors: list[float], scan_floors: list[float]) -> list[float]:
    """Move each of a tile's `floors` down to one of `scan_floors` that is just below it.

    Where a floor is hidden, the tile's largest level surface is a bed or a table.
    """
    aligned_floors = (
        next(
            (
                scan_floor
                for scan_floor in scan_floors
                if MIN_FURNITURE_HEIGHT < height - scan_floor < MAX_FURNITURE_HEIGHT
            ),
            height,
        )
        for height in floors
    )
    return sorted(set(aligned_floors))
