"""Exact farthest point sampling that selects many points per round.

A point's `min_distance` is its squared distance to the nearest sample so far. Points are ranked by
descending `min_distance`, then by ascending index. If p is not within the `min_distance` of any
point that outranks it, no earlier sample can lower p's `min_distance`, and sequential sampling
selects p at exactly that value. Each round therefore tests the top-ranked point (the candidate) of
every spatial bucket, and selects all that pass. Sorting the samples by rank gives the sequential
order. The round count is fixed; `_finish_sampling_kernel` selects any remainder.

`sorted_points` is [B, 4, buckets * BUCKET_SIZE]: x, y, z and `min_distance`. `candidates` and
`round_samples` are [B, 4, buckets]. `bounds` is [B, 8, buckets]: each bucket's minimum corner in
rows 0 to 2, and its maximum corner in rows 4 to 6.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.launch import launch_kernel
from coteach3d.core.ops.gpu.points import compute_squared_norm, load_points

BUCKET_SIZE = tl.constexpr(128)  # points
INT32_MAX = tl.constexpr(0x7FFFFFFF)
SENTINEL_COORDINATE = tl.constexpr(1e18)  # metres


@triton.jit
def _spread_bits(coordinate: tl.tensor, low: tl.tensor, cells_per_metre: tl.tensor) -> tl.tensor:
    """Quantise `coordinate` to 5 bits, and space them 3 bits apart for a Morton code."""
    cell = tl.minimum(tl.maximum((coordinate - low) * cells_per_metre, 0.0), 31.0).to(tl.int32)
    cell = (cell | cell << 8) & 0x100F
    cell = (cell | cell << 4) & 0x10C3
    return (cell | cell << 2) & 0x1249


@triton.jit
def _morton_codes_kernel(
    xyz: tl.tensor, codes: tl.tensor, point_count: int, BLOCK_SIZE: tl.constexpr
) -> None:
    """Compute `codes` on a 32^3 grid fitted to a subsample. A poor fit affects only speed."""
    batch_offset = tl.program_id(1).to(tl.int64) * point_count
    lane = tl.arange(0, BLOCK_SIZE)
    x, y, z = load_points(
        xyz, batch_offset + lane.to(tl.int64) * point_count // BLOCK_SIZE, lane >= 0
    )
    low_x, low_y, low_z = tl.min(x), tl.min(y), tl.min(z)
    extent = tl.maximum(tl.maximum(tl.max(x) - low_x, tl.max(y) - low_y), tl.max(z) - low_z)
    scale = 32 / tl.maximum(extent, 1e-9)
    index = tl.program_id(0) * BLOCK_SIZE + lane
    x, y, z = load_points(xyz, batch_offset + index, index < point_count)
    code = _spread_bits(x, low_x, scale) | _spread_bits(y, low_y, scale) << 1
    tl.store(
        codes + batch_offset + index, code | _spread_bits(z, low_z, scale) << 2, index < point_count
    )


@triton.jit
def _load_xyz(pointer: tl.tensor, stride: tl.tensor) -> tl.tuple:
    return tl.load(pointer), tl.load(pointer + stride), tl.load(pointer + 2 * stride)


@triton.jit
def _store_xyz(
    pointer: tl.tensor, stride: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor
) -> None:
    tl.store(pointer, x)
    tl.store(pointer + stride, y)
    tl.store(pointer + 2 * stride, z)


@triton.jit
def _make_rank_key(min_distance: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return an int64 that orders points by `min_distance`, then by descending `index`."""
    return (min_distance.to(tl.int32, bitcast=True).to(tl.int64) << 32) + (index ^ INT32_MAX)


