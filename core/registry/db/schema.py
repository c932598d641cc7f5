"""The registry's tables. A change here needs a revision in migrations/."""

import re
import uuid
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    ForeignKey,
    MetaData,
    String,
    TypeDecorator,
    false,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from coteach3d.core.schemas.jobs import JobKind, JobStatus


class CheckSetSource(StrEnum):
    HELD_OUT = "held out"
    VALIDATION = "validation"
    SIMULATED = "simulated"  # the starter's check set, which is generated on demand


SCHEMA_REVISION = "0005"
MAX_INTEGER_ID = 2**31 - 1
UNFINISHED_STATUSES = (JobStatus.QUEUED, JobStatus.RUNNING)
AUTOINCREMENT_TABLE_ARGS = {"sqlite_autoincrement": True}


def get_utc_now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """A datetime that is read back in UTC. SQLite does not store the time zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


class SanitisedText(TypeDecorator[str]):
    """Text with NUL (rejected by PostgreSQL) and lone surrogates replaced by U+FFFD."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and re.sub("[\0\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", value)


class OrmBase(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        datetime: UtcDateTime,
        str: SanitisedText,
        dict[str, Any]: JSON(none_as_null=True),
        dict[str, int]: JSON,
        list[str]: JSON,
        list[dict[str, Any]]: JSON,
    }


class PendingDeletion(OrmBase):
    """A stored file that no other row references: see `storage.files`."""

    __tablename__ = "loose_files"

    key: Mapped[str] = mapped_column(primary_key=True)
    delete_at: Mapped[datetime] = mapped_column(index=True)


class Dataset(OrmBase):
    """An uploaded zip archive, unmodified, or the snapshot of an S3 source."""

    __tablename__ = "datasets"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    file: Mapped[str | None]  # None once deleted
    size: Mapped[int] = mapped_column(BigInteger)  # bytes
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class CheckSet(OrmBase):
    """Labelled scans on which the gate evaluates `version` and its descendants."""

    __tablename__ = "check_sets"
    __table_args__ = AUTOINCREMENT_TABLE_ARGS

    id: Mapped[int] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(ForeignKey("versions.version"), index=True)
    source: Mapped[str]
    file: Mapped[str | None]  # None if simulated or deleted
    scans: Mapped[int]
    boxes: Mapped[dict[str, int]]  # the box count of each labelled class
    # The label files, in the version's dataset, that were excluded from training.
    set_aside: Mapped[list[str]]
    deleted_at: Mapped[datetime | None]


class Version(OrmBase):
    """A model version. The row is immutable, except that deletion clears `file`."""

    __tablename__ = "versions"
    __table_args__ = AUTOINCREMENT_TABLE_ARGS

    version: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    parent: Mapped[int | None] = mapped_column(ForeignKey("versions.version"))
    sha256: Mapped[str]  # of the model file
    file: Mapped[str | None]  # None once deleted
    manifest: Mapped[dict[str, Any]]  # a copy of that file's metadata
    dataset: Mapped[str | None] = mapped_column(ForeignKey("datasets.sha256"))
    job: Mapped[str | None] = mapped_column(unique=True)
    imported: Mapped[bool] = mapped_column(default=False, server_default=false())
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    check_sets: Mapped[list[CheckSet]] = relationship(lazy="selectin", order_by=CheckSet.id)

    @property
    def classes(self) -> list[str]:
        return [class_info["name"] for class_info in self.manifest["classes"]]

    @property
    def is_starter(self) -> bool:
        return self.job is None and not self.imported


class Activation(OrmBase):
    """The append-only activation history. The last row references the active version."""

    __tablename__ = "activations"
    __table_args__ = AUTOINCREMENT_TABLE_ARGS

    id: Mapped[int] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(ForeignKey("versions.version"))
    # The activation whose version a rollback from this activation restores.
    returns_to: Mapped[int | None] = mapped_column(ForeignKey("activations.id"))
    reason: Mapped[str]
    at: Mapped[datetime] = mapped_column(default=get_utc_now)

    model: Mapped[Version] = relationship(lazy="joined")


class Job(OrmBase):
    __tablename__ = "jobs"
    __table_args__ = AUTOINCREMENT_TABLE_ARGS

    position: Mapped[int] = mapped_column(primary_key=True)  # in the queue
    id: Mapped[str] = mapped_column(unique=True, default=lambda: uuid.uuid4().hex)
    kind: Mapped[str]
    status: Mapped[str] = mapped_column(default=JobStatus.QUEUED, index=True)
    dataset: Mapped[str | None] = mapped_column(ForeignKey("datasets.sha256"))
    validation: Mapped[str | None] = mapped_column(ForeignKey("datasets.sha256"))
    source: Mapped[str | None]  # the s3:// URL that its dataset was copied from
    classes: Mapped[list[str]]
    options: Mapped[dict[str, Any]]  # see core.jobs.options
    # The version to extend, initialise from or evaluate. For an increment, claiming may set it.
    parent: Mapped[int | None] = mapped_column(ForeignKey("versions.version"))
    started_under: Mapped[int | None] = mapped_column(ForeignKey("activations.id"))

    attempts: Mapped[int] = mapped_column(default=0)  # also the fencing token
    interruptions: Mapped[int] = mapped_column(default=0)  # since the last checkpoint
    lease_until: Mapped[datetime | None]
    checkpoint: Mapped[str | None]  # the checkpoint file's key in the store
    labels_file: Mapped[str | None]  # see generated_labels
    device: Mapped[str | None]

    phase: Mapped[str | None]  # a JobPhase; None unless the job is running
    step: Mapped[int] = mapped_column(default=0)
    steps: Mapped[int | None]
    eta_seconds: Mapped[float | None]
    curve: Mapped[list[dict[str, Any]]] = mapped_column(default=list)

    version: Mapped[int | None] = mapped_column(ForeignKey("versions.version"))
    promoted: Mapped[bool] = mapped_column(default=False)
    reason: Mapped[str | None]
    warnings: Mapped[list[str]] = mapped_column(default=list)
    error: Mapped[str | None]
    metrics: Mapped[dict[str, Any] | None]

    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    @property
    def requires_training(self) -> bool:
        return self.kind != JobKind.EVALUATION and bool(self.classes)

    def mark_finished(self, status: JobStatus) -> None:
        """Set the terminal `status`, and clear the fields that describe a running job."""
        self.status = status
        self.finished_at = get_utc_now()
        self.lease_until = None
        self.phase = None
        self.eta_seconds = None
        self.reason = None


class Submission(OrmBase):
    """Maps an Idempotency-Key, or a manifest in the inbox, to its job."""

    __tablename__ = "submissions"

    key: Mapped[str] = mapped_column(primary_key=True)
    fingerprint: Mapped[str] = mapped_column(index=True)
    job: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
