"""Vote clustering. It has no weights, so the votes of all heads are clustered in one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coteach3d.core import ops
from coteach3d.core.detectors.common.pointnet import Neighbourhoods
from coteach3d.core.detectors.votenet.config import VoteNetConfig


@dataclass(frozen=True, slots=True)
class VoteClusters:
    """One head's V votes, in K clusters."""

    foreground_logit: Tensor  # [B, V] logit that a seed lies on an object
    votes: Tensor  # [B, V, 3] metres
    center_indices: Tensor  # [B, K] index of the vote at each cluster's centre
    clusters: Neighbourhoods


def _sample_cluster_centers(
    votes: Tensor, foreground_logit: Tensor, config: VoteNetConfig
) -> Tensor:
    if config.candidates >= votes.shape[1]:
        return ops.farthest_point_sample(votes, config.clusters.centers)
    candidate_indices = foreground_logit.argsort(dim=1, descending=True)[:, : config.candidates]
    return candidate_indices.gather(
        1,
        ops.farthest_point_sample(
            ops.group_points(votes, candidate_indices), config.clusters.centers
        ),
    )


def cluster_votes(
    seeds: Tensor,
    head_predictions: Sequence[Tensor],
    config: VoteNetConfig,
    aligned_clusters: Sequence[VoteClusters] | None,
) -> list[VoteClusters]:
    """Cluster the votes of `seeds` [B, V, 3] for each head.

    `head_predictions` holds each head's [B, V, 4] foreground logits and offsets in metres. The
    centre indices of `aligned_clusters` are reused if it is provided.
    """
    # Votes are trained by the vote loss only: gradients from proposals slow convergence.
    stacked_predictions = torch.stack([prediction.detach() for prediction in head_predictions])
    votes = (seeds + stacked_predictions[..., 1:]).flatten(0, 1)
    if aligned_clusters:
        center_indices = torch.cat([clusters.center_indices for clusters in aligned_clusters])
    else:
        center_indices = _sample_cluster_centers(
            votes, stacked_predictions[..., 0].flatten(0, 1), config
        )
    neighbourhoods = Neighbourhoods.from_centers(
        ops.group_points(votes, center_indices), votes, config.clusters
    )
    fields_by_head = (
        field.split(len(seeds))
        for field in (
            center_indices,
            neighbourhoods.centers,
            neighbourhoods.neighbour_indices,
            neighbourhoods.offsets,
        )
    )
    return [
        VoteClusters(
            prediction[..., 0],
            seeds + prediction[..., 1:],
            head_center_indices,
            Neighbourhoods(*cluster_fields),
        )
        for prediction, head_center_indices, *cluster_fields in zip(
            head_predictions, *fields_by_head, strict=True
        )
    ]