@triton.jit
def _compute_bounds_distance(
    bounds: tl.tensor, bucket_count: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor
) -> tl.tensor:
    """Return the squared distance to `bounds`: a lower bound for its points, even with rounding."""
    low_x, low_y, low_z = _load_xyz(bounds, bucket_count)
    high_x, high_y, high_z = _load_xyz(bounds + 4 * bucket_count, bucket_count)
    dx = tl.maximum(tl.maximum(low_x - x, x - high_x), 0.0)
    dy = tl.maximum(tl.maximum(low_y - y, y - high_y), 0.0)
    return compute_squared_norm(dx, dy, tl.maximum(tl.maximum(low_z - z, z - high_z), 0.0))


@triton.jit
def _update_bucket(
    state: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    min_distance: tl.tensor,
    index: tl.tensor,
) -> None:
    """Store `min_distance` for this program's bucket, and its farthest point as the candidate."""
    sorted_points, _, _, candidates, candidate_indices = state
    batch_index = tl.program_id(1).to(tl.int64)
    bucket_index = tl.program_id(0)
    bucket_count = tl.num_programs(0)
    tl.store(
        sorted_points
        + ((batch_index * 4 + 3) * bucket_count + bucket_index) * BUCKET_SIZE
        + tl.arange(0, BUCKET_SIZE),
        min_distance,
    )
    distance_bits = min_distance.to(tl.int32, bitcast=True)
    max_bits = tl.max(distance_bits)
    farthest_index = tl.min(tl.where(distance_bits == max_bits, index, INT32_MAX))
    is_farthest = index == farthest_index
    candidate_pointers = candidates + batch_index * 4 * bucket_count + bucket_index + 0 * index
    tl.store(candidate_pointers, x, is_farthest)
    tl.store(candidate_pointers + bucket_count, y, is_farthest)
    tl.store(candidate_pointers + 2 * bucket_count, z, is_farthest)
    tl.store(candidate_pointers + 3 * bucket_count, min_distance, is_farthest)
    tl.store(candidate_indices + batch_index * bucket_count + bucket_index, farthest_index)


@triton.jit
def _load_sorted_points(
    state: tl.tuple, batch_index: tl.tensor, padded_count: tl.tensor, sorted_index: tl.tensor
) -> tl.tuple:
    pointers = state[0] + batch_index * 4 * padded_count + sorted_index
    x, y, z = _load_xyz(pointers, padded_count)
    min_distance = tl.load(pointers + 3 * padded_count)
    return x, y, z, min_distance, tl.load(state[1] + batch_index * padded_count + sorted_index)


@triton.jit
def _initialise_buckets_kernel(
    xyz: tl.tensor, order: tl.tensor, state: tl.tuple, point_count: int
) -> None:
    """Copy `xyz` into buckets in Morton `order`, with point 0 as the first sample."""
    sorted_points, indices, bounds, _, _ = state
    batch_index = tl.program_id(1).to(tl.int64)
    bucket_index = tl.program_id(0)
    bucket_count = tl.num_programs(0)
    sorted_index = bucket_index * BUCKET_SIZE + tl.arange(0, BUCKET_SIZE)
    padded_count = bucket_count * BUCKET_SIZE
    point_index = tl.load(
        order + batch_index * point_count + tl.minimum(sorted_index, point_count - 1)
    )
    x, y, z = load_points(xyz, batch_index * point_count + point_index, sorted_index >= 0)
    fx, fy, fz = _load_xyz(xyz + batch_index * point_count * 3, 1)
    min_distance = tl.where(
        sorted_index < point_count, compute_squared_norm(x - fx, y - fy, z - fz), 0.0
    )
    index = tl.where(sorted_index < point_count, point_index.to(tl.int32), sorted_index)
    _store_xyz(sorted_points + batch_index * 4 * padded_count + sorted_index, padded_count, x, y, z)
    tl.store(indices + batch_index * padded_count + sorted_index, index)
    bounds += batch_index * 8 * bucket_count + bucket_index
    _store_xyz(bounds, bucket_count, tl.min(x), tl.min(y), tl.min(z))
    _store_xyz(bounds + 4 * bucket_count, bucket_count, tl.max(x), tl.max(y), tl.max(z))
    _update_bucket(state, x, y, z, min_distance, index)


