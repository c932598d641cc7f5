"""Point clouds of plain surfaces, in metres with z up, whose geometry is known exactly."""

import numpy as np

POINTS_PER_SQUARE_METRE = 500
NOISE_STD = 0.003  # metres


def sample_rectangle(rng, min_corner, max_corner, density=POINTS_PER_SQUARE_METRE):
    """Return [N, 3] points of a rectangle whose corners [3] are equal on one axis."""
    extents = np.subtract(max_corner, min_corner)
    point_count = round(density * extents[extents > 0].prod())
    xyz = rng.uniform(min_corner, max_corner, (point_count, 3))
    return xyz + rng.normal(0, NOISE_STD, xyz.shape)


def sample_walls(rng, min_corner, max_corner, density=POINTS_PER_SQUARE_METRE):
    """Return [N, 3] points of the four vertical faces of a cuboid."""
    (x0, y0, z0), (x1, y1, z1) = min_corner, max_corner
    return np.concatenate(
        [sample_rectangle(rng, (x, y0, z0), (x, y1, z1), density) for x in (x0, x1)]
        + [sample_rectangle(rng, (x0, y, z0), (x1, y, z1), density) for y in (y0, y1)]
    )


def sample_cuboid(rng, min_corner, max_corner, density=POINTS_PER_SQUARE_METRE):
    """Return [N, 3] points of the top and the sides of a cuboid."""
    top = sample_rectangle(rng, (*min_corner[:2], max_corner[2]), max_corner, density)
    return np.r_[top, sample_walls(rng, min_corner, max_corner, density)]


def sample_cuboid_room(rng, density=POINTS_PER_SQUARE_METRE):
    """Return [N, 3] points of a room of 6 x 4 x 2.5 m with two cuboids, and its floor at z = 0."""
    return np.r_[
        sample_rectangle(rng, (0, 0, 0), (6, 4, 0), density),
        sample_walls(rng, (0, 0, 0), (6, 4, 2.5), density),
        sample_cuboid(rng, (0.3, 0.3, 0), (2.3, 1.7, 0.55), density),
        sample_cuboid(rng, (4.4, 2.8, 0), (5.6, 3.6, 0.8), density),
    ]


def sample_symmetric_room(rng):
    """Return [N, 3] points of a plain room and its copy upside down: z and -z fit equally."""
    xyz = sample_cuboid_room(rng) - (3, 2, 1.25)
    return np.r_[xyz, xyz * (1, -1, -1)]
