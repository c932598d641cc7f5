"""The server's response schemas: those of core.schemas with exact types, and the list pages."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, model_validator

from coteach3d.core.inference.pipeline import Detections
from coteach3d.core.model.upgrades import upgrade_manifest
from coteach3d.core.registry.db.schema import CheckSetSource, Job, Version
from coteach3d.core.schemas import health, registry
from coteach3d.core.schemas.base import SERVER_CONFIG
from coteach3d.core.schemas.choices import Preset
from coteach3d.core.schemas.frames import ESTIMATED_FIELD, FrameField
from coteach3d.core.schemas.jobs import JobKind, JobPhase, JobStatus


class ServerResponse(BaseModel):
    """The base class of the schemas that the client has no model of."""

    model_config = SERVER_CONFIG


class DetectResponse(Detections):
    """Also a valid label file."""

    estimated: list[FrameField] = ESTIMATED_FIELD  # type: ignore[assignment]
    version: int


class CurvePoint(ServerResponse):
    step: int
    losses: dict[str, float]
    pseudo_labels: float


class JobSummary(registry.JobSummary):
    model_config = SERVER_CONFIG

    kind: JobKind
    status: JobStatus
    phase: JobPhase | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_job_row(cls, job: Any) -> Any:
        """If `job` is a database row, return its columns and the fields derived from them."""
        if not isinstance(job, Job):
            return job
        has_succeeded = job.status == JobStatus.SUCCEEDED
        derived_fields = {
            "progress": job.step / job.steps if job.steps else float(has_succeeded),
            "losses": job.curve[-1]["losses"] if job.curve else {},
        }
        column_names = cls.model_fields.keys() - derived_fields.keys()
        return {name: getattr(job, name) for name in column_names} | derived_fields


class JobResponse(JobSummary):
    curve: list[CurvePoint]


class JobList(ServerResponse):
    jobs: list[JobSummary]
    next: int | None


class DatasetResponse(registry.StoredDataset):
    model_config = SERVER_CONFIG


class DatasetList(ServerResponse):
    datasets: list[DatasetResponse]
    next: str | None


class CheckSetResponse(ServerResponse):
    source: CheckSetSource
    scans: int
    boxes: dict[str, int]
    deleted_at: datetime | None


class CheckSetDeletionResponse(ServerResponse):
    """By version, the classes that no check set covers after the deletion."""

    unjudged: dict[int, list[str]]


class VersionResponse(registry.Version):
    model_config = SERVER_CONFIG

    kind: JobKind
    preset: Preset
    check_sets: list[CheckSetResponse]

    @classmethod
    def from_version(cls, version: Version) -> "VersionResponse":
        class_counts = {
            class_info["name"]: class_info["count"] for class_info in version.manifest["classes"]
        }
        derived_fields = {"classes": version.classes, "class_counts": class_counts}
        return cls.model_validate(
            upgrade_manifest(version.manifest) | vars(version) | derived_fields
        )


class ActivationResponse(registry.Activation):
    model_config = SERVER_CONFIG


class ActiveVersionResponse(ServerResponse):
    active: int


class ActivationList(ServerResponse):
    history: list[ActivationResponse]
    next: int | None


class VersionList(registry.VersionPointers):
    model_config = SERVER_CONFIG

    versions: list[VersionResponse]
    history: list[ActivationResponse]
    next: int | None


class ReadinessResponse(health.Readiness):
    """`active` is the version that this replica serves."""

    model_config = SERVER_CONFIG
