"""3DETR's head: a transformer decoder that predicts one box per query. L layers, R rows."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from coteach3d.core.detectors.common import box_coder
from coteach3d.core.detectors.common.heads import SoftmaxHead
from coteach3d.core.detectors.common.pointnet import LinearBNReLU, make_near_zero_linear
from coteach3d.core.detectors.detr3d.attention import DecoderLayer, EncoderMemory
from coteach3d.core.detectors.detr3d.config import DetrConfig

# Quality, centre, size and heading.
REGRESSION_WIDTHS = (1, 3, box_coder.CODE_SIZE // 2, box_coder.CODE_SIZE // 2)


@dataclass(frozen=True, slots=True)
class LayerPredictions:
    """Predictions with leading axes [L, B, K] for all layers, or [B, K] for one."""

    logits: Tensor  # [..., 1 + R] background first, so that new rows do not change its index
    quality_logit: Tensor
    center: Tensor  # [..., 3] metres
    shape: Tensor  # [..., 8] see `box_coder`


@dataclass(frozen=True, slots=True)
class HeadOutput(LayerPredictions):
    """The last layer's predictions, and the intermediate values that training needs."""

    layer_predictions: LayerPredictions  # only the last layer in inference
    queries: Tensor  # [B, K, W] embeddings
    features: Tensor  # [B, K, W]

    @property
    def class_logits(self) -> Tensor:
        return self.logits[..., 1:]

    @property
    def objectness(self) -> Tensor:
        return 1 - self.logits.softmax(-1)[..., 0]


def _make_readout_layers(config: DetrConfig) -> list[nn.Module]:
    return [
        layer
        for _ in range(config.readout_layers)
        for layer in (LinearBNReLU(config.width, config.width), nn.Dropout(config.readout_dropout))
    ]


class Decoder(SoftmaxHead):
    def __init__(self, config: DetrConfig) -> None:
        super().__init__(width := config.width)
        self._unit = config.unit
        self.embedding = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.classifying = nn.Sequential(*_make_readout_layers(config))
        self.background = make_near_zero_linear(width, 1)
        self.regressors = nn.ModuleList(
            nn.Sequential(*_make_readout_layers(config), make_near_zero_linear(width, out_features))
            for out_features in REGRESSION_WIDTHS
        )

    def forward(self, queries: Tensor, query_xyz: Tensor, memory: EncoderMemory) -> HeadOutput:
        """Decode the embeddings `queries` [B, K, W], located at `query_xyz` [B, K, 3] in metres."""
        states = [torch.zeros_like(queries)]
        for layer in self.layers:
            states.append(layer(states[-1], queries, memory))
        needs_all_layers = self.training or states[-1].requires_grad
        features = self.norm(torch.stack(states[1 if needs_all_layers else -1 :]))
        hidden_features = self.classifying(features)
        quality, offset, size, heading = (regressor(features) for regressor in self.regressors)
        predictions = (
            torch.cat(
                [self.background(hidden_features), self.compute_row_logits(hidden_features)], dim=-1
            ),
            quality[..., 0],
            query_xyz + offset * self._unit,
            torch.cat([size, heading], dim=-1),
        )
        logits, quality, center, shape_code = (values[-1] for values in predictions)
        return HeadOutput(
            logits,
            quality,
            center,
            shape_code,
            LayerPredictions(*predictions),
            queries,
            features[-1],
        )
