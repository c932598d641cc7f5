"""The floor of one storey, from points in metres with z up."""

import numpy as np
from numpy import ndarray

from coteach3d.core.preprocessing.heights import BIN_SIZE, HeightDistribution, LevelSurface
from coteach3d.core.preprocessing.hidden_floor import estimate_hidden_depth
from coteach3d.core.runtime.jit import jit_serial
from coteach3d.core.spatial.cells import (
    CellTable,
    compute_cell_keys,
    find_cell,
    group_keys,
)

FLOOR_QUANTILE = 0.0099  # the weight below the floor
FLOOR_TOLERANCE = 0.1  # metres; a point that is not this far below a floor may belong to it
MIN_STRUCTURE_POINTS = 500  # in a smaller sample, a gap or a peak may be chance

# A level surface is the floor, in spite of points below it, if those are its reflections...
MIN_PLANE_FRACTION = 0.012
MAX_REFLECTED_FRACTION = 0.3
MIN_MATCHED_FRACTION = 0.8
MATCH_CELL_SIZE = 0.12
MIN_SEAT_HEIGHT = 0.3
MAX_TABLE_HEIGHT = 1.05
# ...or if they are few, and an empty layer separates them from it.
MAX_DETACHED_FRACTION = 0.06
GAP_HEIGHT = 0.16
MAX_GAP_FRACTION = 0.001
# ...or if they are few beside the surface itself, as from multipath.
MAX_SCATTER_RATIO = 0.25
SURFACE_HALF_THICKNESS = 0.04


