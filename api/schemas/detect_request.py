"""The options of a detection. Unlike the other request schemas, they need no torch."""

from pydantic import ConfigDict, Field

from coteach3d.core.io.options import ScanOptions
from coteach3d.core.schemas.detection import DEFAULT_MIN_SCORE
from coteach3d.core.schemas.option_names import StrictOptions


class RequestModel(StrictOptions):
    model_config = ConfigDict(allow_inf_nan=False)


class DetectRequest(RequestModel, ScanOptions):
    min_score: float = Field(DEFAULT_MIN_SCORE, ge=0, le=1)
    version: int | None = Field(None, description="By default, the active version")
