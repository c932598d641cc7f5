"""The position and heading of the voxel grid, taken from the moments of the points.

Moments move with the scan, so a translated or rotated scan gives the same network input.
"""

import cmath

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_inline, jit_serial
from coteach3d.core.spatial.sampling import measure_spread

RADIUS_FACTOR = 8  # points beyond this multiple of the scan's spread are ignored
MIN_DISTANCE, MAX_DISTANCE = 0.001, 10_000.0  # metres; limits on that multiple
# Adding this to a term within ±1 leaves a multiple of 2 ** -36 in the low bits of a float64.
# Integer sums of those bits are exact in any order, and 2 ** 26 of them fit an int64.
ROUNDING_OFFSET = 1.5 * 2**16
ROUNDING_OFFSET_BITS = int(np.float64(ROUNDING_OFFSET).view(np.int64))


@jit_inline
def _to_fixed_point(term: float) -> int:
    """Round `term` to an integer count of 2 ** -36. Unlike a cast, this vectorises with AVX2."""
    return np.int64(np.float64(term + ROUNDING_OFFSET).view(np.int64)) - ROUNDING_OFFSET_BITS  # type: ignore[return-value]


@jit_serial
def _sum_moments(coordinates: ndarray, center: ndarray, transform: ndarray) -> tuple[int, ...]:
    """Return 9 integer sums over the points that `transform` [3, 3] maps inside the unit ball.

    `coordinates` is [3 N]. With w = x + iy, the sums are of 1, z, w, w², |w|² and |w|² w; a
    complex sum has two entries.
    """
    count_sum = x_sum = y_sum = z_sum = square_x = square_y = norm_sum = cube_x = cube_y = 0
    center_x, center_y, center_z = center
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = transform
    for index in range(len(coordinates) // 3):
        a = coordinates[3 * index] - center_x
        b = coordinates[3 * index + 1] - center_y
        c = coordinates[3 * index + 2] - center_z
        x, y, z = xx * a + xy * b + xz * c, yx * a + yy * b + yz * c, zx * a + zy * b + zz * c
        squared_norm = x * x + y * y
        weight = 1.0 if squared_norm + z * z < 1 else 0.0
        x, y, z, squared_norm = weight * x, weight * y, weight * z, weight * squared_norm
        count_sum += _to_fixed_point(weight)
        x_sum += _to_fixed_point(x)
        y_sum += _to_fixed_point(y)
        z_sum += _to_fixed_point(z)
        square_x += _to_fixed_point(x * x - y * y)
        square_y += _to_fixed_point(2 * x * y)
        norm_sum += _to_fixed_point(squared_norm)
        cube_x += _to_fixed_point(squared_norm * x)
        cube_y += _to_fixed_point(squared_norm * y)
    return count_sum, z_sum, x_sum, y_sum, square_x, square_y, norm_sum, cube_x, cube_y


def compute_anchor(
    xyz: ndarray, sample: ndarray, canonical_from_scan: ndarray
) -> tuple[ndarray, float]:
    """Return the centroid [3] of `xyz` [N, 3] in the canonical frame, and its heading in radians.

    `sample` is `sample_scan(xyz)`. The heading is the direction of the horizontal skewness.
    """
    center, radius = measure_spread(sample)
    radius *= float(np.linalg.norm(canonical_from_scan[0]))
    max_distance = min(max(RADIUS_FACTOR * radius, MIN_DISTANCE), MAX_DISTANCE)
    sums = _sum_moments(xyz.ravel(), center, canonical_from_scan / max_distance)
    _, z, x, y, square_x, square_y, squared_norm, cube_x, cube_y = (
        total / max(sums[0], 1) for total in sums
    )
    mean, square, cube = complex(x, y), complex(square_x, square_y), complex(cube_x, cube_y)
    skewness = cube - 2 * mean * squared_norm - mean.conjugate() * (square - 2 * mean * mean)
    return canonical_from_scan @ center + np.multiply((x, y, z), max_distance), cmath.phase(
        skewness
    )
