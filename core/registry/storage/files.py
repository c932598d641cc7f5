"""Staging, checksums and garbage collection, which keep the store consistent with the database.

No transaction spans both. A file is written once, under a unique key that contains its SHA-256.
While no row references it, a `PendingDeletion` row holds the time at which it may be deleted.
A crash therefore leaves neither a dangling reference nor a leaked file, and garbage collection
never deletes a file that the database has no record of.
"""

import io
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import PurePosixPath
from typing import BinaryIO

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from coteach3d.core.errors import ErrorCode, StorageError
from coteach3d.core.registry.db.dialects import get_database_time
from coteach3d.core.registry.db.schema import CheckSet, Dataset, Job, PendingDeletion, Version
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage.store import Store, compute_sha256

STAGED_FILE_TTL = timedelta(days=1)
MAX_CONCURRENT_DELETIONS = 8
DELETION_BATCH_SIZE = 100
KEY_COLUMNS = (Version.file, CheckSet.file, Dataset.file, Job.labels_file, Job.checkpoint)


def parse_sha256_from_key(key: str) -> str:
    return PurePosixPath(key).stem.partition("-")[0]


def schedule_deletion(db: Session, key: str | None, delay: timedelta = timedelta()) -> None:
    """Let `collect_garbage` delete the unreferenced file `key` after `delay`. Ignore None."""
    if key:
        db.merge(PendingDeletion(key=key, delete_at=get_database_time(db) + delay))


@contextmanager
def stage_file(registry: Registry, key_template: str, content: BinaryIO | bytes) -> Iterator[str]:
    """Store `content` and yield its key, for `commit_file`. Example template: `models/{}.zip`."""
    stream = io.BytesIO(content) if isinstance(content, bytes) else content
    key = key_template.format(f"{compute_sha256(stream)}-{secrets.token_hex(8)}")
    with registry.write_transaction() as db:
        schedule_deletion(db, key, STAGED_FILE_TTL)
    try:
        registry.store.put(key, stream)
        yield key
    except Exception:
        # Only expire the row: the commit may have succeeded although its response was lost.
        with suppress(StorageError), registry.write_transaction() as db:
            db.execute(
                update(PendingDeletion)
                .where(PendingDeletion.key == key)
                .values(delete_at=get_database_time(db))
            )
        raise


def commit_file(db: Session, key: str) -> str:
    """Retain the staged file `key`, and return `key`. Reference it in the same transaction."""
    pending_deletion = db.get(PendingDeletion, key)
    if pending_deletion is None or pending_deletion.delete_at <= get_database_time(db):
        raise StorageError("the staged file expired before it was committed", file=key)
    db.delete(pending_deletion)
    return key


def is_file_referenced(db: Session, key: str | None) -> bool:
    """Return whether a row references `key`, which is false once it is deleted or replaced."""
    return any(db.scalar(select(column).where(column == key).limit(1)) for column in KEY_COLUMNS)


def list_expired_keys(db: Session) -> Sequence[str]:
    """Return up to DELETION_BATCH_SIZE keys whose deletion time has passed."""
    query = select(PendingDeletion.key).where(PendingDeletion.delete_at <= get_database_time(db))
    return db.scalars(query.limit(DELETION_BATCH_SIZE)).all()


def delete_files(store: Store, keys: Sequence[str]) -> None:
    with ThreadPoolExecutor(MAX_CONCURRENT_DELETIONS) as executor:
        list(executor.map(store.delete, keys))


def collect_garbage(registry: Registry) -> None:
    """Delete every file whose deletion time has passed."""
    while True:
        # Take the write lock, so that no concurrent `commit_file` is retaining one of these keys.
        with registry.write_transaction() as db:
            expired_keys = list_expired_keys(db)
        if not expired_keys:
            return
        delete_files(registry.store, expired_keys)
        with registry.write_transaction() as db:
            db.execute(delete(PendingDeletion).where(PendingDeletion.key.in_(expired_keys)))


class CorruptFileError(StorageError):
    """A stored file is missing, or does not match the SHA-256 in its key."""

    code: str = ErrorCode.CORRUPT_DATA


def open_verified_file(store: Store, key: str, remedy: str | None = None) -> BinaryIO:
    """Open `key`. Raise CorruptFileError, with `remedy`, if it is missing or fails its checksum."""
    try:
        file = store.open(key)
    except FileNotFoundError as error:
        raise CorruptFileError(
            "the file is missing from the store", file=key, remedy=remedy
        ) from error
    if compute_sha256(file) != parse_sha256_from_key(key):
        file.close()
        raise CorruptFileError("it fails its checksum", file=key, remedy=remedy)
    file.seek(0)
    return file


def read_verified_file(store: Store, key: str, remedy: str | None = None) -> bytes:
    with open_verified_file(store, key, remedy) as file:
        return file.read()


def open_referenced_file(
    registry: Registry, get_key: Callable[[Session], str | None], remedy: str | None = None
) -> BinaryIO | None:
    """Open and verify the file whose key `get_key` reads from a row; None if the key is None.

    If the file is replaced between reading the key and opening it, open the replacement.
    """

    def read_key() -> str | None:
        with registry.read_transaction() as db:
            return get_key(db)

    while key := read_key():
        try:
            return open_verified_file(registry.store, key, remedy)
        except CorruptFileError:
            if key == read_key():
                raise
    return None
