"""Farthest point sampling in Triton: sequential for small clouds, in rounds for large ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.launch import launch_kernel
from coteach3d.core.ops.gpu.points import compute_squared_norm, load_points
from coteach3d.core.ops.gpu.sampling_rounds import sample_in_rounds

MAX_POINTS_IN_REGISTERS = 4096


@triton.jit
def _sequential_sampling_kernel(
    xyz: tl.tensor,
    sample_indices: tl.tensor,
    point_count: int,
    sample_count: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    batch_index = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK_SIZE)
    xyz += batch_index * point_count * 3
    x, y, z = load_points(xyz, index, index < point_count)
    min_distance = tl.where(index < point_count, 3e38, -1.0)
    last_index = tl.full((), 0, tl.int32)
    for step in range(sample_count):
        tl.store(sample_indices + batch_index * sample_count + step, last_index)
        cx, cy, cz = load_points(xyz, last_index, last_index < point_count)
        min_distance = tl.minimum(min_distance, compute_squared_norm(x - cx, y - cy, z - cz))
        # As integers, distances keep their order, and a warp's maximum is one instruction.
        distance_bits = min_distance.to(tl.int32, bitcast=True)
        last_index = tl.min(
            tl.where(distance_bits == tl.max(distance_bits), index, point_count - 1)
        )


def farthest_point_sample(xyz: Tensor, sample_count: int) -> Tensor:
    batch_size, point_count, _ = xyz.shape
    if point_count > MAX_POINTS_IN_REGISTERS:
        return sample_in_rounds(xyz, sample_count)
    sample_indices = xyz.new_empty(batch_size, sample_count, dtype=torch.int64)
    block_size = triton.next_power_of_2(point_count)
    warp_count = 1 if block_size <= 512 else 4 if block_size <= 2048 else 8
    launch_kernel(
        _sequential_sampling_kernel,
        (batch_size,),
        xyz,
        sample_indices,
        point_count,
        sample_count,
        BLOCK_SIZE=block_size,
        num_warps=warp_count,
    )
    return sample_indices
