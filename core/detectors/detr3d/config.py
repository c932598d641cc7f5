"""3DETR's config and presets. Field names are stored in model files."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from coteach3d.core.detectors.common.pointnet import SetAbstractionConfig
from coteach3d.core.detectors.config import DetectorConfig, Metres, PointCount, Width
from coteach3d.core.detectors.resolution import Resolution

LayerCount = Annotated[int, Field(ge=1, le=12)]
DropoutRate = Annotated[float, Field(ge=0, le=0.9)]


class DetrConfig(DetectorConfig, frozen=True):
    tokens: SetAbstractionConfig  # its last width is the transformer width
    attention_heads: int = Field(ge=1, le=16)
    encoder_layers: LayerCount
    encoder_width: Width  # hidden width of the encoder's feed-forward layers
    projection_layers: LayerCount
    queries: PointCount
    decoder_layers: LayerCount
    decoder_width: Width
    readout_layers: LayerCount
    dropout: DropoutRate = 0
    readout_dropout: DropoutRate = 0
    unit: Metres = 1  # unit of input positions and of predicted offsets
    # Masked encoder: downsampling after the first layer, and each layer's attention radius.
    thinning: SetAbstractionConfig | None = None
    masks: tuple[Metres, ...] = ()
    # For short schedules: each attention head's distance scale, and the queries matched per box.
    ranges: tuple[Metres, ...] = ()
    matches: int = Field(1, ge=1, le=8)

    @property
    def width(self) -> int:
        return self.tokens.widths[-1]

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        last_stage = self.thinning or self.tokens
        if last_stage.centers > self.tokens.centers:
            raise ValueError(
                f"thinning.centers is {last_stage.centers}; "
                f"expected at most tokens.centers ({self.tokens.centers})"
            )
        if self.queries > last_stage.centers:
            raise ValueError(
                f"queries is {self.queries}; expected at most the {last_stage.centers} tokens"
            )
        if self.width % (2 * self.attention_heads):
            raise ValueError(
                f"tokens.widths[-1] is {self.width}; "
                f"expected a multiple of 2 * attention_heads ({2 * self.attention_heads})"
            )
        if last_stage.widths[-1] != self.width:
            raise ValueError(
                f"thinning.widths[-1] is {last_stage.widths[-1]}; "
                f"expected tokens.widths[-1] ({self.width})"
            )
        mask_count = self.encoder_layers if self.thinning else 0
        if len(self.masks) != mask_count:
            raise ValueError(f"masks has {len(self.masks)} entries; expected {mask_count}")
        if len(self.ranges) not in (0, self.attention_heads):
            raise ValueError(
                f"ranges has {len(self.ranges)} entries; "
                f"expected 0 or attention_heads ({self.attention_heads})"
            )
        return self

    def scale_to_resolution(self, resolution: Resolution) -> "DetrConfig":
        """Scale by `resolution`. Attention is quadratic, so tokens grow as √point_count_scale."""
        count_scale = resolution.point_count_scale**0.5
        spacing_scale = resolution.voxel_scale * count_scale**0.5
        update = {
            "tokens": self.tokens.scale_sizes(spacing_scale, count_scale),
            "thinning": self.thinning and self.thinning.scale_sizes(spacing_scale, count_scale),
            "queries": round(self.queries * count_scale),
            "unit": self.unit * resolution.radius_scale,
            "masks": tuple(
                radius * max(spacing_scale, resolution.mid_radius_scale) for radius in self.masks
            ),
            "ranges": tuple(radius * resolution.mid_radius_scale for radius in self.ranges),
        }
        return self.model_copy(update=update)


PAPER_CONFIG = DetrConfig(
    tokens=SetAbstractionConfig(centers=2048, radius=0.2, neighbours=64, widths=(64, 128, 256)),
    attention_heads=4,
    encoder_layers=3,
    encoder_width=128,
    projection_layers=3,
    queries=128,
    decoder_layers=8,
    decoder_width=256,
    readout_layers=2,
    dropout=0.1,
    readout_dropout=0.3,
)
PAPER_MASKED_CONFIG = PAPER_CONFIG.model_copy(
    update={
        "thinning": SetAbstractionConfig(
            centers=1024, radius=0.4, neighbours=32, widths=(256, 256, 256)
        ),
        "masks": (0.16, 0.64, 1.44),
        "projection_layers": 2,
    }
)

SMALL_CONFIG = DetrConfig(
    tokens=SetAbstractionConfig(centers=256, radius=0.35, neighbours=32, widths=(32, 64, 96)),
    attention_heads=3,
    encoder_layers=3,
    encoder_width=128,
    projection_layers=1,
    queries=160,
    decoder_layers=3,
    decoder_width=128,
    readout_layers=1,
    ranges=(0.3, 0.6, 1.2),
    matches=4,
)
SMALL_MASKED_CONFIG = SMALL_CONFIG.model_copy(
    update={
        "tokens": SetAbstractionConfig(centers=384, radius=0.25, neighbours=24, widths=(32, 96)),
        "thinning": SetAbstractionConfig(centers=192, radius=0.5, neighbours=16, widths=(64, 96)),
        "masks": (0.5, 1.0, 1.5),
    }
)
