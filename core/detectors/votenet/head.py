"""VoteNet's head: seeds vote for object centres, and each vote cluster proposes a box.

Shape letters: V seeds, K proposals, R classifier rows, F channels.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from coteach3d.core.detectors.common import box_coder
from coteach3d.core.detectors.common.heads import SoftmaxHead
from coteach3d.core.detectors.common.pointnet import (
    SetAbstraction,
    make_near_zero_linear,
    make_shared_mlp,
)
from coteach3d.core.detectors.votenet.clustering import VoteClusters
from coteach3d.core.detectors.votenet.config import VoteNetConfig

REGRESSION_WIDTHS = (2, 1, 3, box_coder.CODE_SIZE)  # objectness, quality, centre, shape


@dataclass(frozen=True, slots=True)
class HeadOutput:
    vote_clusters: VoteClusters
    features: Tensor  # [B, K, F]
    objectness_logits: Tensor  # [B, K, 2] background, object
    quality_logit: Tensor  # [B, K]
    center: Tensor  # [B, K, 3] metres
    shape: Tensor  # [B, K, 8] see `box_coder`
    class_logits: Tensor  # [B, K, R]

    @property
    def objectness(self) -> Tensor:
        return self.objectness_logits.softmax(-1)[..., 1]


class VotingHead(SoftmaxHead):
    def __init__(self, config: VoteNetConfig) -> None:
        seed_width = config.seed_width
        width = config.clusters.widths[-1]
        super().__init__(width)
        self.voting = make_shared_mlp([seed_width, config.vote_width, config.vote_width])
        self.vote = make_near_zero_linear(config.vote_width, 1 + 3)
        self.vote_features = make_near_zero_linear(config.vote_width, seed_width)
        self.aggregation = SetAbstraction(seed_width, config.clusters.widths)
        self.proposal = make_shared_mlp([width] * 3)
        self.regressor = make_near_zero_linear(width, sum(REGRESSION_WIDTHS))

    def predict_votes(self, seed_features: Tensor) -> tuple[Tensor, Tensor]:
        """Map `seed_features` [B, V, F] to votes [B, V, 4] and vote features [B, V, F].

        A vote is a foreground logit and an offset to the object centre in metres.
        """
        hidden_features = self.voting(seed_features)
        features = self.vote_features(hidden_features).add_(seed_features)
        return self.vote(hidden_features), functional.normalize(features, dim=-1)

    def predict_proposals(self, vote_clusters: VoteClusters, vote_features: Tensor) -> HeadOutput:
        """Predict one box per cluster of `vote_clusters` from `vote_features` [B, V, F]."""
        features = self.proposal(self.aggregation(vote_features, vote_clusters.clusters))
        objectness_logits, quality_logit, offset, shape_code = self.regressor(features).split(
            REGRESSION_WIDTHS, dim=-1
        )
        return HeadOutput(
            vote_clusters=vote_clusters,
            features=features,
            objectness_logits=objectness_logits,
            quality_logit=quality_logit[..., 0],
            center=vote_clusters.clusters.centers + offset,
            shape=shape_code,
            class_logits=self.compute_row_logits(features),
        )
