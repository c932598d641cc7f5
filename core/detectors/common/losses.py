"""Supervised loss terms shared by all detectors. Padding boxes do not contribute to them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.common import box_coder
from coteach3d.core.geometry.boxes import Boxes, LabelledBoxes

SURFACE_MARGIN = 0.06  # metres added to box sizes: noise puts half of the surface points outside
QUALITY_MIN_IOU = 0.1  # quality target 0
QUALITY_MAX_IOU = 0.5  # quality target 1
PADDING_DISTANCE = 1e4  # the distance assigned to a padding box


@dataclass(frozen=True, slots=True)
class Targets:
    """The training targets of one head."""

    gt: LabelledBoxes  # [B, M] labelled with the head's rows
    loss_weight: Tensor  # [B, M] weight of each box in the loss
    facing: Tensor  # [B, M] whether the box's yaw is a facing direction
    background_weight: Tensor  # [B] see `Detector.compute_losses`

    @property
    def assignment_radius(self) -> Tensor:
        """The [B, M] radius in metres within which a proposal matches a box; 0.3 for a chair."""
        return 0.27 * self.gt.boxes.size.norm(dim=-1) ** 0.75

    def compute_inside_mask(self, xyz: Tensor) -> Tensor:
        """Return the [B, M, N] mask of the points `xyz` [B, N, 3] inside each box."""
        boxes = self.gt.boxes
        enlarged_boxes = Boxes(boxes.center, boxes.size + SURFACE_MARGIN, boxes.yaw)
        return ops.points_in_boxes(xyz, enlarged_boxes) & self.gt.valid_mask[..., None]

    def __getitem__(self, batch_indices: Tensor) -> "Targets":
        return Targets(
            self.gt[batch_indices],
            self.loss_weight[batch_indices],
            self.facing[batch_indices],
            self.background_weight[batch_indices],
        )

    def gather(self, box_indices: Tensor) -> "Targets":
        """Select the boxes `box_indices` [B, K] of each cloud."""
        return Targets(
            LabelledBoxes(self.gt.boxes.gather(box_indices), self.gt.label.gather(1, box_indices)),
            self.loss_weight.gather(1, box_indices),
            self.facing.gather(1, box_indices),
            self.background_weight,
        )


def compute_weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp(min=1)


def compute_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, target[..., None])[..., 0]


def compute_binary_cross_entropy(logit: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logit, target.float(), reduction="none")


def map_iou_to_quality(iou: Tensor) -> Tensor:
    """Map `iou` linearly to a quality target from 0 to 1."""
    return ((iou - QUALITY_MIN_IOU) / (QUALITY_MAX_IOU - QUALITY_MIN_IOU)).clamp(0, 1)


def compute_quality_loss(
    logit: Tensor, quality_target: Tensor, positive_mask: Tensor, background_weight: Tensor
) -> Tensor:
    """Return the binary cross-entropy between `logit` and `quality_target` [B, K].

    A proposal outside `positive_mask` with target 0 is weighted by `background_weight` [B].
    """
    weight = torch.where(positive_mask | (quality_target > 0), 1, background_weight[:, None])
    return compute_weighted_mean(
        compute_binary_cross_entropy(logit, quality_target) * weight,
        (background_weight[:, None] > 0) | positive_mask,
    )


def compute_vote_loss(
    votes: Tensor, inside_mask: Tensor, box_indices: Tensor, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Return the L1 loss of `votes` [B, V, 3] and the weight [B, V] of each vote.

    `box_indices` [B, V] assigns votes to boxes, and `inside_mask` [B, M, V] marks the voters in
    each box. Boxes with few voters are upweighted, so that large objects do not dominate.
    """
    box_weight = targets.loss_weight * (16 / inside_mask.sum(-1).clamp(min=1)).sqrt()
    weight = inside_mask.any(dim=1) * box_weight.gather(1, box_indices)
    error = (votes - targets.gt.boxes.gather(box_indices).center).abs().sum(-1)
    radius_scale = (0.3 / targets.assignment_radius).sqrt().gather(1, box_indices)
    return compute_weighted_mean(error * radius_scale, weight), weight


def compute_box_losses(
    center: Tensor, shape_code: Tensor, assigned_targets: Targets, proposal_weight: Tensor
) -> dict[str, Tensor]:
    """Return the losses of `center` [B, K, 3] and `shape_code` [B, K, 8].

    `assigned_targets` has one box per proposal, and `proposal_weight` [B, K] scales its losses.
    """
    gt_boxes = assigned_targets.gt.boxes
    weight = proposal_weight * assigned_targets.loss_weight
    center_error = (center - gt_boxes.center) / assigned_targets.assignment_radius[..., None]
    center_loss = functional.smooth_l1_loss(
        center_error, torch.zeros_like(center_error), reduction="none", beta=0.3
    )
    code_loss = functional.smooth_l1_loss(
        shape_code, box_coder.encode_boxes(gt_boxes), reduction="none", beta=0.2
    )
    scale_loss = code_loss[..., box_coder.SCALE_COLUMNS].mean(-1)
    size_loss = scale_loss + 0.5 * code_loss[..., box_coder.ASPECT_COLUMNS].mean(-1)
    heading_loss = (
        code_loss[..., box_coder.AXES_COLUMNS].mean(-1)
        + code_loss[..., box_coder.FACING_COLUMNS].mean(-1) * assigned_targets.facing
    )
    return {
        "center": 0.5 * compute_weighted_mean(center_loss.mean(-1), weight),
        "size": compute_weighted_mean(size_loss, weight),
        "heading": 0.6 * compute_weighted_mean(heading_loss, weight),
    }
