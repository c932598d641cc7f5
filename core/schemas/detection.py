"""Response schemas of a detection."""

from coteach3d.core.schemas.base import ResponseModel
from coteach3d.core.schemas.frames import ESTIMATED_FIELD, ResponsePose

DEFAULT_MIN_SCORE = 0.5

Vector = tuple[float, float, float]


class Box(ResponseModel):
    """A detected box, in the frame and unit of the scan."""

    label: str
    center: Vector
    size: Vector  # along yaw, across it, and along up
    yaw: float  # radians
    score: float
    rotation: tuple[tuple[float, ...], ...] | None = None  # 3x3, in a tilted frame; overrides yaw


class Detections(ResponseModel):
    boxes: list[Box]  # by descending score
    warnings: list[str]
    unit: str  # a Unit
    up: str  # an UpAxis
    pose: ResponsePose = None
    estimated: list[str] = ESTIMATED_FIELD  # FrameField values; an older server sends none
