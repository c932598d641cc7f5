"""Greedy non-maximum suppression (NMS) in Numba. `inference/postprocessing.py` sets its IoU."""

import torch
from numpy import ndarray
from torch import Tensor

from coteach3d.core.ops.cpu.launch import launch_kernel
from coteach3d.core.runtime.jit import jit_serial


@jit_serial
def _nms_kernel(
    overlap_mask: ndarray, order: ndarray, remaining_mask: ndarray, keep_mask: ndarray
) -> None:
    for batch_index in range(len(keep_mask)):
        for box_index in order[batch_index]:
            if remaining_mask[batch_index, box_index]:
                keep_mask[batch_index, box_index] = True
                for other_index in range(keep_mask.shape[1]):
                    remaining_mask[batch_index, other_index] &= not overlap_mask[
                        batch_index, box_index, other_index
                    ]


def nms(overlap_mask: Tensor, score: Tensor, candidate_mask: Tensor) -> Tensor:
    order = score.argsort(dim=1, descending=True, stable=True)
    keep_mask = torch.zeros_like(candidate_mask)
    launch_kernel(_nms_kernel, overlap_mask, order, candidate_mask.clone(), keep_mask)
    return keep_mask
