"""Greedy non-maximum suppression (NMS) in Triton. `inference/postprocessing.py` sets its IoU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from coteach3d.core.ops.gpu.launch import launch_kernel


@triton.jit
def _nms_kernel(
    overlap_mask: tl.tensor,
    score: tl.tensor,
    candidate_mask: tl.tensor,
    keep_mask: tl.tensor,
    box_count: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    batch_offset = tl.program_id(0).to(tl.int64) * box_count
    box_index = tl.arange(0, BLOCK_SIZE)
    is_candidate = tl.load(candidate_mask + batch_offset + box_index, box_index < box_count, 0) != 0
    remaining_scores = tl.where(
        is_candidate, tl.load(score + batch_offset + box_index, box_index < box_count, 0.0), -1.0
    )
    is_kept = box_index < 0
    max_score = tl.max(remaining_scores)
    while max_score >= 0:
        best_index = tl.min(tl.where(remaining_scores == max_score, box_index, BLOCK_SIZE))
        is_suppressed = (
            tl.load(
                overlap_mask + (batch_offset + best_index) * box_count + box_index,
                box_index < box_count,
                0,
            )
            != 0
        )
        is_kept |= box_index == best_index
        remaining_scores = tl.where(is_suppressed | is_kept, -1.0, remaining_scores)
        max_score = tl.max(remaining_scores)
    tl.store(keep_mask + batch_offset + box_index, is_kept, box_index < box_count)


def nms(overlap_mask: Tensor, score: Tensor, candidate_mask: Tensor) -> Tensor:
    batch_size, box_count = candidate_mask.shape
    keep_mask = torch.empty_like(candidate_mask)
    block_size = triton.next_power_of_2(max(box_count, 1))
    arguments = (overlap_mask, score.nan_to_num(), candidate_mask, keep_mask, box_count)
    launch_kernel(
        _nms_kernel,
        (batch_size,),
        *arguments,
        BLOCK_SIZE=block_size,
        num_warps=1 if block_size <= 1024 else 8,
    )
    return keep_mask
