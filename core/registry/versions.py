"""Model versions and their files. A deleted version keeps its row, for lineage and history."""

from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from coteach3d.core.errors import ErrorCode, NotFoundError
from coteach3d.core.model.checksum import add_checksum
from coteach3d.core.registry import activations
from coteach3d.core.registry.db.schema import MAX_INTEGER_ID, CheckSet, CheckSetSource, Version
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.registry.storage.store import Store
from coteach3d.core.schemas.jobs import JobKind

KEY_TEMPLATE = "models/{}.safetensors"
STORED_VERSIONS_QUERY = select(Version).where(Version.file.is_not(None))


def get_version(db: Session, version_number: int, include_deleted: bool = False) -> Version:
    version = db.get(Version, version_number) if 0 < version_number <= MAX_INTEGER_ID else None
    if version is None:
        raise NotFoundError(
            f"there is no version {version_number}",
            remedy="GET /models lists the versions.",
            code=ErrorCode.VERSION_NOT_FOUND,
        )
    if not (version.file or include_deleted):
        raise NotFoundError(
            f"version {version_number} was deleted",
            remedy="GET /models lists the stored versions.",
            code=ErrorCode.VERSION_DELETED,
        )
    return version


def get_lineage(db: Session, version: Version) -> list[Version]:
    """Return `version` and its ancestors, newest first, including deleted versions."""
    lineage = [version]
    while lineage[-1].parent:
        lineage.append(db.get_one(Version, lineage[-1].parent))
    return lineage


def read_model_file(store: Store, version: Version) -> bytes:
    assert version.file
    remedy = f"Restore version {version.version}'s file from a backup, or use another version."
    return files.read_verified_file(store, version.file, remedy)


def add_version(db: Session, staged_key: str, **columns: Any) -> Version:
    """Insert a version with the next number, the model file `staged_key`, and `columns`."""
    # A PostgreSQL sequence skips values after a crash. Rows are never deleted, so max + 1 is new.
    version_number = 1 + (db.scalar(select(func.max(Version.version))) or 0)
    version = Version(
        version=version_number,
        file=files.commit_file(db, staged_key),
        sha256=files.parse_sha256_from_key(staged_key),
        **columns,
    )
    db.add(version)
    db.flush()
    return version


def add_imported_version(
    registry: Registry, model_file: bytes, manifest: dict[str, Any]
) -> Version:
    """Add `model_file` as an inactive base version: an export has no parent or check sets."""
    with (
        files.stage_file(registry, KEY_TEMPLATE, model_file) as staged_key,
        registry.write_transaction() as db,
    ):
        version = add_version(db, staged_key, kind=JobKind.BASE, manifest=manifest, imported=True)
        db.refresh(version)
    return version


def is_registry_empty(db: Session) -> bool:
    return db.scalar(select(Version.version).limit(1)) is None


def add_starter(registry: Registry, model_file: bytes, manifest: dict[str, Any]) -> None:
    """Add and activate `model_file` as version 1 if the registry is empty."""
    with registry.read_transaction() as db:
        if not is_registry_empty(db):
            return
    check_set_report = manifest["metrics"]["check_set"]
    box_counts = {name: score["boxes"] for name, score in check_set_report["classes"].items()}
    check_set = CheckSet(
        source=CheckSetSource.SIMULATED,
        scans=check_set_report["scans"],
        boxes=box_counts,
        set_aside=[],
    )
    registry.store.ensure_exists()
    with (
        files.stage_file(registry, KEY_TEMPLATE, add_checksum(model_file)) as staged_key,
        registry.write_transaction() as db,
    ):
        if is_registry_empty(db):
            starter = add_version(
                db, staged_key, kind=JobKind.BASE, manifest=manifest, check_sets=[check_set]
            )
            activations.activate_version(db, starter, "the starter model, in an empty registry")
        else:
            files.schedule_deletion(db, staged_key)
