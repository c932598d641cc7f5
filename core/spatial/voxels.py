"""Averaging of points in voxels. Sums are integers, so the order of the points has no effect."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial
from coteach3d.core.runtime.memory import require_memory
from coteach3d.core.spatial.cells import (
    AXIS_BITS,
    AXIS_MASK,
    AXIS_OFFSET,
    EMPTY_SLOT,
    SALT,
    find_slot,
    get_first_slot,
    insert_keys,
    make_slots,
)

FRACTION_BITS = 20  # of a fixed-point coordinate in voxels
FRACTION_MASK = (1 << FRACTION_BITS) - 1
MAX_COORDINATE = AXIS_OFFSET - 64.0  # voxels; it leaves room for the keys of neighbours
# Adding this leaves the offset fixed-point coordinate in the low bits of a float64. Unlike a cast,
# that vectorises with AVX2.
FIXED_POINT_OFFSET = 2.0 ** (52 - FRACTION_BITS) + AXIS_OFFSET
INITIAL_CAPACITY = (1 << 16) - 1  # voxels; the table then fits a processor's cache
GROWTH_FACTOR = 4
BYTES_PER_TABLE_ROW = 72  # its key, sums, slots and centroid
CHUNK_SIZE = 256  # points per step; one loop for each stage lets their memory reads overlap


class Voxels(NamedTuple):
    """V occupied voxels, in no particular order."""

    keys: ndarray  # [V] int64, as in `cells`
    centroids: ndarray  # [V, 3] float32, in voxels from the grid's origin
    point_counts: ndarray  # [V] int32


@jit_serial
def _accumulate_points(
    xyz: ndarray,  # [N, 3]
    voxels_from_scan: ndarray,  # [3, 4]
    slots: ndarray,
    keys: ndarray,  # [capacity]
    salt: int,
    sums: ndarray,  # [capacity, 4] the point count, and the sums of the offsets inside the voxel
    voxel_count: int,
) -> tuple[int, int]:
    """Add points until the table is full. Return the counts of points read and of voxels."""
    shifted_values = np.empty((3, CHUNK_SIZE))
    fixed_point = shifted_values.view(np.int64)
    chunk_keys = np.empty(CHUNK_SIZE, np.int64)
    voxel_indices = np.empty(CHUNK_SIZE, np.int32)
    for start in range(0, len(xyz), CHUNK_SIZE):
        chunk = xyz[start : start + CHUNK_SIZE].ravel()
        point_count = len(chunk) // 3
        if voxel_count + point_count > len(keys):
            return start, voxel_count
        for axis in range(3):
            a, b, c, offset = voxels_from_scan[axis]
            for index in range(point_count):
                value = a * chunk[3 * index] + b * chunk[3 * index + 1] + c * chunk[3 * index + 2]
                value = min(max(value + offset, -MAX_COORDINATE), MAX_COORDINATE)
                shifted_values[axis, index] = value + FIXED_POINT_OFFSET
        for index in range(point_count):
            key = 0
            for axis in range(3):
                key = key << AXIS_BITS | fixed_point[axis, index] >> FRACTION_BITS & AXIS_MASK
            chunk_keys[index] = key
        for index in range(point_count):
            voxel_indices[index] = slots[get_first_slot(slots, salt, chunk_keys[index])]
        first_new_index = voxel_count
        for index in range(point_count):
            voxel_index, key = voxel_indices[index], chunk_keys[index]
            if voxel_index == EMPTY_SLOT or keys[np.uint32(voxel_index)] != key:
                slot = find_slot(slots, keys, salt, key)
                if slots[slot] == EMPTY_SLOT:
                    slots[slot] = voxel_count
                    keys[voxel_count] = key
                    voxel_count += 1
                voxel_indices[index] = slots[slot]
        sums[first_new_index:voxel_count] = 0
        for index in range(point_count):
            row = np.uint32(voxel_indices[index])
            sums[row, 0] += 1
            for axis in range(3):
                sums[row, axis + 1] += fixed_point[axis, index] & FRACTION_MASK
    return len(xyz), voxel_count


@jit_serial
def _compute_centroids(keys: ndarray, sums: ndarray) -> ndarray:
    centroids = np.empty((len(keys), 3), np.float32)
    for index in range(len(keys)):
        weight = 1 / (sums[index, 0] << FRACTION_BITS)
        for axis in range(3):
            corner = (keys[index] >> (2 - axis) * AXIS_BITS & AXIS_MASK) - AXIS_OFFSET
            centroids[index, axis] = corner + sums[index, axis + 1] * weight
    return centroids


def average_points(xyz: ndarray, voxels_from_scan: ndarray) -> Voxels:
    """Group `xyz` [N, 3] float64 by the unit cubes that `voxels_from_scan` [3, 4] maps them to.

    A coordinate beyond about a million voxels is clamped.
    """
    # Pages that are never written take no memory, so only the slots have to grow.
    keys, sums = np.empty(len(xyz), np.int64), np.empty((len(xyz), 4), np.int64)
    capacity = min(INITIAL_CAPACITY, len(xyz))
    voxel_count = 0
    input_bytes = xyz.nbytes
    while len(xyz):
        require_memory(input_bytes + BYTES_PER_TABLE_ROW * capacity)
        slots = make_slots(capacity)
        insert_keys(slots, keys, SALT, keys[:voxel_count])
        read_count, voxel_count = _accumulate_points(
            xyz, voxels_from_scan, slots, keys[:capacity], SALT, sums, voxel_count
        )
        xyz = xyz[read_count:]
        capacity = min(GROWTH_FACTOR * (capacity + 1) - 1, voxel_count + len(xyz))
    keys, sums = keys[:voxel_count], sums[:voxel_count]
    return Voxels(keys, _compute_centroids(keys, sums), sums[:, 0].astype(np.int32))
