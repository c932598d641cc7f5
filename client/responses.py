"""The client's additions to the response schemas in core.schemas."""

from typing import Any

from pydantic import Field

from coteach3d.core.schemas import registry
from coteach3d.core.schemas.detection import Detections
from coteach3d.core.schemas.evaluation import GateReport
from coteach3d.core.schemas.inspection import InspectionReport


def _parse_gate_report(metrics: dict[str, Any] | None) -> GateReport | None:
    report = (metrics or {}).get("gate")
    return GateReport.model_validate(report) if report else None


class Detection(Detections):
    version: int | None  # None from a model file, which has no version number


class JobResponse(registry.JobSummary):
    curve: list[dict[str, Any]] | None = None  # None in a list of jobs

    @property
    def gate(self) -> GateReport | None:
        """The promotion gate's report, or None if the gate did not run."""
        return _parse_gate_report(self.metrics)


class Version(registry.Version):
    @property
    def gate(self) -> GateReport | None:
        """The promotion gate's report, or None if the gate did not run."""
        return _parse_gate_report(self.metrics)


class Models(registry.VersionPointers):
    versions: list[Version]  # oldest first


class DatasetReport(InspectionReport):
    ok: bool  # whether a job would be queued
    picture: str | None = Field(None, repr=False)  # a data: URL
