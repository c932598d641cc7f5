"""The height field of a ground that is not level: a slope, a ramp, hills or split levels.

Subtracting it makes the ground flat and keeps verticals vertical.
"""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from scipy import ndimage

from coteach3d.core.runtime.jit import jit_serial

MAX_GRID_SIZE = 512  # columns per axis; a wider scan has wider columns
MIN_POINT_WEIGHT = 0.2  # a sparser point cannot be the ground
MAX_SLOPE = 0.36  # 20°
MAX_STEP = 0.3  # metres between connected columns, however wide they are
MAX_CONVEXITY = 0.17  # relative to the column size
CLEARANCE = 0.25  # metres; this layer above the ground of a column is nearly empty
CHECK_SAMPLE_SIZE = 4096  # points that test a candidate ground
NO_PATCH = -1
# A patch is a connected set of columns whose lowest points are a surface.
CANDIDATE_PATCH_COUNT = 3  # the largest ones, which are tried as the ground
MIN_GROUND_COLUMNS = 8
MIN_RELIEF = 0.15  # metres; a ground whose heights differ by less is level
MAX_BELOW_GROUND_FRACTION = 0.04  # of the points, that may lie over CLEARANCE below the ground
# The ground must have this many times the points on it that the best level floor has, unless
# MIN_TERRACE_COLUMNS of it are not on that floor.
MIN_CONTACT_GAIN = 1.4
CONTACT_DISTANCE = 0.05  # metres
# Another patch is also ground if it continues it, or if it is larger than an object and near it.
MAX_PATCH_OFFSET = 0.15  # metres
MIN_TERRACE_COLUMNS = 130
MAX_TERRACE_OFFSET = 1.5  # metres
# In a sweep, the ground also continues across the gaps between rings.
MAX_GAP_WIDTH = 9.0  # metres
MAX_GAP_SLOPE = 0.1
MAX_GAP_COUNT = 10


@dataclass(frozen=True, slots=True)
class Ground:
    heights: ndarray  # [X, Y] metres, at the centres of the columns
    corner: ndarray  # [2] metres: the least x and y of the grid
    column_size: float  # metres

    def get_heights(self, xy: ndarray) -> ndarray:
        """Interpolate the [N] heights at `xy` [N, 2 or more], in metres."""
        coordinates = (xy[:, :2] - self.corner).T / self.column_size - 0.5
        return ndimage.map_coordinates(self.heights, coordinates, order=1, mode="nearest")


@jit_serial
def _find_lowest_surfaces(
    points: ndarray, weights: ndarray, corner: ndarray, column_size: float, out: ndarray
) -> None:
    """Write to `out` [X, Y], initially inf, the height of each column's lowest surface.

    A column whose lowest points are on a wall or an object keeps inf.
    """
    thickness = min(MAX_SLOPE * column_size, MAX_STEP) + 0.03
    bottoms = out.copy()
    sums = np.zeros((out.shape[0], out.shape[1], 3))  # layer count, layer height, count above
    for has_bottoms in (False, True):
        for index in range(len(points)):
            u = (points[index, 0] - corner[0]) / column_size
            v = (points[index, 1] - corner[1]) / column_size
            if weights[index] > MIN_POINT_WEIGHT and 0 <= u < len(out) and 0 <= v < out.shape[1]:
                x, y, z = int(u), int(v), points[index, 2]
                if not has_bottoms:
                    bottoms[x, y] = min(bottoms[x, y], z)
                elif z < bottoms[x, y] + thickness:
                    sums[x, y, 0] += 1
                    sums[x, y, 1] += z
                elif z < bottoms[x, y] + thickness + CLEARANCE:
                    sums[x, y, 2] += 1
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            if sums[x, y, 0] >= max(3, 4 * sums[x, y, 2]):
                out[x, y] = sums[x, y, 1] / sums[x, y, 0]


@jit_serial
def _clear_rough_columns(heights: ndarray, max_convexity: float) -> None:
    """Set to inf each of `heights` [X, Y] that is over `max_convexity` above a line through it.

    Such a column is the top of a low object, or a step on the way up a larger one.
    """
    original_heights = heights.copy()
    for x in range(1, heights.shape[0] - 1):
        for y in range(1, heights.shape[1] - 1):
            for u, v in ((1, 0), (0, 1), (1, 1), (1, -1)):
                if (
                    original_heights[x, y]
                    > (original_heights[x + u, y + v] + original_heights[x - u, y - v]) / 2
                    + max_convexity
                ):
                    heights[x, y] = np.inf


