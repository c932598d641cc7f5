"""Online backup and restore of a registry. A backup is an embedded-mode data directory."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import Table, delete, func, insert, select
from sqlalchemy.orm import Session

from coteach3d.core.errors import BadInputError, ConflictError
from coteach3d.core.registry import backup_checksums, versions
from coteach3d.core.registry.db import dialects
from coteach3d.core.registry.db.corruption import CorruptDatabaseError
from coteach3d.core.registry.db.schema import Job, OrmBase, PendingDeletion, Version, get_utc_now
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.registry.storage.store import OBJECTS_DIRECTORY
from coteach3d.core.schemas.jobs import JobStatus
from coteach3d.core.settings import Settings

log = logging.getLogger(__name__)

RowsByTable = dict[Table, list[dict[str, Any]]]

BACKUP_TABLES = [
    table for table in OrmBase.metadata.sorted_tables if table is not PendingDeletion.__table__
]
FILE_COLUMNS = ("file", "labels_file")  # checkpoints are not backed up
SQLITE_FILENAMES = [dialects.SQLITE_FILENAME + suffix for suffix in ("", "-journal", "-wal")]
RESTORED_FILE_TTL = timedelta(days=30)  # far longer than a restore takes
SOURCE_REMEDY = "Pass the output of `coteach3d backup`, or the data directory of a stopped service."


def _read_snapshot(db: Session) -> RowsByTable:
    """Read all rows in primary key order, so that each follows the rows that it references."""
    return {
        table: [
            dict(row) for row in db.execute(select(table).order_by(*table.primary_key)).mappings()
        ]
        for table in BACKUP_TABLES
    }


def _get_file_keys(snapshot: RowsByTable) -> set[str]:
    rows = (row for table_rows in snapshot.values() for row in table_rows)
    return {key for row in rows for column in FILE_COLUMNS if (key := row.get(column))}


def _require_unused_registry(db: Session) -> None:
    job_count = db.scalars(select(func.count(Job.id))).one()
    version_count = db.scalars(select(func.count(Version.version))).one()
    if job_count or version_count > 1:
        raise ConflictError(
            f"the target registry already has jobs or versions (jobs: {job_count}, versions: "
            f"{version_count}); expected no job and at most the starter version",
            remedy="Restore into an empty database or data directory.",
        )


def _copy_files(source: Registry, target: Registry) -> tuple[RowsByTable, dict[str, str]]:
    """Copy files until a fresh snapshot of `source` references no uncopied file.

    Return that snapshot, and an error message, by key, for each file that is corrupt or missing.
    """
    copied_keys: set[str] = set()
    errors_by_key: dict[str, str] = {}
    while True:
        with source.read_transaction() as db:
            snapshot = _read_snapshot(db)
        snapshot_keys = _get_file_keys(snapshot)
        if not (pending_keys := snapshot_keys - copied_keys - errors_by_key.keys()):
            for key in copied_keys - snapshot_keys:
                target.store.delete(key)
            return snapshot, {
                key: message for key, message in errors_by_key.items() if key in snapshot_keys
            }
        for key in sorted(pending_keys):
            try:
                with files.open_verified_file(source.store, key) as content:
                    target.store.put(key, content)
                copied_keys.add(key)
            except files.CorruptFileError as error:  # or deleted since the snapshot
                errors_by_key[key] = str(error)


def _copy_registry(source: Registry, target: Registry) -> tuple[set[str], list[str]]:
    """Copy the files, then all rows in one transaction: an interrupted copy has no version.

    Return the keys of the copied files, and an error message for each other file.
    """
    target.store.ensure_exists()
    snapshot, errors_by_key = _copy_files(source, target)
    snapshot_keys = _get_file_keys(snapshot)
    for job_row in snapshot[OrmBase.metadata.tables[Job.__tablename__]]:
        job_row["checkpoint"] = None
        if job_row["status"] == JobStatus.RUNNING:
            job_row.update(
                status=JobStatus.QUEUED, lease_until=None, phase=None, eta_seconds=None, step=0
            )
    with target.write_transaction() as db:
        _require_unused_registry(db)
        for key in _get_file_keys(_read_snapshot(db)) - snapshot_keys:
            files.schedule_deletion(db, key)
        db.execute(delete(PendingDeletion).where(PendingDeletion.key.in_(snapshot_keys)))
        for table in reversed(BACKUP_TABLES):
            db.execute(delete(table))
        for table in filter(snapshot.get, BACKUP_TABLES):
            db.execute(insert(table), snapshot[table])
        dialects.sync_sequences(db)
    return snapshot_keys - errors_by_key.keys(), list(errors_by_key.values())


def _require_versions(registry: Registry, display_name: str, remedy: str) -> None:
    with registry.read_transaction() as db:
        if not db.scalar(select(func.count(Version.version))):
            raise BadInputError(
                "the database contains no version", file=display_name, remedy=remedy
            )


def create_backup(settings: Settings, output_directory: Path) -> list[str]:
    """Copy the registry of `settings` to `output_directory`, which must be missing or empty.

    Return an error message for each file that could not be copied.
    """
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise BadInputError(
            "the output directory is not empty",
            file=str(output_directory),
            remedy="Choose a new directory.",
        )
    source = Registry(settings)
    _require_versions(
        source, "the registry", "Set the COTEACH3D_* variables to the service's values."
    )
    target = Registry(settings.to_embedded_mode(output_directory))
    with target.write_transaction() as db:
        backup_checksums.set_backup_flag(db, True)
    copied_keys, error_messages = _copy_registry(source, target)
    backup_checksums.write_checksum_file(
        output_directory, {key: files.parse_sha256_from_key(key) for key in sorted(copied_keys)}
    )
    return error_messages


@contextmanager
def _open_backup(
    settings: Settings, backup_directory: Path, allow_corrupt: bool
) -> Iterator[Registry]:
    """Verify the backup in `backup_directory`, and yield its registry without modifying it."""
    database_path = backup_directory / dialects.SQLITE_FILENAME
    if not database_path.is_file():
        raise BadInputError(
            f"the backup directory has no {dialects.SQLITE_FILENAME}",
            file=str(backup_directory),
            remedy=SOURCE_REMEDY,
        )
    is_verified_or_allowed = allow_corrupt or backup_checksums.verify_checksums(
        backup_directory, include_objects=True
    )
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Open a copy of the database, since opening may upgrade its schema or replay its journal.
    with tempfile.TemporaryDirectory(dir=settings.data_dir) as temporary_path:
        working_directory = Path(temporary_path)
        for filename in SQLITE_FILENAMES:
            if (backup_directory / filename).exists():
                shutil.copyfile(backup_directory / filename, working_directory / filename)
        objects_directory = backup_directory.resolve() / OBJECTS_DIRECTORY
        (working_directory / OBJECTS_DIRECTORY).symlink_to(objects_directory)
        source = Registry(settings.to_embedded_mode(working_directory), upgrade=False)
        try:
            source.check_integrity()
        except CorruptDatabaseError as error:
            raise BadInputError(
                error.cause, file=str(database_path), remedy="Use another backup.", code=error.code
            ) from error
        with source.read_transaction() as db:
            if backup_checksums.has_backup_flag(db) and not is_verified_or_allowed:
                raise backup_checksums.CorruptBackupError(
                    "the file is missing", backup_directory / backup_checksums.CHECKSUM_FILENAME
                )
        source.upgrade_schema()
        _require_versions(source, str(backup_directory), SOURCE_REMEDY)
        yield source


def _rename_corrupt_database(registry: Registry, database_path: Path) -> None:
    """Rename the SQLite file `database_path` and its side files, so that no data is lost."""
    registry.engine.dispose()
    prefix = f"corrupt-{get_utc_now():%Y%m%dT%H%M%S%f}-"
    filenames = [*SQLITE_FILENAMES, backup_checksums.CHECKSUM_FILENAME]
    for path in filter(Path.exists, map(database_path.with_name, filenames)):
        path.rename(path.with_name(prefix + path.name))
    log.warning("renamed the corrupt %s to %s", database_path, prefix + database_path.name)


def _open_restore_target(settings: Settings) -> Registry:
    """Open the registry of `settings`, whose database may be missing, empty or corrupt."""
    target = Registry(settings, upgrade=False)
    try:
        target.check_integrity()
    except (CorruptDatabaseError, backup_checksums.CorruptBackupError):
        if not target.sqlite_path:
            raise
        _rename_corrupt_database(target, target.sqlite_path)
    target.upgrade_schema()
    with target.read_transaction() as db:
        _require_unused_registry(db)
    return target


def _stage_backup_files(source: Registry, target: Registry) -> None:
    """Record the files of `source` as staged, if `target` is a new registry.

    An interrupted restore then leaves it usable. One that has lost its records stays unusable.
    """
    if target.has_lost_records():
        return
    with source.read_transaction() as db:
        keys = _get_file_keys(_read_snapshot(db))
    with target.write_transaction() as db:
        for key in keys if versions.is_registry_empty(db) else ():
            files.schedule_deletion(db, key, RESTORED_FILE_TTL)


def restore_backup(
    settings: Settings, backup_directory: Path, allow_corrupt: bool = False
) -> list[str]:
    """Copy `backup_directory` to the registry of `settings`, which may hold only the starter.

    Unless `allow_corrupt`, first reject a backup that does not match its checksum file.
    Return an error message for each file that could not be copied.
    """
    with _open_backup(settings, backup_directory, allow_corrupt) as source:
        target = _open_restore_target(settings)
        _stage_backup_files(source, target)
        _, error_messages = _copy_registry(source, target)
    return error_messages
