"""3DETR's transformer layers. Shape letters: K queries, T keys, H attention heads, W channels."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from coteach3d.core.detectors.detr3d.config import DetrConfig

MASKED_LOGIT = -1e4
MIN_DISTANCE_BIAS = -30  # a lower logit gives denormal attention weights, which are slow
MAX_UNFUSED_TOKENS = 512  # applies on CPU only


@dataclass(frozen=True, slots=True)
class AttentionBias:
    """Query and key positions, and the distance-dependent bias of their attention logits."""

    query_xyz: Tensor  # [B, K, 3] in units of `config.unit`
    key_xyz: Tensor  # [B, T, 3]
    bias: Tensor | None  # [B, H or 1, K, T]

    @classmethod
    def from_positions(
        cls,
        query_xyz: Tensor,
        key_xyz: Tensor,
        config: DetrConfig,
        mask_radius: float | None = None,
    ) -> "AttentionBias":
        """Build the bias from `query_xyz` [B, K, 3] and `key_xyz` [B, T, 3] in metres.

        Pairs at least `mask_radius` metres apart are masked.
        """
        bias = None
        if config.ranges or mask_radius:
            # Subtract per axis: a matrix product would lose too much precision on a GPU.
            x, y, z = (
                query_xyz[:, None, :, None, axis] - key_xyz[:, None, None, :, axis]
                for axis in range(3)
            )
            squared_distance = x.square_().addcmul_(y, y).addcmul_(z, z)
            mask_bias = (
                (squared_distance >= mask_radius**2) * MASKED_LOGIT
                if mask_radius
                else squared_distance.new_zeros(())
            )
            distance_biases = [
                (squared_distance * (-1 / radius**2)).clamp_(min=MIN_DISTANCE_BIAS)
                for radius in config.ranges
            ]
            bias = (
                torch.cat(distance_biases, dim=1).add_(mask_bias) if distance_biases else mask_bias
            )
        return cls(query_xyz / config.unit, key_xyz / config.unit, bias)


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float
) -> Tensor:
    """Use fused attention, except for few tokens on a CPU, where it is 2 to 3 times slower."""
    if query.is_cpu and key.shape[2] <= MAX_UNFUSED_TOKENS:
        logits = (query * query.shape[-1] ** -0.5) @ key.mT
        return (
            functional.dropout((logits if bias is None else logits.add_(bias)).softmax(-1), dropout)
            @ value
        )
    return functional.scaled_dot_product_attention(query, key, value, bias, dropout)


def _make_xavier_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight)
    return layer


class Attention(nn.Module):
    """Multi-head attention. With `config.ranges`, values also encode their relative position."""

    def __init__(self, config: DetrConfig) -> None:
        super().__init__()
        self._head_count = config.attention_heads
        self._dropout = config.dropout
        self.query, self.key, self.value, self.out = (
            _make_xavier_linear(config.width, config.width) for _ in range(4)
        )
        self.place = nn.Linear(3, config.width, bias=False) if config.ranges else None

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_bias: AttentionBias
    ) -> Tensor:
        """Attend from `queries` [B, K, W] to `keys` and `values` [B, T, W]; return [B, K, W]."""
        values = self.value(values)
        dropout = self._dropout * self.training
        if self.place:
            values = values + self.place(attention_bias.key_xyz)
        query, key, value = (
            projected_features.unflatten(-1, (self._head_count, -1)).transpose(1, 2)
            for projected_features in (self.query(queries), self.key(keys), values)
        )
        attended_features = _compute_attention(query, key, value, attention_bias.bias, dropout)
        attended_features = attended_features.transpose(1, 2).flatten(2)
        if self.place:  # attention weights sum to 1, so this leaves the mean relative position
            attended_features = attended_features - self.place(attention_bias.query_xyz)
        return functional.dropout(self.out(attended_features), dropout)


def _make_feed_forward(config: DetrConfig, hidden_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(config.width),
        _make_xavier_linear(config.width, hidden_width),
        nn.ReLU(inplace=True),
        nn.Dropout(config.dropout),
        _make_xavier_linear(hidden_width, config.width),
        nn.Dropout(config.dropout),
    )


class EncoderLayer(nn.Module):
    def __init__(self, config: DetrConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.attention = Attention(config)
        self.feed_forward = _make_feed_forward(config, config.encoder_width)

    def forward(self, tokens: Tensor, attention_bias: AttentionBias) -> Tensor:
        normalised_tokens = self.norm(tokens)
        tokens = tokens + self.attention(
            normalised_tokens, normalised_tokens, normalised_tokens, attention_bias
        )
        return tokens + self.feed_forward(tokens)


@dataclass(frozen=True, slots=True)
class EncoderMemory:
    """The encoder output and attention biases that the decoder reads."""

    keys: Tensor  # [B, T, W] tokens plus position embeddings
    values: Tensor  # [B, T, W] tokens
    self_attention_bias: AttentionBias
    cross_attention_bias: AttentionBias


class DecoderLayer(nn.Module):
    def __init__(self, config: DetrConfig) -> None:
        super().__init__()
        self.self_norm = nn.LayerNorm(config.width)
        self.self_attention = Attention(config)
        self.cross_norm = nn.LayerNorm(config.width)
        self.cross_attention = Attention(config)
        self.feed_forward = _make_feed_forward(config, config.decoder_width)

    def forward(self, state: Tensor, queries: Tensor, memory: EncoderMemory) -> Tensor:
        normalised_tokens = self.self_norm(state)
        tokens_with_position = normalised_tokens + queries
        state = state + self.self_attention(
            tokens_with_position,
            tokens_with_position,
            normalised_tokens,
            memory.self_attention_bias,
        )
        tokens_with_position = self.cross_norm(state) + queries
        state = state + self.cross_attention(
            tokens_with_position, memory.keys, memory.values, memory.cross_attention_bias
        )
        return state + self.feed_forward(state)
