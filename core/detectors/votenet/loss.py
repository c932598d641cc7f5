"""VoteNet's supervised losses on seeds and proposals."""

import torch
from torch import Tensor

from coteach3d.core import ops
from coteach3d.core.detectors.common import box_coder, losses
from coteach3d.core.detectors.common.distillation import compute_squared_distances
from coteach3d.core.detectors.common.losses import (
    PADDING_DISTANCE,
    Targets,
    compute_cross_entropy,
    compute_weighted_mean,
)
from coteach3d.core.detectors.votenet.clustering import VoteClusters
from coteach3d.core.detectors.votenet.head import HeadOutput


def _compute_seed_losses(
    seeds: Tensor, vote_clusters: VoteClusters, targets: Targets
) -> dict[str, Tensor]:
    """Return the losses of `seeds` [B, V, 3]. A seed inside several boxes may vote for any."""
    inside_mask = targets.compute_inside_mask(seeds)
    vote_error = (
        (targets.gt.boxes.center[:, :, None] - vote_clusters.votes.detach()[:, None]).abs().sum(-1)
    )
    box_indices = vote_error.where(inside_mask, PADDING_DISTANCE).argmin(dim=1)
    is_foreground = inside_mask.any(dim=1)
    vote_loss, weight = losses.compute_vote_loss(
        vote_clusters.votes, inside_mask, box_indices, targets
    )
    weight = 4 * weight + ~is_foreground * targets.background_weight[:, None].clamp(max=1)
    foreground_loss = losses.compute_binary_cross_entropy(
        vote_clusters.foreground_logit, is_foreground
    )
    return {"vote": vote_loss, "foreground": 0.5 * compute_weighted_mean(foreground_loss, weight)}


def compute_supervised_losses(
    seeds: Tensor, output: HeadOutput, targets: Targets
) -> dict[str, Tensor]:
    gt = targets.gt
    background_weight = targets.background_weight
    valid_mask = gt.valid_mask[:, None]
    cluster_centers = output.vote_clusters.clusters.centers
    squared_distances = (
        compute_squared_distances(cluster_centers, gt.boxes.center)
        / targets.assignment_radius[:, None].square()
    )
    squared_distances = squared_distances.where(valid_mask, PADDING_DISTANCE)
    min_squared_distance, box_indices = squared_distances.min(dim=2)
    # A box's closest cluster is positive up to twice the radius, to bootstrap new classes.
    is_closest = min_squared_distance <= squared_distances.amin(dim=1).gather(1, box_indices)
    negative_mask = min_squared_distance > 4
    positive_mask = (min_squared_distance < 1) | (is_closest & ~negative_mask)
    is_supervised = (background_weight[:, None] > 0) | positive_mask
    assigned_targets = targets.gather(box_indices)

    objectness_loss = compute_cross_entropy(output.objectness_logits, positive_mask.long())
    objectness_loss = objectness_loss * torch.where(positive_mask, 0.8, 0.2)
    iou = ops.box_iou(box_coder.decode_detached_boxes(output.center, output.shape), gt.boxes)
    quality_target = losses.map_iou_to_quality((iou * valid_mask).amax(dim=2))
    class_loss = compute_cross_entropy(output.class_logits, assigned_targets.gt.label.clamp(min=0))
    return {
        **_compute_seed_losses(seeds, output.vote_clusters, targets),
        "objectness": 0.5
        * compute_weighted_mean(objectness_loss, (positive_mask | negative_mask) & is_supervised),
        "quality": losses.compute_quality_loss(
            output.quality_logit, quality_target, positive_mask, background_weight
        ),
        **losses.compute_box_losses(output.center, output.shape, assigned_targets, positive_mask),
        "class": 0.3 * compute_weighted_mean(class_loss, positive_mask | (quality_target > 0.5)),
    }