@jit_serial
def _label_patches(heights: ndarray, column_size: float, out: ndarray) -> None:
    """Write to `out` [X, Y], initially NO_PATCH, each column's patch in `heights` [X, Y].

    Columns up to two apart are connected if the slope between them is gentle.
    """
    x_count, y_count = heights.shape
    stack = np.empty(heights.size, np.int64)
    patch_count = 0
    for seed in range(heights.size):
        seed_x, seed_y = divmod(seed, y_count)
        if out[seed_x, seed_y] != NO_PATCH or heights[seed_x, seed_y] == np.inf:
            continue
        out[seed_x, seed_y] = patch_count
        stack[0], stack_size = seed, 1
        while stack_size:
            stack_size -= 1
            x, y = divmod(stack[stack_size], y_count)
            for u in range(max(x - 2, 0), min(x + 3, x_count)):
                for v in range(max(y - 2, 0), min(y + 3, y_count)):
                    distance = column_size * min(((u - x) ** 2 + (v - y) ** 2) ** 0.5, 1.5)
                    max_step = min(MAX_SLOPE * distance, MAX_STEP)
                    if out[u, v] == NO_PATCH and abs(heights[u, v] - heights[x, y]) < max_step:
                        out[u, v] = patch_count
                        stack[stack_size] = u * y_count + v
                        stack_size += 1
        patch_count += 1


def _measure_relief(heights: ndarray) -> float:
    """Return the range of `heights` [N], without 3% at each end."""
    sorted_heights = np.sort(heights)
    trimmed_count = len(heights) * 3 // 100
    return float(sorted_heights[-1 - trimmed_count] - sorted_heights[trimmed_count])


def _fill_heights(heights: ndarray, ground_mask: ndarray) -> ndarray:
    """Extend `heights` [X, Y] from `ground_mask` to the whole grid, and smooth them."""
    x, y = np.indices(heights.shape)
    basis = np.stack([x, y, np.ones_like(x)], -1).astype(np.float64)
    ground_heights = heights[ground_mask]
    trend = basis @ np.linalg.lstsq(basis[ground_mask], ground_heights)[0]
    if np.std(ground_heights - trend[ground_mask]) > 0.3 * np.std(ground_heights):
        trend[:] = 0  # only a slope of the whole ground continues beyond what was seen
    nearest = ndimage.distance_transform_edt(
        ~ground_mask, return_distances=False, return_indices=True
    )
    residuals = ndimage.median_filter((heights - trend)[tuple(nearest)], 3, mode="nearest")
    return trend + ndimage.uniform_filter(residuals, 3, mode="nearest")


def _select_ground_columns(heights: ndarray, patches: ndarray, patch_index: int) -> ndarray:
    """Return the [X, Y] mask of patch `patch_index`, and of the `patches` that belong with it."""
    surface_mask = patches != NO_PATCH
    offsets = (heights - _fill_heights(heights, patches == patch_index))[surface_mask]
    sizes = np.bincount(patches[surface_mask])
    mean_offsets = np.abs(np.bincount(patches[surface_mask], offsets) / sizes)
    max_offsets = np.where(sizes >= MIN_TERRACE_COLUMNS, MAX_TERRACE_OFFSET, MAX_PATCH_OFFSET)
    return surface_mask & (mean_offsets < max_offsets)[patches]


def _grow_across_gaps(
    heights: ndarray, patches: ndarray, ground_mask: ndarray, column_size: float
) -> ndarray:
    """Add to `ground_mask` [X, Y] the patches that a gentle slope joins to it, nearest first.

    In the distance, each ring of a LiDAR is a patch of its own.
    """
    surface_mask = patches != NO_PATCH
    surface_patches = patches[surface_mask]
    for _ in range(MAX_GAP_COUNT):
        distances, nearest = ndimage.distance_transform_edt(
            ~ground_mask, column_size, return_indices=True
        )
        distances = distances[surface_mask]
        steps = np.abs(heights[surface_mask] - heights[tuple(nearest[:, surface_mask])])
        is_near = distances < MAX_GAP_WIDTH
        is_joined = is_near & (steps < MAX_PATCH_OFFSET + MAX_GAP_SLOPE * distances)
        joined_counts, near_counts = (
            np.bincount(surface_patches, mask) for mask in (is_joined, is_near)
        )
        grown_mask = ground_mask | surface_mask & (2 * joined_counts > near_counts)[patches]
        if np.array_equal(grown_mask, ground_mask):
            break
        ground_mask = grown_mask
    return ground_mask


