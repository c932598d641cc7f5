"""The checksum file of a backup, in the format of `sha256sum`.

It lists each object, then the database. A flag in the database's header records that the file
must exist, so a backup that has lost it is not mistaken for a data directory, which has neither.
A service removes both before it first writes to a backup.
"""

import io
import re
from pathlib import Path

from sqlalchemy.orm import Session

from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.registry.db.dialects import SQLITE_FILENAME
from coteach3d.core.registry.storage.store import OBJECTS_DIRECTORY, FileSystemStore, compute_sha256

CHECKSUM_FILENAME = "coteach3d-backup.sha256"
LINE_PATTERN = re.compile(
    rf"([0-9a-f]{{64}})  ({re.escape(SQLITE_FILENAME)}|{OBJECTS_DIRECTORY}/\w+/\w[\w.-]*)\n"
)


class CorruptBackupError(BadInputError):
    """A file of a backup is missing, or does not match its checksum."""

    code: str = ErrorCode.CORRUPT_DATA

    def __init__(self, cause: str, path: Path) -> None:
        super().__init__(
            f"the backup is altered or incomplete: {cause}",
            file=str(path),
            remedy="Use another backup, or copy what is intact with "
            "`coteach3d restore --allow-corrupt`.",
        )


def has_backup_flag(db: Session) -> bool:
    return bool(db.connection().exec_driver_sql("PRAGMA user_version").scalar())


def set_backup_flag(db: Session, is_backup: bool) -> None:
    db.connection().exec_driver_sql(f"PRAGMA user_version = {int(is_backup)}")


def _compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return compute_sha256(file)


def write_checksum_file(directory: Path, sha256_by_key: dict[str, str]) -> None:
    """Record the objects in `sha256_by_key`, and the database, of the backup in `directory`."""
    lines = [f"{sha256}  {OBJECTS_DIRECTORY}/{key}\n" for key, sha256 in sha256_by_key.items()]
    lines.append(f"{_compute_file_sha256(directory / SQLITE_FILENAME)}  {SQLITE_FILENAME}\n")
    FileSystemStore(directory).put(CHECKSUM_FILENAME, io.BytesIO("".join(lines).encode()))


def _read_checksum_file(path: Path) -> dict[str, str]:
    """Return each SHA-256 by relative path. A truncated file lacks the database's entry."""
    lines = path.read_bytes().decode("ascii", "replace").splitlines(keepends=True)
    sha256_by_path = {}
    for line_number, line in enumerate(lines, 1):
        if not (match := LINE_PATTERN.fullmatch(line)):
            raise CorruptBackupError(f"line {line_number} is not a checksum and a path", path)
        sha256_by_path[match[2]] = match[1]
    if SQLITE_FILENAME not in sha256_by_path:
        raise CorruptBackupError(f"the file has no entry for {SQLITE_FILENAME}", path)
    return sha256_by_path


def verify_checksums(directory: Path, include_objects: bool) -> bool:
    """Verify the backup in `directory`. Return False if it has no checksum file."""
    checksum_path = directory / CHECKSUM_FILENAME
    try:
        sha256_by_path = _read_checksum_file(checksum_path)
    except FileNotFoundError:
        return False
    for relative_path in sha256_by_path if include_objects else [SQLITE_FILENAME]:
        path = directory / relative_path
        if not path.is_file():
            raise CorruptBackupError("the file is missing", path)
        if _compute_file_sha256(path) != sha256_by_path[relative_path]:
            if not checksum_path.exists():  # a concurrent process has started to write
                return False
            raise CorruptBackupError("the file fails its checksum", path)
    return True