def compute_density_weights(densities: ndarray) -> ndarray:
    """Map the point counts `densities` [N] to weights, which are 1 from half their median."""
    half_median = np.sort(densities[:512])[min(len(densities), 512) // 2] / 2
    return np.square(np.minimum(densities / half_median, 1))


@jit_serial
def _count_matches(cells: CellTable, keys: ndarray, other_keys: ndarray) -> int:
    """Count the indices at which `keys` [N] or `other_keys` [N] is in `cells`."""
    match_count = 0
    for index in range(len(keys)):
        match_count += max(find_cell(cells, keys[index]), find_cell(cells, other_keys[index])) >= 0
    return match_count


def _measure_symmetry(cells: CellTable, below_points: ndarray, plane_height: float) -> float:
    """Return the fraction of `below_points` [N, 3] whose mirror images are near `cells`."""
    image_keys = []
    for offset in (-MATCH_CELL_SIZE / 2, MATCH_CELL_SIZE / 2):
        mirrored_points = below_points.copy()
        mirrored_points[:, 2] = 2 * plane_height + offset - mirrored_points[:, 2]
        image_keys.append(compute_cell_keys(mirrored_points, MATCH_CELL_SIZE, MATCH_CELL_SIZE))
    return _count_matches(cells, *image_keys) / len(below_points)


def _find_mirror_plane(
    points: ndarray, distribution: HeightDistribution, surfaces: list[LevelSurface], bottom: float
) -> float | None:
    """Return the height of the first of `surfaces` that has only reflections below it."""
    for height, fraction in surfaces:
        if fraction < MIN_PLANE_FRACTION or height < bottom + 1.5 * FLOOR_TOLERANCE:
            continue
        if distribution.get_fraction_below(height - FLOOR_TOLERANCE) > MAX_REFLECTED_FRACTION:
            break
        cells, _ = group_keys(compute_cell_keys(points, MATCH_CELL_SIZE, MATCH_CELL_SIZE))
        below_points = points.compress(points[:, 2] < height - FLOOR_TOLERANCE, axis=0)
        if _measure_symmetry(cells, below_points, height) < MIN_MATCHED_FRACTION:
            continue
        # A wall is symmetric about every height, also below a table in a scan with no floor.
        is_wall = _measure_symmetry(cells, below_points, height + 0.15) > MIN_MATCHED_FRACTION
        has_furniture = any(
            MIN_SEAT_HEIGHT < other_height - height < MAX_TABLE_HEIGHT
            and other_fraction > MIN_PLANE_FRACTION
            for other_height, other_fraction in surfaces
        )
        if has_furniture or not is_wall:
            return height
    return None


def _find_gap(distribution: HeightDistribution, surfaces: list[LevelSurface]) -> float | None:
    """Return a height that separates a small cluster with no level surface from what is above."""
    fractions = distribution.fractions
    start, end = fractions.searchsorted((FLOOR_QUANTILE, MAX_DETACHED_FRACTION))
    gap_bins = round(GAP_HEIGHT / BIN_SIZE)
    gap_fractions = fractions[start + gap_bins : end + gap_bins] - fractions[start:end]
    if gap_fractions.min(initial=1) > MAX_GAP_FRACTION:
        return None
    edge = start + gap_fractions.argmin()
    gap_height = float(distribution.edges[edge]) + GAP_HEIGHT / 2
    level_fraction = sum(fraction for height, fraction in surfaces if height < gap_height)
    return gap_height if level_fraction < 0.5 * fractions[edge] else None


def _raise_to_surface(
    distribution: HeightDistribution, surfaces: list[LevelSurface], bottom: float
) -> float:
    """Return the underside of the lowest large surface if little is below it, or else `bottom`."""
    for height, fraction in surfaces:
        underside = height - SURFACE_HALF_THICKNESS
        if fraction > MIN_PLANE_FRACTION:
            below_fraction = distribution.get_fraction_below(underside)
            is_floor = below_fraction < min(MAX_SCATTER_RATIO * fraction, MAX_DETACHED_FRACTION)
            return max(underside, bottom) if is_floor else bottom
    return bottom


def estimate_floor(points: ndarray, weights: ndarray) -> float:
    """Return the floor height of the sample `points` [N >= 1, 3], or its bottom if it has none.

    `weights` [N] is from `compute_density_weights`.
    """
    distribution = HeightDistribution(points[:, 2], weights)
    bottom = distribution.get_quantile(FLOOR_QUANTILE)
    if len(points) < MIN_STRUCTURE_POINTS:
        return bottom
    surfaces = distribution.find_level_surfaces()
    plane_height = _find_mirror_plane(points, distribution, surfaces, bottom)
    if plane_height is not None:
        spurious_fraction = distribution.get_fraction_below(plane_height - FLOOR_TOLERANCE)
    elif (gap_height := _find_gap(distribution, surfaces)) is not None:
        spurious_fraction = distribution.get_fraction_below(gap_height)
    else:
        return _raise_to_surface(distribution, surfaces, bottom)
    return distribution.get_quantile(spurious_fraction + FLOOR_QUANTILE * (1 - spurious_fraction))


def move_to_floor(
    points: ndarray,
    sample: ndarray,
    sample_weights: ndarray,
    max_points: int,
    is_sweep: bool,
    is_upper_storey: bool = False,
) -> tuple[ndarray, float]:
    """Return the first `max_points` of `points` [N, 3] with z from the floor, and its height.

    The floor is that of `sample` [K, 3]. Points below it are skipped: a network for rooms has
    seen none, and a few mislead it. In an outdoor sweep they are distant ground, and are kept.
    An upper storey was found by its floor, so that floor is not hidden.
    """
    bottom = floor_height = estimate_floor(sample, sample_weights)
    if len(sample) >= MIN_STRUCTURE_POINTS and not (is_sweep or is_upper_storey):
        floor_height -= estimate_hidden_depth(sample, sample_weights, bottom)
    keep_mask = points[: 2 * max_points, 2] > bottom - FLOOR_TOLERANCE
    if is_sweep or not keep_mask.any():
        keep_mask[:] = True
    kept_points = points.take(np.flatnonzero(keep_mask)[:max_points], axis=0)
    kept_points[:, 2] -= floor_height
    return kept_points, floor_height
