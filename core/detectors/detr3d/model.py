"""The 3DETR detector: forward pass and distillation targets."""

from torch import Tensor

from coteach3d.core.detectors.common import distillation
from coteach3d.core.detectors.common.losses import Targets
from coteach3d.core.detectors.common.multi_head import (
    SOFTMAX_TARGET_DISTANCES,
    DetectorOutput,
    SoftmaxMultiHeadDetector,
)
from coteach3d.core.detectors.detr3d.config import DetrConfig
from coteach3d.core.detectors.detr3d.decoder import Decoder, HeadOutput
from coteach3d.core.detectors.detr3d.encoder import Encoder, TokenGeometry
from coteach3d.core.detectors.detr3d.loss import compute_supervised_losses


class Detr(SoftmaxMultiHeadDetector[DetrConfig, Decoder]):
    TARGET_DISTANCES = SOFTMAX_TARGET_DISTANCES | {
        "class": ("logits", distillation.compute_logit_distance)
    }
    distillation_targets = frozenset(TARGET_DISTANCES)

    def __init__(self, config: DetrConfig) -> None:
        detector_name = "3detr-m" if config.thinning else "3detr"
        super().__init__(detector_name, config, Encoder(config), Decoder, config.queries)
        self.feature_width = config.width

    def _build_geometry(self, points: Tensor) -> TokenGeometry:
        return TokenGeometry.from_points(points, self._config)

    def _run_network(
        self, geometry: TokenGeometry, aligned_with: DetectorOutput | None
    ) -> list[HeadOutput]:
        memory, positions = self.backbone(geometry)
        head_outputs = []
        for head_index, head in enumerate(self.typed_heads):
            queries = (
                aligned_with.heads[head_index].queries
                if aligned_with
                else head.embedding(positions)
            )
            head_outputs.append(head(queries, geometry.query_xyz, memory))
        return head_outputs

    def _compute_head_losses(
        self, geometry: TokenGeometry, head_output: HeadOutput, targets: Targets
    ) -> dict[str, Tensor]:
        return compute_supervised_losses(
            geometry.query_xyz, head_output.layer_predictions, targets, self._config.matches
        )
