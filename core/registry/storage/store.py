"""The `Store` protocol, whose writes are atomic, and its file system implementation."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from coteach3d.core.errors import StorageError

PROBE_KEY_PREFIX = "probe-"
OBJECTS_DIRECTORY = "objects"  # the store, in the data directory
REGISTRY_PREFIX = "registry/"  # separates the store from users' objects in the same bucket


class Store(Protocol):
    """A key-value store of files. Each method may raise StorageError."""

    def ensure_exists(self) -> None:
        """Create the directory or bucket if it is missing. Raise if it is unreachable."""

    def has_objects(self) -> bool:
        """Return whether the store holds any file. A missing directory or bucket holds none."""

    def put(self, key: str, content: BinaryIO) -> None: ...

    def open(self, key: str) -> BinaryIO:
        """Return a seekable file. Raise FileNotFoundError if `key` is missing."""

    def delete(self, key: str) -> None:
        """Delete `key` if it exists, and any partial file that an interrupted `put` left."""


class FileSystemStore:
    def __init__(self, root_directory: Path) -> None:
        self._root_directory = root_directory

    def ensure_exists(self) -> None:
        self._root_directory.mkdir(parents=True, exist_ok=True)

    def has_objects(self) -> bool:
        paths = self._root_directory.rglob("*")
        return any(path.is_file() and not path.name.startswith(PROBE_KEY_PREFIX) for path in paths)

    def _get_partial_path(self, key: str) -> Path:
        return self._root_directory / f"{key}.partial"

    def put(self, key: str, content: BinaryIO) -> None:
        target_path = self._root_directory / key
        partial_path = self._get_partial_path(key)
        with translate_write_errors(key):
            target_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial_path.open("wb") as file:
                    content.seek(0)
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                partial_path.replace(target_path)
            finally:
                partial_path.unlink(missing_ok=True)
            # Make the rename durable before a committed row references the file.
            directory_fd = os.open(target_path.parent, os.O_RDONLY)
            os.fsync(directory_fd)
            os.close(directory_fd)

    def open(self, key: str) -> BinaryIO:
        return (self._root_directory / key).open("rb")

    def delete(self, key: str) -> None:
        for path in (self._root_directory / key, self._get_partial_path(key)):
            path.unlink(missing_ok=True)


def compute_sha256(content: BinaryIO) -> str:
    content.seek(0)
    return hashlib.file_digest(content, "sha256").hexdigest()  # type: ignore[call-overload]


@contextmanager
def translate_write_errors(file_name: str) -> Iterator[None]:
    """Convert an OSError to a StorageError about `file_name`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"the file cannot be written: {error.strerror}",
            file=file_name,
            remedy="Check the free space and the permissions of the data directory.",
        ) from error


@contextmanager
def create_temporary_file(directory: Path) -> Iterator[BinaryIO]:
    """Yield an unnamed file in `directory`. On success, rewind it and leave it open."""
    file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    try:
        yield file
        file.seek(0)
    except BaseException:
        file.raw.close()  # closing the buffer would retry the failed write
        raise
