"""Checks of the database, the store and the broker. None changes what is stored."""

import io
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from sqlalchemy import false, update

from coteach3d.cli.doctor.results import CheckResult, make_failure, run_check
from coteach3d.core.errors import StorageError, UnavailableError
from coteach3d.core.jobs.notifier import create_celery_app
from coteach3d.core.model.serialization import load_model
from coteach3d.core.registry import activations, versions
from coteach3d.core.registry.db import migrate
from coteach3d.core.registry.db.dialects import SQLITE_FILENAME
from coteach3d.core.registry.db.schema import SCHEMA_REVISION, Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage.store import (
    OBJECTS_DIRECTORY,
    PROBE_KEY_PREFIX,
    FileSystemStore,
)
from coteach3d.core.settings import Settings

DIRECTORY_REMEDY = "Check the permissions and the free space of COTEACH3D_DATA_DIR."
POSTGRESQL_REMEDY = "Check COTEACH3D_DATABASE_URL, that the server runs, and the user's privileges."
S3_REMEDY = "Check the COTEACH3D_S3_* settings, and that the server runs."
BROKER_REMEDY = "Check COTEACH3D_BROKER_URL, and that Redis runs."
VERSION_REMEDY = "Restore the version from a backup, or activate another."


def _open_registry(settings: Settings, stack: ExitStack) -> Registry:
    """Open the registry in `settings.data_dir`, or in a temporary directory if it has none."""
    directory = settings.data_dir.resolve()
    sqlite_path = directory / SQLITE_FILENAME
    has_local_objects = FileSystemStore(directory / OBJECTS_DIRECTORY).has_objects()
    if not (sqlite_path.exists() or (has_local_objects and not settings.s3_endpoint)):
        existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=existing_directory)))
    registry = Registry(settings.model_copy(update={"data_dir": directory}), upgrade=False)
    if registry.sqlite_path:
        registry.database_name = str(sqlite_path)
    stack.callback(registry.engine.dispose)
    return registry


def _check_database(registry: Registry, can_list_store: bool) -> str:
    dialect = registry.engine.dialect.name
    registry.check_integrity()
    if can_list_store:
        registry.require_object_records()
    with registry.write_transaction() as db:
        is_current = migrate.is_schema_current(db.connection())
        if not is_current:
            migrate.upgrade_schema(db.connection())
        db.execute(update(Job).where(false()).values(step=0))  # needs the privilege to write
        db.rollback()
    return f"{dialect}, {'at' if is_current else 'can be migrated to'} revision {SCHEMA_REVISION}"


def _check_store(registry: Registry) -> str:
    object_key = PROBE_KEY_PREFIX + secrets.token_hex(8)
    content = secrets.token_bytes(64)
    registry.store.ensure_exists()
    registry.store.put(object_key, io.BytesIO(content))
    try:
        with registry.store.open(object_key) as file:
            if file.read() != content:
                raise UnavailableError(
                    "the content read differs from the content written", file=object_key
                )
    finally:
        registry.store.delete(object_key)
    location = f"bucket {registry.s3.service_bucket}" if registry.s3 else "the data directory"
    return f"wrote, read and deleted an object in {location}"


def _check_deletion(registry: Registry) -> CheckResult:
    from coteach3d.core.registry.storage import s3  # slow to import

    assert isinstance(registry.store, s3.S3Store)
    try:
        warning = registry.store.check_retention()
    except StorageError as error:
        return make_failure("deletion", error, S3_REMEDY)
    if warning:
        return CheckResult("deletion", "warning", warning, s3.RETENTION_REMEDY)
    return CheckResult("deletion", "ok", "the bucket retains no deleted file")


def _check_active_version(registry: Registry) -> str:
    with registry.read_transaction() as db:
        if not migrate.is_schema_current(db.connection()) or versions.is_registry_empty(db):
            return "not read: the service has yet to create or migrate the registry"
        version = activations.get_active_version(db)
    load_model(versions.read_model_file(registry.store, version), torch.device("cpu"))
    return f"version {version.version} passes its checksum and loads"


def check_registry(settings: Settings) -> Iterator[CheckResult]:
    with ExitStack() as stack:
        try:
            registry = _open_registry(settings, stack)
        except Exception as error:
            yield make_failure("data directory", error, DIRECTORY_REMEDY)
            return
        database_remedy = POSTGRESQL_REMEDY if settings.database_url else DIRECTORY_REMEDY
        store_remedy = S3_REMEDY if registry.s3 else DIRECTORY_REMEDY
        store_result = run_check("store", partial(_check_store, registry), store_remedy)
        can_list_store = store_result.status == "ok" or not registry.s3
        database_result = run_check(
            "database", partial(_check_database, registry, can_list_store), database_remedy
        )
        yield from (database_result, store_result)
        if registry.s3 and store_result.status == "ok":
            yield _check_deletion(registry)
        if database_result.status == store_result.status == "ok":
            yield run_check(
                "active version", partial(_check_active_version, registry), VERSION_REMEDY
            )
        else:
            yield CheckResult("active version", "skipped", "an earlier check failed")


def check_broker(settings: Settings) -> CheckResult:
    if not (url := settings.broker_url):
        return CheckResult("broker", "skipped", "none is set, so workers poll the database")

    def check_connection() -> str:
        with create_celery_app(url.get_secret_value()).connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
        return "connected to Redis"

    return run_check("broker", check_connection, BROKER_REMEDY)
