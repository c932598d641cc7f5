"""Base class of the detector configs: the heads and the classes that they report."""

from itertools import chain
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from coteach3d.core.detectors.resolution import Resolution
from coteach3d.core.geometry.class_labels import NO_CLASS

# Model files are untrusted input, and the kernels do not check bounds.
PointCount = Annotated[int, Field(ge=3, le=16_384)]
Width = Annotated[int, Field(ge=1, le=1024)]
Metres = Annotated[float, Field(ge=0.001, le=1000)]
MAX_HEADS = 1000


class DetectorConfig(BaseModel, frozen=True):
    # heads[head][block][row] is the class index that a classifier row reports, or NO_CLASS.
    heads: tuple[tuple[tuple[int, ...], ...], ...] = ((),)
    # The prior odds ratio of each head; see `Detector.set_prior_correction`.
    excess_odds: tuple[Annotated[float, Field(ge=1e-9, le=1e9)], ...] = (1,)
    facing: tuple[bool, ...] = ()  # for each class, whether its yaw is a facing direction

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        head_classes = [list(chain(*blocks)) for blocks in self.heads]
        reported_indices = set(chain(*head_classes)) - {NO_CLASS}
        if reported_indices != set(range(len(self.facing))):
            raise ValueError(
                f"heads report the class indices {sorted(reported_indices)}; "
                f"expected every index below {len(self.facing)}, the length of facing"
            )
        if self.facing and not all(head_classes):
            raise ValueError(f"heads[{head_classes.index([])}] has 0 rows; expected at least 1")
        if not 0 < len(self.heads) <= MAX_HEADS:
            raise ValueError(f"heads has {len(self.heads)} entries; expected 1 to {MAX_HEADS}")
        if len(self.excess_odds) != len(self.heads):
            raise ValueError(
                f"excess_odds has {len(self.excess_odds)} entries; "
                f"expected {len(self.heads)}, one per head"
            )
        return self

    def scale_to_resolution(self, resolution: Resolution) -> "DetectorConfig":
        """Return this config scaled by `resolution`. Weight shapes do not change."""
        raise NotImplementedError
