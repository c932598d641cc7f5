"""3DETR's Hungarian matching and supervised loss, computed separately for each decoder layer."""

import torch
from torch import Tensor

from coteach3d.core import ops
from coteach3d.core.detectors.common import box_coder, losses
from coteach3d.core.detectors.common.distillation import compute_squared_distances
from coteach3d.core.detectors.common.losses import PADDING_DISTANCE, Targets, compute_weighted_mean
from coteach3d.core.detectors.detr3d.decoder import LayerPredictions
from coteach3d.core.geometry.boxes import Boxes

BACKGROUND_WEIGHT = 0.1
CLASS_COST_WEIGHT = 1.0
GIOU_COST_WEIGHT = 3.0
CENTER_COST_WEIGHT = 1.0  # per box diagonal of distance


def _compute_aabb(boxes: Boxes) -> tuple[Tensor, Tensor]:
    """Return the minimum and maximum corners [..., 3] of the axis-aligned bounds of `boxes`."""
    cos, sin = boxes.yaw.cos().abs(), boxes.yaw.sin().abs()
    length, width, height = boxes.size.unbind(-1)
    half_extent = (
        torch.stack([cos * length + sin * width, sin * length + cos * width, height], -1) / 2
    )
    return boxes.center - half_extent, boxes.center + half_extent


def compute_generalised_iou(iou: Tensor, first_boxes: Boxes, second_boxes: Boxes) -> Tensor:
    """Return the GIoU of `first_boxes` [B, M] and `second_boxes` [B, K] from their `iou` [B, M, K].

    The enclosing box is axis-aligned.
    """
    first_boxes = first_boxes[:, :, None]
    second_boxes = second_boxes[:, None]
    min_corner, max_corner = _compute_aabb(first_boxes)
    other_min_corner, other_max_corner = _compute_aabb(second_boxes)
    enclosing_volume = (
        torch.maximum(max_corner, other_max_corner) - torch.minimum(min_corner, other_min_corner)
    ).prod(-1)
    union = (first_boxes.size.prod(-1) + second_boxes.size.prod(-1)) / (1 + iou)
    return iou - 1 + union / enclosing_volume


@torch.no_grad()
def _match_queries(
    query_xyz: Tensor, predictions: LayerPredictions, targets: Targets, matches_per_box: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each query's box index, positive flag and maximum IoU with any box, all [B, K]."""
    gt = targets.gt
    predicted_boxes = box_coder.decode_detached_boxes(predictions.center, predictions.shape)
    iou = ops.box_iou(gt.boxes, predicted_boxes)
    diagonal = gt.boxes.size.norm(dim=-1, keepdim=True)
    probability = predictions.logits.softmax(-1).mT.take_along_dim(1 + gt.label[..., None], dim=1)
    cost = (
        CENTER_COST_WEIGHT
        * compute_squared_distances(gt.boxes.center, predictions.center).sqrt()
        / diagonal
        - CLASS_COST_WEIGHT * probability
        - GIOU_COST_WEIGHT * compute_generalised_iou(iou, gt.boxes, predicted_boxes)
    )
    assigned_rows = ops.solve_assignment(
        cost.repeat(1, matches_per_box, 1), gt.valid_mask.repeat(1, matches_per_box)
    )
    box_indices = assigned_rows.clamp(min=0) % cost.shape[1]
    box_count = cost.shape[1]
    # Drop matches whose query is over half a diagonal from the box centre, except the nearest.
    all_box_indices = torch.arange(box_count, device=box_indices.device)[:, None]
    matched_mask = (box_indices[:, None] == all_box_indices) & (assigned_rows >= 0)[:, None]
    squared_distances = compute_squared_distances(gt.boxes.center, query_xyz).where(
        matched_mask, PADDING_DISTANCE**2
    )
    is_near = squared_distances <= squared_distances.amin(-1, keepdim=True).maximum(
        (diagonal / 2).square()
    )
    return box_indices, (matched_mask & is_near).any(1), (iou * gt.valid_mask[..., None]).amax(1)


def compute_supervised_losses(
    query_xyz: Tensor, layer_predictions: LayerPredictions, targets: Targets, matches_per_box: int
) -> dict[str, Tensor]:
    """Return the losses averaged over decoder layers, which are matched as one larger batch."""
    layer_count, batch_size = layer_predictions.logits.shape[:2]
    prediction_tensors = (
        layer_predictions.logits,
        layer_predictions.quality_logit,
        layer_predictions.center,
        layer_predictions.shape,
    )
    predictions = LayerPredictions(*(values.flatten(0, 1) for values in prediction_tensors))
    batch_indices = torch.arange(batch_size, device=query_xyz.device).repeat(layer_count)
    targets = targets[batch_indices]
    box_indices, positive_mask, iou = _match_queries(
        query_xyz[batch_indices], predictions, targets, matches_per_box
    )
    assigned_targets = targets.gather(box_indices)
    quality_target = losses.map_iou_to_quality(iou)
    class_loss = losses.compute_cross_entropy(
        predictions.logits, (1 + assigned_targets.gt.label) * positive_mask
    )
    weight = torch.where(positive_mask, 1, BACKGROUND_WEIGHT * targets.background_weight[:, None])
    return {
        "class": compute_weighted_mean(class_loss, weight),
        "quality": losses.compute_quality_loss(
            predictions.quality_logit, quality_target, positive_mask, targets.background_weight
        ),
        **losses.compute_box_losses(
            predictions.center, predictions.shape, assigned_targets, positive_mask
        ),
    }
