"""The frame fields of a response: `unit`, `up`, `pose` and `estimated`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

FrameField = Literal["unit", "up", "pose"]

ResponsePose = Annotated[
    Sequence[Sequence[float]] | None,
    Field(
        exclude_if=lambda pose: pose is None,
        description="World from scan. Absent for a level scan without a declared pose",
    ),
]
ESTIMATED_FIELD: Any = Field(
    [], description="Those of unit, up and pose that were estimated rather than declared"
)


def compute_tilt_degrees(up: str, pose: Sequence[Sequence[float]]) -> float:
    """Return the angle by which `pose`, a 3x3 or 4x4 world from scan, moves the axis `up`."""
    axis_index = "xyz".index(up[-1])
    return math.degrees(math.acos(min(max(pose[axis_index][axis_index], -1), 1)))