@triton.jit
def _select_candidates_kernel(
    round_samples: tl.tensor,
    sample_keys: tl.tensor,
    selected_counts: tl.tensor,
    state: tl.tuple,
    BLOCK_BUCKETS: tl.constexpr,
) -> None:
    """Select this bucket's candidate, unless a point that outranks it can lower its distance."""
    _, _, bounds, candidates, candidate_indices = state
    batch_index = tl.program_id(1).to(tl.int64)
    bucket_index = tl.program_id(0)
    bucket_count = tl.num_programs(0)
    candidates += batch_index * 4 * bucket_count
    px, py, pz = _load_xyz(candidates + bucket_index, bucket_count)
    candidate_distance = tl.load(candidates + 3 * bucket_count + bucket_index)
    candidate_key = _make_rank_key(
        candidate_distance, tl.load(candidate_indices + batch_index * bucket_count + bucket_index)
    )

    other_bucket = tl.minimum(tl.arange(0, BLOCK_BUCKETS), bucket_count - 1)
    ox, oy, oz = _load_xyz(candidates + other_bucket, bucket_count)
    max_distance = tl.load(candidates + 3 * bucket_count + other_bucket)
    other_index = tl.load(candidate_indices + batch_index * bucket_count + other_bucket)
    outranks_mask = _make_rank_key(max_distance, other_index) > candidate_key
    other_bounds = bounds + batch_index * 8 * bucket_count + other_bucket
    bounds_distance = _compute_bounds_distance(other_bounds, bucket_count, px, py, pz)
    near_mask = outranks_mask & (bounds_distance < max_distance)
    # A search_bucket of -1 means rejected. Most rejections come from another candidate.
    blocked_by_candidate = outranks_mask & (
        compute_squared_norm(ox - px, oy - py, oz - pz) < max_distance
    )
    search_bucket = tl.min(
        tl.where(blocked_by_candidate, -1, tl.where(near_mask, other_bucket, INT32_MAX))
    )
    search_bucket = tl.where(candidate_distance > 0, search_bucket, -1)
    while (search_bucket >= 0) & (search_bucket < INT32_MAX):
        sorted_index = search_bucket * BUCKET_SIZE + tl.arange(0, BUCKET_SIZE)
        x, y, z, min_distance, index = _load_sorted_points(
            state, batch_index, bucket_count * BUCKET_SIZE, sorted_index
        )
        blocking_mask = (_make_rank_key(min_distance, index) > candidate_key) & (
            compute_squared_norm(x - px, y - py, z - pz) < min_distance
        )
        next_bucket = tl.min(
            tl.where(near_mask & (other_bucket > search_bucket), other_bucket, INT32_MAX)
        )
        search_bucket = tl.min(tl.where(blocking_mask, -1, next_bucket))
    _store_xyz(
        round_samples + batch_index * 4 * bucket_count + bucket_index,
        bucket_count,
        tl.where(search_bucket < 0, SENTINEL_COORDINATE, px),
        py,
        pz,
    )
    if search_bucket >= 0:
        output_index = tl.atomic_add(selected_counts + batch_index, 1, sem="relaxed")
        tl.store(
            sample_keys + batch_index * bucket_count * BUCKET_SIZE + output_index, candidate_key
        )


