"""Publishing a job's version: one transaction adds it, promotes it and finishes the job."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from coteach3d.core.registry import activations, check_sets, jobs, versions
from coteach3d.core.registry.db.schema import CheckSet, CheckSetSource, Job, Version
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.schemas.choices import PromotionPolicy
from coteach3d.core.schemas.jobs import JobKind, JobStatus

MAX_LISTED_REASONS = 5


@dataclass(frozen=True, slots=True)
class CheckSetCandidate:
    """A serialised check set that has not been stored."""

    source: CheckSetSource
    content: bytes
    scan_count: int
    box_counts: dict[str, int]  # by labelled class
    excluded_scan_names: Sequence[str] = ()

    def to_row(self, file_key: str) -> CheckSet:
        return CheckSet(
            source=self.source,
            file=file_key,
            scans=self.scan_count,
            boxes=self.box_counts,
            set_aside=list(self.excluded_scan_names),
        )


@dataclass(frozen=True, slots=True)
class VersionCandidate:
    model_file: bytes
    manifest: dict[str, Any]
    check_sets: Sequence[CheckSetCandidate]
    gate_failure_reasons: Sequence[str]


def _describe_gate_outcome(failure_reasons: Sequence[str]) -> str:
    if not failure_reasons:
        return "it passed the gate"
    summary = "; ".join(failure_reasons[:MAX_LISTED_REASONS])
    if (omitted_count := len(failure_reasons) - MAX_LISTED_REASONS) > 0:
        summary += f"; and {omitted_count} more"
    return f"it failed the gate: {summary}"


def _get_promotion_blocker(db: Session, job: Job) -> str | None:
    """Return why `promote=auto` must not activate the version of `job`, regardless of the gate."""
    activation = activations.get_latest_activation(db)
    if activation.id != job.started_under:
        return "the active version was changed while the job ran"
    if job.kind == JobKind.INCREMENTAL and activation.version != job.parent:
        return f"its parent, version {job.parent}, is not active"
    if job.kind == JobKind.BASE and not activation.model.is_starter:
        return f"a new base would replace the classes of version {activation.version}"
    return None


def _complete_job(
    db: Session, job: Job, version: Version, candidate: VersionCandidate, promote: PromotionPolicy
) -> None:
    """Mark `job` succeeded, and activate `version` if the policy `promote` allows it."""
    job.mark_finished(JobStatus.SUCCEEDED)
    job.version = version.version
    job.metrics = candidate.manifest["metrics"]
    promotion_blocker = (
        _get_promotion_blocker(db, job) if promote == "auto" else f"promote={promote}"
    )
    job.promoted = promote == "always" or not (promotion_blocker or candidate.gate_failure_reasons)
    reason_parts = filter(
        None, (promotion_blocker, _describe_gate_outcome(candidate.gate_failure_reasons))
    )
    job.reason = f"{'activated' if job.promoted else 'kept inactive'}: {'; '.join(reason_parts)}"
    if job.promoted:
        activations.activate_version(db, version, f"job {job.id} {job.reason}")


def publish_version(
    registry: Registry, lease: jobs.Lease, candidate: VersionCandidate, promote: PromotionPolicy
) -> None:
    """Store `candidate` as a new version, apply the policy `promote`, and finish the leased job."""
    with ExitStack() as stack:

        def stage_file(key_template: str, content: bytes) -> str:
            return stack.enter_context(files.stage_file(registry, key_template, content))

        model_key = stage_file(versions.KEY_TEMPLATE, candidate.model_file)
        # Read the file back, so that an unreadable model is never activated.
        files.read_verified_file(registry.store, model_key)
        staged_check_sets = [
            (check_set, stage_file(check_sets.KEY_TEMPLATE, check_set.content))
            for check_set in candidate.check_sets
        ]
        with registry.write_transaction() as db:
            job = jobs.get_leased_job(db, lease)
            version = versions.add_version(
                db,
                model_key,
                kind=job.kind,
                parent=job.parent if job.kind == JobKind.INCREMENTAL else None,
                manifest=candidate.manifest,
                dataset=job.dataset,
                job=job.id,
                check_sets=[
                    check_set.to_row(files.commit_file(db, key))
                    for check_set, key in staged_check_sets
                ],
            )
            _complete_job(db, job, version, candidate, promote)
