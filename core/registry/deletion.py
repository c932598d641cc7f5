"""Deletion of versions, check sets and datasets, with checks that they are not in use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import and_, or_, select
from sqlalchemy.orm import Session

from coteach3d.core.errors import ConflictError, ErrorCode, NotFoundError, StorageError
from coteach3d.core.registry import (
    activations,
    check_sets,
    datasets,
    generated_labels,
    jobs,
    versions,
)
from coteach3d.core.registry.db.schema import (
    CheckSet,
    CheckSetSource,
    Job,
    PendingDeletion,
    Version,
    get_utc_now,
)
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.registry.storage.sources import UPLOADS_PREFIX
from coteach3d.core.registry.storage.store import REGISTRY_PREFIX

UNFINISHED_JOB_REMEDY = "Wait for the job to finish, or cancel the job."


@contextmanager
def _open_deletion_transaction(registry: Registry) -> Iterator[Session]:
    """Open a write transaction, and collect garbage after it commits."""
    with registry.write_transaction() as db:
        yield db
    with suppress(StorageError):  # a worker retries the collection
        files.collect_garbage(registry)


def _release_file(db: Session, row: Version | CheckSet) -> None:
    files.schedule_deletion(db, row.file)
    row.file = None


def _delete_check_set_files(db: Session, version: Version) -> None:
    """Mark the check sets of `version` deleted. Replay still needs their `set_aside` column."""
    for check_set in check_sets.list_retained_check_sets(version):
        check_set.deleted_at = get_utc_now()
        _release_file(db, check_set)


def _is_subtree_stored(db: Session, version: Version) -> bool:
    """Return whether `version` or any of its descendants still has a model file."""
    children = db.scalars(select(Version).where(Version.parent == version.version)).all()
    return bool(version.file) or any(_is_subtree_stored(db, child) for child in children)


def delete_check_set(registry: Registry, version_number: int) -> dict[int, list[str]]:
    """Delete the check sets of version `version_number`.

    Return, for each version that loses coverage, the classes that no check set covers now.
    """
    with _open_deletion_transaction(registry) as db:
        target_version = versions.get_version(db, version_number, include_deleted=True)
        stored_versions = db.scalars(versions.STORED_VERSIONS_QUERY).all()
        if not check_sets.list_retained_check_sets(target_version):
            raise NotFoundError(
                f"version {version_number} has no check set",
                remedy="GET /models lists the check sets of each version.",
                code=ErrorCode.CHECK_SET_NOT_FOUND,
            )
        previous_uncovered_classes = {
            version.version: check_sets.find_uncovered_classes(db, version)
            for version in stored_versions
        }
        _delete_check_set_files(db, target_version)
        return {
            version.version: class_names
            for version in stored_versions
            if (class_names := check_sets.find_uncovered_classes(db, version))
            != previous_uncovered_classes[version.version]
        }


def delete_version(registry: Registry, version_number: int) -> None:
    """Delete a version's model file. Its check sets are retained while a descendant is stored."""
    with _open_deletion_transaction(registry) as db:
        version = versions.get_version(db, version_number)
        rollback_target = activations.get_rollback_target(db)
        if version is activations.get_active_version(db):
            raise ConflictError(
                f"version {version_number} is active", remedy="Activate another version first."
            )
        if rollback_target and version is rollback_target.model:
            raise ConflictError(
                f"version {version_number} is the version that a rollback would restore",
                remedy="Retry the deletion after the next activation.",
            )
        for job in jobs.list_unfinished_jobs(db):
            if job.parent == version_number:
                raise ConflictError(
                    f"job {job.id} needs version {version_number}", remedy=UNFINISHED_JOB_REMEDY
                )
        _release_file(db, version)
        for ancestor in versions.get_lineage(db, version):
            if _is_subtree_stored(db, ancestor):
                break
            _delete_check_set_files(db, ancestor)


def _list_presigned_upload_keys(db: Session, bucket: str, sha256: str) -> list[str]:
    """Return the keys of the presigned uploads that dataset `sha256` was copied from."""
    upload_keys: list[str] = []
    store_url = f"s3://{bucket}/{REGISTRY_PREFIX}"
    is_upload = Job.source.startswith(store_url + UPLOADS_PREFIX, autoescape=True)
    for source_url in db.scalars(select(Job.source).where(Job.dataset == sha256, is_upload)).all():
        key = str(source_url).removeprefix(store_url).rstrip("/")
        is_under_key = PendingDeletion.key.startswith(f"{key}/", autoescape=True)
        upload_keys += db.scalars(
            select(PendingDeletion.key).where(or_(PendingDeletion.key == key, is_under_key))
        )
    return upload_keys


def _find_versions_with_scans(db: Session, sha256: str) -> list[int]:
    """Return the numbers of the versions whose check sets hold scans of dataset `sha256`."""
    is_from_dataset = or_(
        and_(CheckSet.source == CheckSetSource.HELD_OUT, Job.dataset == sha256),
        and_(CheckSet.source == CheckSetSource.VALIDATION, Job.validation == sha256),
    )
    query = (
        select(CheckSet.version)
        .join(Version)
        .join(Job, Job.id == Version.job)
        .where(CheckSet.file.is_not(None), is_from_dataset)
    )
    return sorted(set(db.scalars(query)))


def delete_dataset(registry: Registry, sha256: str) -> list[int]:
    """Delete dataset `sha256`: its archive, its presigned uploads and its generated labels.

    Return the versions whose check sets still hold scans of it, which the gate needs.
    """
    with _open_deletion_transaction(registry) as db:
        dataset = datasets.get_dataset(db, sha256)
        for job in jobs.list_unfinished_jobs(db):
            if sha256 in (job.dataset, job.validation):
                raise ConflictError(
                    f"job {job.id} needs dataset {sha256}", remedy=UNFINISHED_JOB_REMEDY
                )
        files.schedule_deletion(db, dataset.file)
        dataset.file = None
        generated_labels.delete_labels_for_dataset(db, sha256)
        s3 = registry.s3
        upload_keys = _list_presigned_upload_keys(db, s3.service_bucket, sha256) if s3 else []
        version_numbers = _find_versions_with_scans(db, sha256)
    # Their rows remain until they expire: a presigned URL may still write to them again.
    with suppress(StorageError):
        files.delete_files(registry.store, upload_keys)
    return version_numbers
