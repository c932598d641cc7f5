"""The `Registry` handle: a database engine with its transactions, and an object store."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import exc
from sqlalchemy.orm import Session

from coteach3d.core.errors import OutageError
from coteach3d.core.registry import backup_checksums
from coteach3d.core.registry.db import corruption, dialects, migrate
from coteach3d.core.registry.storage.store import OBJECTS_DIRECTORY, FileSystemStore, Store
from coteach3d.core.settings import Settings

if TYPE_CHECKING:
    from coteach3d.core.registry.storage.s3 import S3

SQLITE_REMEDY = "Stop the service, and restore a backup with `coteach3d restore`."
POSTGRES_REMEDY = (
    "Check that URL, or restore a backup into an empty database with `coteach3d restore`."
)


class Registry:
    def __init__(self, settings: Settings, upgrade: bool = True) -> None:
        """Open the registry. If `upgrade` is false, neither connect nor check the schema."""
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # For temporary files. The system's temporary directory may be backed by memory.
        self.scratch_directory = settings.data_dir
        self.s3: S3 | None = None
        self.store: Store = FileSystemStore(settings.data_dir / OBJECTS_DIRECTORY)
        if settings.s3_endpoint:
            from coteach3d.core.registry.storage import s3  # slow to import

            self.s3 = s3.S3(settings)
            self.store = s3.S3Store(self.s3)
        self.engine = dialects.open_engine(settings)
        self.sqlite_path: Path | None = None
        self.database_name = "COTEACH3D_DATABASE_URL"  # for error messages
        if not settings.database_url:
            self.sqlite_path = settings.data_dir / dialects.SQLITE_FILENAME
            self.database_name = str(self.sqlite_path)
        self._is_unmodified_backup = False
        if upgrade:
            self.check_integrity()
            self.require_object_records()
            self.upgrade_schema()

    def _make_corruption_error(self, cause: str) -> corruption.CorruptDatabaseError:
        remedy = SQLITE_REMEDY if self.sqlite_path else POSTGRES_REMEDY
        return corruption.CorruptDatabaseError(cause, file=self.database_name, remedy=remedy)

    def _is_sqlite_file_missing(self) -> bool:
        """Check this before a connection that must not create the file."""
        return self.sqlite_path is not None and not self.sqlite_path.exists()

    def _check_database(self) -> None:
        with self._open_unchecked_session(dialects.begin_read_transaction) as db:
            if fault := corruption.find_corruption(db.connection(), self.sqlite_path):
                raise self._make_corruption_error(f"the database is corrupt ({fault})")

    def check_integrity(self) -> None:
        """Raise CorruptDatabaseError, or CorruptBackupError if the database is a backup's."""
        if self.sqlite_path:
            backup_checksums.verify_checksums(self.sqlite_path.parent, include_objects=False)
        if not self._is_sqlite_file_missing():
            self._check_database()

    def _has_object_records(self) -> bool:
        if self._is_sqlite_file_missing():
            return False
        with self.read_transaction() as db:
            return corruption.has_object_records(db.connection())

    def has_lost_records(self) -> bool:
        """Return whether the database is empty although the store is not.

        The store is queried only if the database is empty.
        """
        # Query the database again: a concurrent first start may have written to both meanwhile.
        return (
            not self._has_object_records()
            and self.store.has_objects()
            and not self._has_object_records()
        )

    def require_object_records(self) -> None:
        """Raise CorruptDatabaseError if `has_lost_records`."""
        if self.has_lost_records():
            state = "missing" if self._is_sqlite_file_missing() else "empty"
            location = f"bucket {self.s3.service_bucket}" if self.s3 else f"{OBJECTS_DIRECTORY}/"
            raise self._make_corruption_error(
                f"the database is {state}, although {location} holds the files of a registry"
            )

    def upgrade_schema(self) -> None:
        """Create or migrate the schema. Call this before the first write that commits."""
        with self.read_transaction() as db:
            is_current = migrate.is_schema_current(db.connection())
            if self.sqlite_path:
                self._is_unmodified_backup = backup_checksums.has_backup_flag(db)
        if not is_current:
            with self.write_transaction() as db:
                migrate.upgrade_schema(db.connection())

    @contextmanager
    def _open_unchecked_session(
        self, begin_transaction: Callable[[Session], None]
    ) -> Iterator[Session]:
        """Yield a session that commits on success. Translate outages and reported corruption."""
        try:
            with Session(self.engine, expire_on_commit=False) as db:
                begin_transaction(db)
                yield db
                db.commit()
        except exc.TimeoutError as error:
            raise OutageError("all connections to the database are busy") from error
        except exc.NoResultFound as error:
            raise self._make_corruption_error(
                "the database is corrupt (a required row is missing)"
            ) from error
        except exc.DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            if corruption.is_corruption_error(error):
                raise self._make_corruption_error(f"the database is corrupt ({cause})") from error
            if not (isinstance(error, exc.OperationalError) or error.connection_invalidated):
                raise
            raise OutageError(f"the database cannot be used ({cause})") from error

    @contextmanager
    def _open_session(self, begin_transaction: Callable[[Session], None]) -> Iterator[Session]:
        """Also check the database after an error that decoding a corrupt value would raise."""
        try:
            with self._open_unchecked_session(begin_transaction) as db:
                yield db
        except (ValueError, TypeError):
            self._check_database()
            raise

    def _remove_backup_checksums(self) -> None:
        """Convert a backup to a data directory, since a write invalidates its checksums."""
        with self._open_session(dialects.begin_write_transaction) as db:
            (self.scratch_directory / backup_checksums.CHECKSUM_FILENAME).unlink(missing_ok=True)
            backup_checksums.set_backup_flag(db, False)
        self._is_unmodified_backup = False

    def write_transaction(self) -> AbstractContextManager[Session]:
        """Open a transaction that holds the global write lock. Do no store I/O inside it."""
        if self._is_unmodified_backup:
            self._remove_backup_checksums()
        return self._open_session(dialects.begin_write_transaction)

    def read_transaction(self) -> AbstractContextManager[Session]:
        """Open a transaction that reads a consistent snapshot."""
        return self._open_session(dialects.begin_read_transaction)
