"""Schemas of the `metrics` of jobs and versions: evaluation scores and the gate report."""

from typing import Literal

from pydantic import Field

from coteach3d.core.schemas.base import ResponseModel

GateOutcome = Literal["held", "forgotten", "learnt", "not learnt", "no evidence"]


class ClassScore(ResponseModel):
    """One class's metrics. AP, precision and recall are in percent.

    `found` and `false` count true and false positives at the default score and IoU 0.25.
    """

    boxes: int
    ap25: float
    ap50: float
    found: int
    false: int
    precision: float | None
    recall: float


class EvaluationReport(ResponseModel):
    """Classes without ground-truth boxes are in `not_scored`, and excluded from the means."""

    scans: int
    classes: dict[str, ClassScore]
    map25: float
    map50: float
    not_scored: list[str]


class ClassGateResult(ResponseModel):
    outcome: GateOutcome | str  # a later server may add outcomes
    reason: str | None = None
    candidate: ClassScore | None = None
    # By version, on the same scans: the parent, and the first version that had the class.
    before: dict[int, ClassScore] = Field(default_factory=dict)
    judged_by: list[str] = Field(default_factory=list)  # "3d boxes", "2d boxes" or both


class GateReport(ResponseModel):
    passed: bool
    reasons: list[str]
    classes: dict[str, ClassGateResult]
