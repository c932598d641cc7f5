"""3DETR's encoder: set abstraction from points to tokens, then self-attention."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from coteach3d.core import ops
from coteach3d.core.detectors.common.pointnet import Neighbourhoods, SetAbstraction, make_shared_mlp
from coteach3d.core.detectors.detr3d.attention import AttentionBias, EncoderLayer, EncoderMemory
from coteach3d.core.detectors.detr3d.config import DetrConfig

MIN_EXTENT = 0.1  # metres


@dataclass(frozen=True, slots=True)
class TokenGeometry:
    """Weight-independent token positions and biases.

    The queries are located at the first K of the T tokens that the encoder outputs.
    """

    tokens: Neighbourhoods
    downsampling: Neighbourhoods | None
    encoder_biases: list[AttentionBias]  # for each layer of the encoder
    self_attention_bias: AttentionBias
    cross_attention_bias: AttentionBias
    query_xyz: Tensor  # [B, K, 3] metres
    normalised_xyz: Tensor  # [B, T, 3] from 0 to 1

    @classmethod
    def from_points(cls, xyz: Tensor, config: DetrConfig) -> "TokenGeometry":
        """Sample tokens and queries from `xyz` [B, N, 3] in metres."""
        # A prefix of a farthest-point sample is also one, so a single run serves all stages.
        input_xyz = output_xyz = ops.group_points(
            xyz, ops.farthest_point_sample(xyz, config.tokens.centers)
        )
        if config.thinning:
            output_xyz = input_xyz[:, : config.thinning.centers]
            downsampling = Neighbourhoods.from_centers(output_xyz, input_xyz, config.thinning)
            layer_inputs = zip(
                [input_xyz, *[output_xyz] * len(config.masks)], config.masks, strict=False
            )
            encoder_biases = [
                AttentionBias.from_positions(layer_xyz, layer_xyz, config, mask_radius)
                for layer_xyz, mask_radius in layer_inputs
            ]
        else:
            downsampling = None
            encoder_biases = [
                AttentionBias.from_positions(input_xyz, input_xyz, config)
            ] * config.encoder_layers
        query_xyz = output_xyz[:, : config.queries]
        min_xyz, max_xyz = xyz.aminmax(dim=1, keepdim=True)
        return cls(
            Neighbourhoods.from_centers(input_xyz, xyz, config.tokens),
            downsampling,
            encoder_biases,
            AttentionBias.from_positions(query_xyz, query_xyz, config),
            AttentionBias.from_positions(query_xyz, output_xyz, config),
            query_xyz,
            (output_xyz - min_xyz) / (max_xyz - min_xyz).clamp(min=MIN_EXTENT),
        )


class Encoder(nn.Module):
    frequencies: Tensor  # [3, W / 2] random Fourier frequencies, stored with the weights

    def __init__(self, config: DetrConfig) -> None:
        super().__init__()
        self.tokeniser = SetAbstraction(None, config.tokens.widths)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.thinner = config.thinning and SetAbstraction(config.width, config.thinning.widths)
        self.projection = make_shared_mlp([config.width] * (1 + config.projection_layers))
        self.register_buffer("frequencies", torch.randn(3, config.width // 2))

    def forward(self, geometry: TokenGeometry) -> tuple[EncoderMemory, Tensor]:
        """Return the encoded tokens and the [B, K, W] position embeddings of the queries."""
        tokens = self.tokeniser(None, geometry.tokens)
        for layer_index, (layer, attention_bias) in enumerate(
            zip(self.layers, geometry.encoder_biases, strict=True)
        ):
            tokens = layer(tokens, attention_bias)
            if self.thinner and layer_index == 0:
                tokens = self.thinner(tokens, geometry.downsampling)
        tokens = self.projection(tokens)
        phase = (math.tau * geometry.normalised_xyz) @ self.frequencies
        position = torch.cat([phase.sin(), phase.cos()], dim=-1)
        memory = EncoderMemory(
            tokens + position, tokens, geometry.self_attention_bias, geometry.cross_attention_bias
        )
        return memory, position[:, : geometry.query_xyz.shape[1]]
