"""The VoteNet detector: forward pass and distillation targets."""

from torch import Tensor

from coteach3d.core.detectors.common import distillation
from coteach3d.core.detectors.common.losses import Targets
from coteach3d.core.detectors.common.multi_head import (
    SOFTMAX_TARGET_DISTANCES,
    DetectorOutput,
    SoftmaxMultiHeadDetector,
)
from coteach3d.core.detectors.votenet.backbone import Backbone, SamplingHierarchy
from coteach3d.core.detectors.votenet.clustering import cluster_votes
from coteach3d.core.detectors.votenet.config import VoteNetConfig
from coteach3d.core.detectors.votenet.head import HeadOutput, VotingHead
from coteach3d.core.detectors.votenet.loss import compute_supervised_losses


class VoteNet(SoftmaxMultiHeadDetector[VoteNetConfig, VotingHead]):
    TARGET_DISTANCES = SOFTMAX_TARGET_DISTANCES | {
        "class": ("class_logits", distillation.compute_logit_distance),
        "objectness": ("objectness_logits", distillation.compute_logit_distance),
        "votes": ("vote_clusters.votes", distillation.compute_vector_distance),
    }
    distillation_targets = frozenset(TARGET_DISTANCES)

    def __init__(self, config: VoteNetConfig) -> None:
        backbone = Backbone(config.levels, config.seed_width)
        super().__init__("votenet", config, backbone, VotingHead, config.clusters.centers)
        self.feature_width = config.clusters.widths[-1]

    def _build_geometry(self, points: Tensor) -> SamplingHierarchy:
        return SamplingHierarchy.from_points(points, self._config.levels)

    def _run_network(
        self, geometry: SamplingHierarchy, aligned_with: DetectorOutput | None
    ) -> list[HeadOutput]:
        seed_features = self.backbone(geometry)
        heads = self.typed_heads
        vote_predictions, vote_features = zip(
            *(head.predict_votes(seed_features) for head in heads), strict=True
        )
        aligned_clusters = (
            [head_output.vote_clusters for head_output in aligned_with.heads[: len(heads)]]
            if aligned_with
            else None
        )
        clusters = cluster_votes(geometry.seeds, vote_predictions, self._config, aligned_clusters)
        return list(map(VotingHead.predict_proposals, heads, clusters, vote_features))

    def _compute_head_losses(
        self, geometry: SamplingHierarchy, head_output: HeadOutput, targets: Targets
    ) -> dict[str, Tensor]:
        return compute_supervised_losses(geometry.seeds, head_output, targets)