def _measure_level_contact(heights: ndarray) -> int:
    """Return the maximum count of `heights` [N] within CONTACT_DISTANCE of one height."""
    sorted_heights = np.sort(heights)
    ends = sorted_heights.searchsorted(sorted_heights + 2 * CONTACT_DISTANCE)
    return int((ends - np.arange(len(ends))).max(initial=0))


def _is_level(column_heights: ndarray) -> bool:
    """Return whether `column_heights` [C] are too even for `_is_uneven`, which costs more."""
    level_count = _measure_level_contact(column_heights)
    return _measure_relief(column_heights) < MIN_RELIEF or (
        len(column_heights) < min(MIN_CONTACT_GAIN * level_count, level_count + MIN_TERRACE_COLUMNS)
    )


def _is_uneven(column_heights: ndarray, point_heights: ndarray, clearances: ndarray) -> bool:
    """Return whether a ground with `column_heights` [C] fits much better than a level floor.

    The points at `point_heights` [N] are `clearances` [N] above that ground.
    """
    if _measure_relief(column_heights) < MIN_RELIEF:
        return False
    offsets = np.abs(column_heights - np.median(column_heights))
    contact_count = np.count_nonzero(np.abs(clearances) < CONTACT_DISTANCE)
    level_contact_count = _measure_level_contact(point_heights[clearances < CLEARANCE])
    return bool(
        np.count_nonzero(offsets > MIN_RELIEF) >= MIN_TERRACE_COLUMNS
        or contact_count > MIN_CONTACT_GAIN * level_contact_count
    )


def estimate_ground(
    points: ndarray, weights: ndarray, bounds: ndarray, column_size: float, is_sweep: bool = False
) -> Ground | None:
    """Return the ground of `points` [N, 3] (metres, z up), or None if it is level or not visible.

    `weights` [N] is from `compute_density_weights`. `bounds` [2, 3] holds most of the points.
    """
    extents = (bounds[1] - bounds[0])[:2]
    column_size = max(column_size, 1.2 * float(extents.max()) / MAX_GRID_SIZE)
    corner = (bounds[0, :2] - 0.1 * extents).astype(np.float64)
    heights = np.full((1.2 * extents / column_size).astype(int) + 1, np.inf)
    _find_lowest_surfaces(points, weights, corner, column_size, heights)
    _clear_rough_columns(heights, MAX_CONVEXITY * column_size)
    patches = np.full(heights.shape, NO_PATCH)
    _label_patches(heights, column_size, patches)
    sizes = np.bincount(patches[patches != NO_PATCH])
    terrace_count = np.count_nonzero(sizes >= MIN_TERRACE_COLUMNS)
    for patch_index in np.argsort(-sizes, kind="stable")[:CANDIDATE_PATCH_COUNT].tolist():
        if sizes[patch_index] < MIN_GROUND_COLUMNS:
            break
        if not is_sweep and terrace_count < 2 and _is_level(heights[patches == patch_index]):
            break
        if is_sweep:
            ground_mask = _grow_across_gaps(heights, patches, patches == patch_index, column_size)
        else:
            ground_mask = _select_ground_columns(heights, patches, patch_index)
        ground = Ground(_fill_heights(heights, ground_mask), corner, column_size)
        sample = points[:CHECK_SAMPLE_SIZE]
        clearances = sample[:, 2] - ground.get_heights(sample)
        below_ground_fraction = np.average(
            clearances < -CLEARANCE, weights=weights[:CHECK_SAMPLE_SIZE]
        )
        if below_ground_fraction < MAX_BELOW_GROUND_FRACTION:
            return ground if _is_uneven(heights[ground_mask], sample[:, 2], clearances) else None
    return None
