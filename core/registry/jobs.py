"""The job queue, stored in the database. A worker runs a job under a renewable lease."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from coteach3d.core.errors import ConflictError, ErrorCode, NotFoundError
from coteach3d.core.registry import activations
from coteach3d.core.registry.db.dialects import get_database_time
from coteach3d.core.registry.db.schema import UNFINISHED_STATUSES, Job, Version, get_utc_now
from coteach3d.core.schemas.jobs import JobKind, JobPhase, JobStatus
from coteach3d.core.settings import Settings


class LeaseLostError(Exception):
    """The job was cancelled or has finished, or the lease has expired."""


@dataclass(frozen=True, slots=True)
class Lease:
    job_id: str
    attempt: int  # the fencing token


def get_job(db: Session, job_id: str) -> Job:
    job = db.scalar(select(Job).where(Job.id == job_id))
    if job is None:
        raise NotFoundError(
            f"there is no job {job_id}",
            remedy="GET /jobs lists the job ids.",
            code=ErrorCode.JOB_NOT_FOUND,
        )
    return job


def list_unfinished_jobs(db: Session) -> Sequence[Job]:
    """Return the queued and running jobs, in queue order."""
    return db.scalars(
        select(Job).where(Job.status.in_(UNFINISHED_STATUSES)).order_by(Job.position)
    ).all()


def count_jobs_by_status(db: Session) -> dict[str, int]:
    return dict(db.execute(select(Job.status, func.count()).group_by(Job.status)).all())


def get_max_queue_wait(db: Session) -> timedelta:
    """Return the age of the oldest queued job, or zero if none is queued."""
    created_at = db.scalar(select(func.min(Job.created_at)).where(Job.status == JobStatus.QUEUED))
    return get_utc_now() - created_at if created_at else timedelta()


def cancel_job(db: Session, job_id: str) -> Job:
    """Cancel job `job_id` immediately. Its worker's next write raises LeaseLostError."""
    job = get_job(db, job_id)
    if job.status in UNFINISHED_STATUSES:
        job.mark_finished(JobStatus.CANCELLED)
        job.reason = "cancelled on request"
    elif job.status != JobStatus.CANCELLED:
        raise ConflictError(
            f"job {job_id} has already {job.status}",
            remedy="POST /rollback reverts the activation of a version.",
            code=ErrorCode.JOB_FINISHED,
        )
    return job


def _is_lease_expired(db: Session, job: Job) -> bool:
    return job.lease_until is not None and job.lease_until < get_database_time(db)


def get_leased_job(db: Session, lease: Lease) -> Job:
    """Return the job if `lease` is valid. Call this in every write transaction of a worker.

    Raise LeaseLostError if the job is not running, `job.attempts` differs from `lease.attempt`,
    or `job.lease_until` has passed.
    """
    job = get_job(db, lease.job_id)
    if (
        job.status != JobStatus.RUNNING
        or job.attempts != lease.attempt
        or _is_lease_expired(db, job)
    ):
        raise LeaseLostError(lease)
    return job


def renew_lease(db: Session, job: Job, settings: Settings) -> None:
    job.lease_until = get_database_time(db) + timedelta(seconds=settings.lease_seconds)


def fail_job(job: Job, error_message: str) -> None:
    job.mark_finished(JobStatus.FAILED)
    job.error = error_message
    job.reason = error_message


def requeue_job(job: Job) -> None:
    """Return `job` to the queue. It keeps its position and its checkpoint."""
    job.status = JobStatus.QUEUED
    job.lease_until = None
    job.phase = None
    job.eta_seconds = None


def interrupt_job(job: Job, cause: str, settings: Settings) -> None:
    """Requeue `job`, or fail it after `settings.max_attempts` consecutive interruptions."""
    job.interruptions += 1
    if job.interruptions < settings.max_attempts:
        requeue_job(job)
        job.reason = f"attempt {job.attempts} was interrupted: {cause}"
    else:
        fail_job(
            job, f"failed after {job.interruptions} consecutive interruptions; last cause: {cause}"
        )


def _warn_about_unpromoted_classes(db: Session, job: Job, parent: Version) -> None:
    """Add a warning to `job` if `parent` lacks classes of the preceding, unpromoted job."""
    earlier_jobs_query = select(Job).where(
        Job.position < job.position, Job.kind != JobKind.EVALUATION, Job.dataset.is_not(None)
    )
    previous_job = db.scalar(earlier_jobs_query.order_by(Job.position.desc()).limit(1))
    if previous_job is None or previous_job.promoted:
        return
    class_names = parent.classes + job.classes
    if missing_classes := [name for name in previous_job.classes if name not in class_names]:
        warning = (
            f"job {previous_job.id} was not promoted, "
            f"so this version lacks {', '.join(missing_classes)}"
        )
        job.warnings = [*job.warnings, warning]


def _record_job_start(db: Session, job: Job) -> None:
    """Record the first start of `job`. An increment with no parent gets the active version."""
    activation = activations.get_latest_activation(db)
    job.started_at = get_utc_now()
    job.started_under = activation.id
    if job.kind == JobKind.INCREMENTAL and job.parent is None:
        job.parent = activation.version
        _warn_about_unpromoted_classes(db, job, activation.model)


def _find_runnable_job(jobs: Sequence[Job]) -> Job | None:
    """Return the first runnable job. An increment waits for all earlier training jobs."""
    has_earlier_training = False
    for job in jobs:
        is_blocked = job.kind == JobKind.INCREMENTAL and has_earlier_training
        if job.status == JobStatus.QUEUED and not is_blocked:
            return job
        has_earlier_training |= job.status in UNFINISHED_STATUSES and job.kind != JobKind.EVALUATION
    return None


def has_claimable_job(db: Session) -> bool:
    """Return whether `claim_job` would modify any job."""
    jobs = list_unfinished_jobs(db)
    return any(_is_lease_expired(db, job) for job in jobs) or _find_runnable_job(jobs) is not None


def claim_job(db: Session, settings: Settings) -> Lease | None:
    """Interrupt the jobs whose leases have expired, then lease the next runnable job, if any."""
    jobs = list_unfinished_jobs(db)
    for expired_job in (job for job in jobs if _is_lease_expired(db, job)):
        interrupt_job(expired_job, "its worker did not renew the lease", settings)
    if not (job := _find_runnable_job(jobs)):
        return None
    if job.started_at is None:
        _record_job_start(db, job)
    job.status = JobStatus.RUNNING
    job.phase = JobPhase.PREPARING
    job.attempts += 1
    renew_lease(db, job, settings)
    return Lease(job.id, job.attempts)