@triton.jit
def _update_distances_kernel(
    round_samples: tl.tensor, state: tl.tuple, BLOCK_BUCKETS: tl.constexpr
) -> None:
    """Lower this bucket's distances for the `round_samples` that are near its bounds."""
    _, _, bounds, candidates, _ = state
    batch_index = tl.program_id(1).to(tl.int64)
    bucket_index = tl.program_id(0)
    bucket_count = tl.num_programs(0)
    sorted_index = bucket_index * BUCKET_SIZE + tl.arange(0, BUCKET_SIZE)
    x, y, z, min_distance, index = _load_sorted_points(
        state, batch_index, bucket_count * BUCKET_SIZE, sorted_index
    )
    round_samples += batch_index * 4 * bucket_count
    other_bucket = tl.minimum(tl.arange(0, BLOCK_BUCKETS), bucket_count - 1)
    px, py, pz = _load_xyz(round_samples + other_bucket, bucket_count)
    max_distance = tl.load(candidates + (batch_index * 4 + 3) * bucket_count + bucket_index)
    bucket_bounds = bounds + batch_index * 8 * bucket_count + bucket_index
    near_mask = _compute_bounds_distance(bucket_bounds, bucket_count, px, py, pz) < max_distance
    sample_bucket = tl.min(tl.where(near_mask, other_bucket, INT32_MAX))
    if sample_bucket < INT32_MAX:
        while sample_bucket < INT32_MAX:
            cx, cy, cz = _load_xyz(round_samples + sample_bucket, bucket_count)
            sample_bucket = tl.min(
                tl.where(near_mask & (other_bucket > sample_bucket), other_bucket, INT32_MAX)
            )
            min_distance = tl.minimum(min_distance, compute_squared_norm(x - cx, y - cy, z - cz))
        _update_bucket(state, x, y, z, min_distance, index)


