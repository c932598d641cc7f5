"""Response schemas of the registry's records: jobs, versions, activations and datasets."""

from datetime import datetime
from typing import Any

from pydantic import Field

from coteach3d.core.schemas.base import JsonObject, ResponseModel

# In the response to a dataset's deletion: the versions whose check sets still hold its scans.
REMAINING_CHECK_SETS_HEADER = "X-Remaining-Check-Sets"


class JobSummary(ResponseModel):
    """A job without its loss curve."""

    id: str
    kind: str  # a JobKind
    status: str  # a JobStatus
    phase: str | None = None  # a JobPhase, while the job is running
    classes: list[str]
    parent: int | None
    dataset: str | None  # the dataset's SHA-256
    validation: str | None
    source: str | None
    device: str | None
    attempts: int
    progress: float = Field(json_schema_extra={"readOnly": True})
    step: int
    steps: int | None
    eta_seconds: float | None
    losses: dict[str, float] = Field(json_schema_extra={"readOnly": True})
    version: int | None
    promoted: bool
    reason: str | None
    warnings: list[str]
    error: str | None
    metrics: dict[str, Any] | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Version(ResponseModel):
    version: int
    parent: int | None
    kind: str  # a JobKind
    classes: list[str]
    class_counts: dict[str, int]
    metrics: dict[str, Any]
    preset: str | None = None  # a Preset; None from a service that does not report it
    architecture: dict[str, Any]
    preprocessing: dict[str, Any]
    settings: dict[str, Any]
    sha256: str
    dataset: str | None
    job: str | None
    imported: bool
    check_sets: list[JsonObject]
    created_at: datetime


class VersionPointers(ResponseModel):
    """The active version, and the version that a rollback would activate."""

    active: int
    rollback_to: int | None


class Activation(ResponseModel):
    version: int
    reason: str
    at: datetime


class StoredDataset(ResponseModel):
    sha256: str
    size: int  # bytes
    created_at: datetime
