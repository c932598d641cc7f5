"""Sparse grids: packed cell keys, and a hash table from a key to a dense cell index."""

import secrets
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_inline, jit_serial

AXIS_BITS = 21  # per cell coordinate, so that three fit in one int64
AXIS_MASK = (1 << AXIS_BITS) - 1
AXIS_OFFSET = 1 << (AXIS_BITS - 1)  # added to a signed cell coordinate
X_STEP, Y_STEP, Z_STEP = 1 << 2 * AXIS_BITS, 1 << AXIS_BITS, 1  # key increments of one cell
EMPTY_SLOT = -1
SALT = secrets.randbits(62)  # so that no input can be built to collide; it affects no result
INDEX_BITS = 26  # low bits of a sort key, which store an index and so avoid an argsort


class CellTable(NamedTuple):
    """An open-addressing hash table. Cells are numbered in the order of their insertion."""

    slots: ndarray  # [a power of two] int32 cell indices, or EMPTY_SLOT
    keys: ndarray  # [C] int64
    salt: int = SALT  # an argument, since Numba's cache would freeze a global


def make_slots(cell_count: int) -> ndarray:
    """Return empty slots that `cell_count` cells fill to at most a half."""
    return np.full(2 << cell_count.bit_length(), EMPTY_SLOT, np.int32)


@jit_inline
def hash_bits(bits: np.uint64) -> np.uint64:
    """Hash `bits` bijectively: each round is an odd multiplication and an xor-shift."""
    for _ in range(3):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    return bits


@jit_inline
def get_first_slot(slots: ndarray, salt: int, key: int) -> np.uint64:
    """Return the index of the slot at which the search for `key` starts."""
    bits = np.uint64(key ^ salt) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return bits >> np.uint64(34) & np.uint64(len(slots) - 1)


@jit_inline
def find_slot(slots: ndarray, keys: ndarray, salt: int, key: int) -> np.uint64:
    """Return the index of the slot that holds `key`, or of the empty slot where it belongs."""
    mask = np.uint64(len(slots) - 1)
    slot = get_first_slot(slots, salt, key)
    while slots[slot] != EMPTY_SLOT and keys[np.uint32(slots[slot])] != key:
        slot = slot + np.uint64(1) & mask
    return slot


@jit_inline
def find_cell(table: CellTable, key: int) -> int:
    """Return the index of the cell with `key`, or EMPTY_SLOT."""
    return table.slots[find_slot(table.slots, table.keys, table.salt, key)]


@jit_serial
def insert_keys(slots: ndarray, keys: ndarray, salt: int, new_keys: ndarray) -> tuple[ndarray, int]:
    """Fill an empty table with `new_keys` [N]. Return their [N] cell indices and the cell count."""
    cell_indices = np.empty(len(new_keys), np.int32)
    cell_count = 0
    for index in range(len(new_keys)):
        slot = find_slot(slots, keys, salt, new_keys[index])
        if slots[slot] == EMPTY_SLOT:
            slots[slot] = cell_count
            keys[cell_count] = new_keys[index]
            cell_count += 1
        cell_indices[index] = slots[slot]
    return cell_indices, cell_count


def group_keys(keys: ndarray) -> tuple[CellTable, ndarray]:
    """Return the table of the distinct `keys` [N], and the [N] cell index of each."""
    slots, distinct_keys = make_slots(len(keys)), np.empty_like(keys)
    cell_indices, cell_count = insert_keys(slots, distinct_keys, SALT, keys)
    return CellTable(slots, distinct_keys[:cell_count]), cell_indices


@jit_serial
def compute_cell_keys(points: ndarray, cell_size: float, cell_height: float) -> ndarray:
    """Return the [N] keys of `points` [N, 3]. An infinite `cell_height` makes cells columns."""
    keys = np.zeros(len(points), np.int64)
    for axis in range(3):
        scale = 1 / (cell_height if axis == 2 else cell_size)
        for index in range(len(points)):
            coordinate = min(max(points[index, axis] * scale + AXIS_OFFSET, 1.0), AXIS_MASK - 1.0)
            keys[index] = keys[index] << AXIS_BITS | np.int64(coordinate)
    return keys


def coarsen_keys(keys: ndarray, level_count: int, make_columns: bool = False) -> ndarray:
    """Return the keys of the cells, 2 ** `level_count` times as wide, that contain `keys` [N]."""
    axis_mask = AXIS_MASK >> level_count
    coarse_keys = keys >> level_count
    coarse_keys &= axis_mask * (X_STEP + Y_STEP + Z_STEP * (not make_columns))
    return coarse_keys


@jit_serial
def sum_by_cell(cell_indices: ndarray, counts: ndarray, cell_count: int) -> ndarray:
    """Return the [cell_count] sums of `counts` [N]. Unlike np.bincount, it copies no input."""
    sums = np.zeros(cell_count, np.int32)
    for index in range(len(counts)):
        sums[cell_indices[index]] += counts[index]
    return sums


@jit_serial
def _pack_sort_keys(keys: ndarray) -> ndarray:
    sort_keys = np.empty(len(keys), np.uint64)
    index_bits = np.uint64(INDEX_BITS)
    for index in range(len(keys)):
        key_hash = hash_bits(np.uint64(keys[index])) >> index_bits
        sort_keys[index] = key_hash << index_bits | np.uint64(index)
    return sort_keys


@jit_serial
def _unpack_order(sort_keys: ndarray, keys: ndarray) -> ndarray:
    """Return the indices in the sorted `sort_keys`. Equal truncated hashes are ordered by key."""
    order = np.empty(len(keys), np.int32)
    index_bits = np.uint64(INDEX_BITS)
    for rank in range(len(keys)):
        key_hash = sort_keys[rank] >> index_bits
        index = np.int32(sort_keys[rank] ^ key_hash << index_bits)
        position = rank
        while (
            position
            and sort_keys[position - 1] >> index_bits == key_hash
            and keys[order[position - 1]] > keys[index]
        ):
            order[position] = order[position - 1]
            position -= 1
        order[position] = index
    return order


def argsort_by_hash(keys: ndarray) -> ndarray:
    """Return the [N] indices that put the int64 `keys` in a fixed pseudo-random order."""
    sort_keys = _pack_sort_keys(keys)
    sort_keys.sort()
    return _unpack_order(sort_keys, keys)
