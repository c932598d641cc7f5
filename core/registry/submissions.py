"""Idempotent job submission: a repeated request, on any replica, yields the same job."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import BinaryIO

from sqlalchemy import select
from sqlalchemy.orm import Session

from coteach3d.core.errors import ConflictError
from coteach3d.core.registry import datasets, jobs, versions
from coteach3d.core.registry.db.schema import Job, Submission
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.schemas.jobs import JobStatus


@dataclass(frozen=True, slots=True)
class IdempotencyRecord:
    key: str  # identifies a request and its retries
    fingerprint: str  # a hash of the request's content
    strict: bool = True  # whether reusing `key` with a different `fingerprint` is an error


def find_existing_job(db: Session, record: IdempotencyRecord) -> Job | None:
    """Return the job recorded for `record.key`, if any."""
    submission = db.get(Submission, record.key)
    if submission is None:
        return None
    if record.strict and submission.fingerprint != record.fingerprint:
        raise ConflictError(
            f"the Idempotency-Key was used for another request, which created job {submission.job}",
            remedy="Use a new Idempotency-Key for each new request.",
        )
    return jobs.get_job(db, submission.job)


def find_recorded_keys(db: Session, idempotency_keys: Collection[str]) -> set[str]:
    """Return the subset of `idempotency_keys` that already have a job."""
    return set(db.scalars(select(Submission.key).where(Submission.key.in_(list(idempotency_keys)))))


def list_jobs_by_fingerprint(db: Session, fingerprint: str) -> Sequence[Job]:
    """Return the jobs recorded with `fingerprint` that are neither failed nor cancelled."""
    query = (
        select(Job)
        .join(Submission)
        .where(Submission.fingerprint == fingerprint)
        .where(Job.status.not_in((JobStatus.FAILED, JobStatus.CANCELLED)))
    )
    return db.scalars(query).all()


def link_to_job(db: Session, record: IdempotencyRecord, job: Job) -> None:
    """Map `record.key` to the existing `job`."""
    db.merge(Submission(key=record.key, fingerprint=record.fingerprint, job=job.id))


def enqueue_job(
    registry: Registry,
    job: Job,
    record: IdempotencyRecord | None = None,
    dataset: BinaryIO | None = None,
    validation_dataset: BinaryIO | None = None,
) -> Job:
    """Store the archives `dataset` and `validation_dataset`, and add `job` to the queue.

    Return `job`, or the existing job if `record.key` already has one.
    """
    with ExitStack() as stack:
        staged_datasets = {
            column: stack.enter_context(datasets.stage_dataset(registry, content))
            for column, content in (("dataset", dataset), ("validation", validation_dataset))
            if content
        }
        with registry.write_transaction() as db:
            if record and (existing_job := find_existing_job(db, record)):
                for staged_dataset in staged_datasets.values():
                    files.schedule_deletion(db, staged_dataset.key)
                return existing_job
            if job.parent:
                # Raises if the parent was deleted after the request was validated.
                versions.get_version(db, job.parent)
            for column, staged_dataset in staged_datasets.items():
                setattr(job, column, datasets.commit_dataset(db, staged_dataset))
            db.add(job)
            db.flush()
            if record:
                db.add(Submission(key=record.key, fingerprint=record.fingerprint, job=job.id))
    return job
