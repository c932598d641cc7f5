"""Postprocessing of proposals: empty-box removal, NMS and box voting."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from coteach3d.core import ops
from coteach3d.core.detectors.protocol import Proposals
from coteach3d.core.geometry.boxes import Boxes

MIN_POINTS_IN_BOX = 5
MIN_CANDIDATE_SCORE = 0.002
NMS_IOU = 0.15
BOX_VOTING_IOU = 0.25
MAX_NMS_PROPOSALS = 192  # bounds the NMS cost, which is otherwise quadratic in the head count


def average_boxes(boxes: Boxes, weight: Tensor) -> Boxes:
    """Replace each of `boxes` [B, K] by the mean of all, weighted by `weight` [B, K, K].

    Each result uses the parameterisation whose yaw is nearest to that of the original box.
    """
    yaw_difference = boxes.yaw[:, None] - boxes.yaw[:, :, None]
    quarter_turns = (yaw_difference / (math.pi / 2)).round()
    normalised_weight = weight / weight.sum(-1, keepdim=True)
    # In float64, since a GPU's float32 matrix product would round to a few millimetres.
    mean_box = (normalised_weight.double() @ boxes.pack().double()).float()
    # A box parameterised a quarter turn away has its length and width swapped.
    swap_correction = (
        normalised_weight * (quarter_turns % 2) * (boxes.size[..., 1] - boxes.size[..., 0])[:, None]
    ).sum(-1)
    size = torch.stack(
        [mean_box[..., 3] + swap_correction, mean_box[..., 4] - swap_correction, mean_box[..., 5]],
        dim=-1,
    )
    return Boxes(
        mean_box[..., :3],
        size,
        boxes.yaw + (normalised_weight * (yaw_difference - quarter_turns * math.pi / 2)).sum(-1),
    )


def _select_top_proposals(proposals: Proposals) -> Proposals:
    order = proposals.score.argsort(dim=1, descending=True, stable=True)
    top_indices = order[:, :MAX_NMS_PROPOSALS]
    probability = proposals.class_probability.take_along_dim(top_indices[..., None], dim=1)
    return Proposals(
        proposals.boxes.gather(top_indices),
        proposals.objectness.gather(1, top_indices),
        proposals.quality.gather(1, top_indices),
        probability,
    )


def postprocess_proposals(proposals: Proposals, points: Tensor) -> Proposals:
    """Set quality to 0 for `proposals` that contain too few `points` [B, N, 3] or fail NMS.

    NMS is per class. Each box becomes the weighted mean of the boxes that overlap it, which has
    less variance than a single proposal.
    """
    if proposals.quality.shape[1] > MAX_NMS_PROPOSALS:
        proposals = _select_top_proposals(proposals)
    score = proposals.score
    label = proposals.label
    candidate_mask = ops.has_min_points(points, proposals.boxes, MIN_POINTS_IN_BOX) & (
        score > MIN_CANDIDATE_SCORE
    )
    iou = ops.box_iou(proposals.boxes, proposals.boxes) * (label[:, :, None] == label[:, None])
    keep_mask = ops.nms(iou > NMS_IOU, score, candidate_mask)
    weight = ((iou > BOX_VOTING_IOU) * iou * score.square()[:, None]).clamp(min=1e-20)
    return replace(
        proposals,
        boxes=average_boxes(proposals.boxes, weight),
        quality=proposals.quality * keep_mask,
    )
