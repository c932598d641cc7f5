"""CAGroup3D's supervised losses on voxels, cells and proposals."""

import torch
from torch import Tensor
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.cagroup3d import focal, roi_head
from coteach3d.core.detectors.cagroup3d.backbone import Voxels
from coteach3d.core.detectors.cagroup3d.output import (
    CENTER_COLUMNS,
    CLASS_COLUMN,
    QUALITY_COLUMN,
    SHAPE_COLUMNS,
    Cells,
    HeadOutput,
)
from coteach3d.core.detectors.common import losses
from coteach3d.core.detectors.common.losses import (
    PADDING_DISTANCE,
    SURFACE_MARGIN,
    Targets,
    compute_weighted_mean,
)
from coteach3d.core.geometry.boxes import Boxes, rotate_about_z

MIN_REFINEMENT_IOU = 0.3  # proposals at or below this IoU get no refinement loss


def _trim_padding(targets: Targets) -> Targets:
    """Drop unused box slots. Pseudo labels have one slot per proposal, and most are padding."""
    valid_mask = targets.gt.valid_mask
    order = valid_mask.argsort(dim=1, descending=True, stable=True)
    return targets.gather(order[:, : max(1, int(valid_mask.sum(1).max()))])


def _select_smallest_box(assignment_mask: Tensor, boxes: Boxes) -> Tensor:
    """Return the [B, N] index of the smallest box in `assignment_mask` [B, M, N] for each point."""
    return boxes.size.prod(-1)[..., None].where(assignment_mask, PADDING_DISTANCE**3).argmin(dim=1)


def _normalise_by_positives(values: Tensor, weight: Tensor, positive_mask: Tensor) -> Tensor:
    return (values * weight).sum() / positive_mask.sum().clamp(min=len(positive_mask))


def _compute_voxel_losses(
    voxels: Voxels, output: HeadOutput, targets: Targets
) -> dict[str, Tensor]:
    padded_batch = voxels.padded_batch
    logits = voxels.padded_batch(output.class_logits)
    inside_mask = (
        targets.compute_inside_mask(padded_batch(voxels.xyz)) & padded_batch.valid_mask[:, None]
    )
    box_indices = _select_smallest_box(inside_mask, targets.gt.boxes)
    is_foreground = inside_mask.any(dim=1)
    row_indices = torch.arange(logits.shape[-1], device=logits.device)
    class_targets = (
        targets.gt.label.gather(1, box_indices)[..., None] == row_indices
    ) & is_foreground[..., None]
    weight = torch.where(
        is_foreground, 1, targets.background_weight[:, None] * padded_batch.valid_mask
    )
    return {
        "semantic": _normalise_by_positives(
            focal.compute_focal_loss(logits, class_targets).sum(-1), weight, is_foreground
        ),
        "vote": losses.compute_vote_loss(
            padded_batch(output.votes), inside_mask, box_indices, targets
        )[0],
    }


def compute_centreness(xyz: Tensor, boxes: Boxes) -> Tensor:
    """Return the [B, M, S] centreness of `xyz` [B, S, 3] in `boxes` [B, M].

    It is 1 at a box's centre, and 0 on and outside its faces.
    """
    offset = xyz[:, None] - boxes.center[:, :, None]
    local_offset = rotate_about_z(offset, -boxes.yaw[..., None])
    normalised_offset = local_offset.abs() / ((boxes.size[:, :, None] + SURFACE_MARGIN) / 2)
    return ((1 - normalised_offset).clamp(min=0) / (1 + normalised_offset)).prod(-1).sqrt()


def _compute_class_mask(cells: Cells, targets: Targets) -> Tensor:
    """Return the [B, M, S] mask of the valid `cells` that have the class of each box."""
    return (targets.gt.label[..., None] == cells.class_row[:, None]) & cells.valid_mask[:, None]


def _compute_cell_losses(cells: Cells, targets: Targets, max_positives: int) -> dict[str, Tensor]:
    boxes = targets.gt.boxes
    same_class_mask = _compute_class_mask(cells, targets)
    centreness = compute_centreness(cells.xyz, boxes) * same_class_mask
    min_centreness = centreness.topk(min(max_positives, centreness.shape[2])).values[..., -1:]
    assignment_mask = (centreness >= min_centreness) & (centreness > 0)
    box_indices = _select_smallest_box(assignment_mask, boxes)
    positive_mask = assignment_mask.any(dim=1)
    weight = torch.where(positive_mask, 1, targets.background_weight[:, None] * cells.valid_mask)
    centreness = centreness.gather(1, box_indices[:, None])[:, 0] * positive_mask
    centreness = centreness * positive_mask.sum() / centreness.sum().clamp(min=1e-6)
    prediction = cells.prediction
    quality_target = losses.map_iou_to_quality(
        (ops.box_iou(boxes, cells.boxes) * same_class_mask).amax(dim=1)
    )
    # Quality is used only for high-scoring cells, so its loss is weighted by the class score.
    quality_weight = (
        focal.compute_log_odds(prediction[..., CLASS_COLUMN].detach()).sigmoid() * weight
    ).maximum(positive_mask * 0.2)
    return {
        "class": _normalise_by_positives(
            focal.compute_focal_loss(prediction[..., CLASS_COLUMN], positive_mask),
            weight,
            positive_mask,
        ),
        "quality": compute_weighted_mean(
            losses.compute_binary_cross_entropy(prediction[..., QUALITY_COLUMN], quality_target),
            quality_weight,
        ),
        **losses.compute_box_losses(
            prediction[..., CENTER_COLUMNS],
            prediction[..., SHAPE_COLUMNS],
            targets.gather(box_indices),
            centreness,
        ),
    }


def _compute_refinement_loss(output: HeadOutput, targets: Targets) -> Tensor:
    proposals = output.proposals
    boxes = targets.gt.boxes
    iou, box_indices = (
        ops.box_iou(boxes, proposals.boxes) * _compute_class_mask(proposals, targets)
    ).max(dim=1)
    target_deltas = roi_head.encode_box_deltas(proposals.boxes, boxes.gather(box_indices))
    error = functional.smooth_l1_loss(
        output.box_deltas, target_deltas, reduction="none", beta=1 / 9
    )
    return 0.5 * compute_weighted_mean(error.sum(-1), iou > MIN_REFINEMENT_IOU)


def compute_supervised_losses(
    voxels: Voxels, output: HeadOutput, targets: Targets, max_positives: int
) -> dict[str, Tensor]:
    """Return one head's named losses, with up to `max_positives` positive cells per box."""
    targets = _trim_padding(targets)
    return {
        **_compute_voxel_losses(voxels, output, targets),
        **_compute_cell_losses(output.cells, targets, max_positives),
        "refinement": _compute_refinement_loss(output, targets),
    }
