"""The kinds, statuses and phases of a job."""

from enum import StrEnum


class JobKind(StrEnum):
    BASE = "base"
    INCREMENTAL = "incremental"
    EVALUATION = "evaluation"  # of jobs only; a version has one of the other kinds


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class JobPhase(StrEnum):
    """The stage that a running job is in."""

    PREPARING = "preparing"
    LABELLING = "labelling"
    TRAINING = "training"
    EVALUATING = "evaluating"
    GATING = "gating"
    PUBLISHING = "publishing"