@triton.jit
def _finish_sampling_kernel(
    xyz: tl.tensor,
    sample_keys: tl.tensor,
    selected_counts: tl.tensor,
    state: tl.tuple,
    point_count: int,
    padded_count: int,
    required_count: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Sample sequentially until `required_count` samples outrank every remaining point."""
    batch_index = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK_SIZE)
    sample_keys += batch_index * padded_count
    selected_count = tl.load(selected_counts + batch_index)
    last_index = tl.full((), 0, tl.int32)
    while last_index >= 0:
        cx, cy, cz = _load_xyz(xyz + (batch_index * point_count + last_index) * 3, 1)
        keys = tl.zeros((BLOCK_SIZE,), tl.int64)
        for start in range(0, padded_count, BLOCK_SIZE):
            sorted_index = tl.minimum(start + lane, padded_count - 1)
            x, y, z, min_distance, index = _load_sorted_points(
                state, batch_index, padded_count, sorted_index
            )
            min_distance = tl.minimum(min_distance, compute_squared_norm(x - cx, y - cy, z - cz))
            tl.store(state[0] + (batch_index * 4 + 3) * padded_count + sorted_index, min_distance)
            keys = tl.maximum(keys, _make_rank_key(min_distance, index))
        max_key = tl.max(keys)
        outranking_counts = tl.zeros((BLOCK_SIZE,), tl.int32)
        for start in range(0, selected_count, BLOCK_SIZE):
            outranking_counts += (
                tl.load(sample_keys + start + lane, start + lane < selected_count, 0) > max_key
            ).to(tl.int32)
        needs_sample = (
            (tl.sum(outranking_counts) < required_count)
            & (max_key > INT32_MAX)
            & (selected_count < padded_count)
        )
        tl.store(sample_keys + selected_count, max_key, needs_sample)
        selected_count += needs_sample.to(tl.int32)
        last_index = tl.where(needs_sample, (~max_key & INT32_MAX).to(tl.int32), -1)
        tl.debug_barrier()
    tl.store(selected_counts + batch_index, selected_count)


@triton.jit
def _sort_samples_kernel(
    sample_keys: tl.tensor,
    selected_counts: tl.tensor,
    sample_indices: tl.tensor,
    padded_count: int,
    sample_count: int,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write `sample_indices` [B, K] from column 1 on, in descending order of `sample_keys`."""
    batch_index = tl.program_id(1).to(tl.int64)
    sample_keys += batch_index * padded_count
    selected_count = tl.load(selected_counts + batch_index)
    for first_key in range(
        tl.program_id(0) * BLOCK_SAMPLES, selected_count, tl.num_programs(0) * BLOCK_SAMPLES
    ):
        key_index = first_key + tl.arange(0, BLOCK_SAMPLES)[:, None]
        key = tl.load(sample_keys + key_index, key_index < selected_count, 0)
        outranking_counts = tl.zeros((BLOCK_SAMPLES, BLOCK_SIZE), tl.int32)
        for start in range(0, selected_count, BLOCK_SIZE):
            other_index = start + tl.arange(0, BLOCK_SIZE)[None, :]
            outranking_counts += (
                tl.load(sample_keys + other_index, other_index < selected_count, 0) > key
            ).to(tl.int32)
        output_index = 1 + tl.sum(outranking_counts, 1, keep_dims=True)
        tl.store(
            sample_indices + batch_index * sample_count + output_index,
            ~key & INT32_MAX,
            (key_index < selected_count) & (output_index < sample_count),
        )


def estimate_round_count(bucket_count: int, sample_count: int) -> int:
    """Return a round count that suffices for most scans.

    The number of samples grows exponentially in the first rounds, and linearly afterwards.
    """
    return math.ceil(3.1 * math.log2(sample_count + 1) + 1.9 * sample_count / bucket_count)


def sample_in_rounds(xyz: Tensor, sample_count: int, round_count: int | None = None) -> Tensor:
    """Return [B, sample_count] indices into `xyz` [B, N, 3]. `round_count` affects only speed."""
    batch_size, point_count, _ = xyz.shape
    bucket_count = triton.cdiv(point_count, BUCKET_SIZE.value)
    padded_count = bucket_count * BUCKET_SIZE.value
    grid = (bucket_count, batch_size)
    codes = xyz.new_empty(batch_size, point_count, dtype=torch.int16)
    launch_kernel(
        _morton_codes_kernel,
        (triton.cdiv(point_count, 512), batch_size),
        xyz,
        codes,
        point_count,
        BLOCK_SIZE=512,
    )
    state = (
        xyz.new_empty(batch_size, 4, padded_count),  # sorted_points
        xyz.new_empty(batch_size, padded_count, dtype=torch.int32),  # their indices in xyz
        xyz.new_empty(batch_size, 8, bucket_count),  # bounds
        xyz.new_empty(batch_size, 4, bucket_count),  # candidates
        xyz.new_empty(batch_size, bucket_count, dtype=torch.int32),  # candidate_indices
    )
    launch_kernel(
        _initialise_buckets_kernel, grid, xyz, codes.argsort(dim=1), state, point_count, num_warps=1
    )

    round_samples = xyz.new_empty(batch_size, 4, bucket_count)
    sample_keys = xyz.new_empty(batch_size, padded_count, dtype=torch.int64)
    selected_counts = xyz.new_zeros(batch_size, dtype=torch.int32)
    padded_bucket_count = triton.next_power_of_2(bucket_count)
    tile_shape = {
        "BLOCK_BUCKETS": padded_bucket_count,
        "num_warps": 1 if padded_bucket_count <= 512 else 4,
    }
    if round_count is None:
        round_count = estimate_round_count(bucket_count, sample_count)
    buffers = (sample_keys, selected_counts, state)
    for _ in range(round_count):
        launch_kernel(_select_candidates_kernel, grid, round_samples, *buffers, **tile_shape)
        launch_kernel(_update_distances_kernel, grid, round_samples, state, **tile_shape)
    arguments = (xyz, *buffers, point_count, padded_count, sample_count - 1)
    launch_kernel(_finish_sampling_kernel, (batch_size,), *arguments, BLOCK_SIZE=4096, num_warps=16)

    sample_indices = xyz.new_zeros(batch_size, sample_count, dtype=torch.int64)
    grid = (triton.cdiv(sample_count, 16), batch_size)
    launch_kernel(
        _sort_samples_kernel,
        grid,
        sample_keys,
        selected_counts,
        sample_indices,
        padded_count,
        sample_count,
        BLOCK_SAMPLES=16,
        BLOCK_SIZE=128,
    )
    return sample_indices
