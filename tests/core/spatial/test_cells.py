"""Cell keys, the hash table and the hash order, against NumPy references."""

import math

import numpy as np
import pytest

from coteach3d.core.spatial import cells

HASH_MULTIPLIER = 0x9E3779B97F4A7C15
HASH_ROUND_COUNT = 3


def compute_hashes(keys):
    bits = keys.view(np.uint64)
    for _ in range(HASH_ROUND_COUNT):
        bits = bits * np.uint64(HASH_MULTIPLIER)
        bits ^= bits >> np.uint64(29)
    return bits


def invert_hashes(bits):
    for _ in range(HASH_ROUND_COUNT):
        bits = bits ^ bits >> np.uint64(29) ^ bits >> np.uint64(58)
        bits *= np.uint64(pow(HASH_MULTIPLIER, -1, 2**64))
    return bits.view(np.int64)


def pack_cells(coordinates):
    return (coordinates + cells.AXIS_OFFSET) @ (cells.X_STEP, cells.Y_STEP, cells.Z_STEP)


@pytest.mark.parametrize("key_count", [0, 1, 2, 255, 256, 5000])
def test_group_keys_numbers_distinct_keys_in_insertion_order(key_count):
    rng = np.random.default_rng(key_count)
    keys = rng.integers(1 + key_count // 2, size=key_count) * cells.X_STEP
    table, cell_indices = cells.group_keys(keys)
    assert table.keys.tolist() == list(dict.fromkeys(keys.tolist()))
    np.testing.assert_array_equal(table.keys[cell_indices], keys)


def test_find_cell_returns_index_or_empty_slot():
    keys = np.random.default_rng(0).permutation(600)
    table, _ = cells.group_keys(keys[:300])
    cell_indices = [cells.find_cell(table, key) for key in keys]
    assert cell_indices == [*range(300), *[cells.EMPTY_SLOT] * 300]


@pytest.mark.parametrize("cell_height", [0.25, 2.0, math.inf])
def test_compute_cell_keys_matches_floor_division(cell_height):
    points = np.random.default_rng(0).uniform(-50, 50, (2000, 3))
    expected = pack_cells(np.floor(points / (0.25, 0.25, cell_height)).astype(np.int64))
    np.testing.assert_array_equal(cells.compute_cell_keys(points, 0.25, cell_height), expected)


def test_compute_cell_keys_clamps_each_axis_separately():
    points = np.array([[0.5, 1e12, 2.5], [0.5, -1e12, 2.5]])
    expected = pack_cells(np.array([[0, cells.AXIS_OFFSET - 2, 2], [0, 1 - cells.AXIS_OFFSET, 2]]))
    np.testing.assert_array_equal(cells.compute_cell_keys(points, 1.0, 1.0), expected)


@pytest.mark.parametrize("make_columns", [False, True])
@pytest.mark.parametrize("level_count", [0, 1, 4])
def test_coarsen_keys_shifts_each_coordinate(level_count, make_columns):
    coordinates = np.random.default_rng(0).integers(-5000, 5000, (2000, 3))
    coarse_coordinates = coordinates + cells.AXIS_OFFSET >> level_count
    expected = coarse_coordinates @ (cells.X_STEP, cells.Y_STEP, int(not make_columns))
    coarse_keys = cells.coarsen_keys(pack_cells(coordinates), level_count, make_columns)
    np.testing.assert_array_equal(coarse_keys, expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("prefix_count", [1, 40, 100_000])
def test_argsort_by_hash_orders_colliding_truncated_hashes_by_key(prefix_count, seed):
    """The hashes of the 1,000 keys have at most `prefix_count` distinct truncations."""
    rng = np.random.default_rng(seed)
    index_bits = np.uint64(cells.INDEX_BITS)
    prefixes = rng.choice(rng.integers(2**64, size=prefix_count, dtype=np.uint64), 1000)
    prefixes >>= index_bits
    suffixes = rng.choice(1 << cells.INDEX_BITS, 1000, replace=False).astype(np.uint64)
    keys = invert_hashes(prefixes << index_bits | suffixes)
    np.testing.assert_array_equal(compute_hashes(keys) >> index_bits, prefixes)
    np.testing.assert_array_equal(cells.argsort_by_hash(keys), np.lexsort((keys, prefixes)))


def test_argsort_by_hash_makes_each_prefix_a_uniform_sample_of_a_grid():
    coordinates = np.indices((40, 40, 40)).reshape(3, -1).T
    sample = coordinates[cells.argsort_by_hash(pack_cells(coordinates))[:6400]]
    block_counts = np.bincount(sample // 10 @ (16, 4, 1), minlength=64)
    assert np.abs(block_counts - 100).max() < 40  # four standard deviations
