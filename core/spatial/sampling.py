"""A uniform sample of a point set, selected by the hash of each point's coordinates."""

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial
from coteach3d.core.spatial.cells import argsort_by_hash, hash_bits

SCAN_SAMPLE_SIZE = 6000
POINTS_PER_SAMPLED_POINT = 64  # a larger scan has a larger sample, to resolve its surfaces
SPREAD_SAMPLE_SIZE = 512


@jit_serial
def _select_points(coordinate_bits: ndarray, max_hash: np.uint64) -> tuple[ndarray, ndarray]:
    """Return the indices and hashes of the rows of `coordinate_bits` [N, 3] up to `max_hash`."""
    indices = np.empty(len(coordinate_bits), np.int32)
    hashes = np.empty(len(coordinate_bits), np.int64)
    selected_count = 0
    for index in range(len(coordinate_bits)):
        x, y, z = coordinate_bits[index, 0], coordinate_bits[index, 1], coordinate_bits[index, 2]
        # Rotations keep the high bits of y and z, the only ones that a round number has.
        y = y << np.uint64(21) | y >> np.uint64(43)
        z = z << np.uint64(42) | z >> np.uint64(22)
        point_hash = hash_bits(x + y + z)
        indices[selected_count] = index
        hashes[selected_count] = point_hash
        selected_count += point_hash <= max_hash
    return indices[:selected_count], hashes[:selected_count]


def sample_points(xyz: ndarray, expected_count: int) -> ndarray:
    """Return about `expected_count` distinct points of `xyz` [N, 3], in a pseudo-random order.

    The result has at least one point, unless `xyz` is empty.
    """
    xyz = np.ascontiguousarray(xyz, np.float64)
    fraction = expected_count / max(len(xyz), 1)
    while True:
        max_hash = np.uint64(min(int(fraction * 2**64), 2**64 - 1))
        indices, hashes = _select_points(xyz.view(np.uint64), max_hash)
        order = argsort_by_hash(hashes)
        order = order[np.diff(hashes[order], prepend=~hashes[order[:1]]) != 0]
        if fraction >= 1 or 4 * len(order) >= expected_count:
            return xyz.take(indices[order], axis=0)
        fraction *= 8  # most points are repeats


def sample_scan(xyz: ndarray) -> ndarray:
    """Return the sample of `xyz` [N, 3] from which its frame and its spread are estimated."""
    return sample_points(xyz, max(SCAN_SAMPLE_SIZE, len(xyz) // POINTS_PER_SAMPLED_POINT))


def measure_spread(sample: ndarray) -> tuple[ndarray, float]:
    """Return the [3] median of `sample` [N >= 1, 3], and the radius that holds 90% of it."""
    coordinates = np.sort(sample[:SPREAD_SAMPLE_SIZE].T)
    center = coordinates[:, coordinates.shape[1] // 2]
    squared_distances = np.sort(np.square(sample[:SPREAD_SAMPLE_SIZE] - center) @ np.ones(3))
    return center, float(np.sqrt(squared_distances[len(squared_distances) * 9 // 10]))
