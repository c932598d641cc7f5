"""Dataset files in a directory or a zip archive: reading without extraction, and writing."""

import os
import stat
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import BinaryIO

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.limits import MAX_DATASET_FILES, MAX_EXPANDED_BYTES
from coteach3d.core.runtime.memory import MAX_IN_PROCESS_BYTES, require_memory

ENCRYPTED_FLAG = 1
UTF8_FLAG = 1 << 11
UNIX_MODE_SHIFT = 16  # bits, in a zip entry's `external_attr`
LOCAL_HEADER_SIGNATURE = b"PK\x03\x04"
HEADER_OFFSET_POSITION = 42  # bytes from the start of a central directory record
SYSTEM_DIRECTORIES = ("__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")
LISTED_ENTRY_BYTES = 1_000  # the memory of one entry in the listing of a zip
MEMBER_BYTES = 3_000  # the memory of one file in the listing and the index of a dataset
MIN_DIRECTORY_RECORD_BYTES = 46  # in a zip's central directory
# MAX_DATASET_FILES records with names of 1,024 bytes fit in this.
MAX_CENTRAL_DIRECTORY_BYTES = 256 << 20
MAX_IN_PROCESS_DIRECTORY_BYTES = 64 << 10  # listing holds the GIL


@dataclass(frozen=True, slots=True)
class ArchiveMember:
    """A lazily read file of a dataset."""

    path: PurePosixPath  # relative to the dataset root
    size: int  # bytes
    _read_bytes: Callable[[int], bytes]  # returns the first N bytes
    is_link: bool = False  # an unfollowed symbolic link, whose content is its target's path
    _read_hooks: tuple[Callable[["ArchiveMember", int], None], ...] = ()  # newest first

    def add_read_hook(self, hook: Callable[["ArchiveMember", int], None]) -> "ArchiveMember":
        """Return a copy that calls `hook` with itself and the byte count before each read."""
        return replace(self, _read_hooks=(hook, *self._read_hooks))

    def read(self, max_bytes: int) -> bytes:
        """Return the whole file. Raise TooLargeError if it exceeds `max_bytes` bytes."""
        if self.size > max_bytes:
            raise TooLargeError(
                f"the file size {self.size:,} exceeds the limit of {max_bytes:,} bytes",
                file=str(self.path),
                remedy="Split or downsample the scan.",
            )
        return self.read_prefix(self.size)

    def read_prefix(self, byte_count: int) -> bytes:
        """Return at most the first `byte_count` bytes."""
        byte_count = min(byte_count, self.size)
        for hook in self._read_hooks:
            hook(self, byte_count)
        try:
            return self._read_bytes(byte_count)
        except MemoryError:
            raise
        except Exception as error:  # each decompressor raises its own exception types
            raise BadInputError(
                f"the file cannot be read: {error}",
                file=str(self.path),
                remedy="Create the zip again.",
            ) from error


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_DIRECTORIES


def _get_sort_key(member: ArchiveMember) -> tuple[str, ...]:
    """Return a key with the order of `member.path`, whose own comparison is slow."""
    return member.path.parts


def _filter_hidden_members(members: list[ArchiveMember]) -> list[ArchiveMember]:
    """Sort `members` by path, and drop dotfiles and the contents of SYSTEM_DIRECTORIES."""
    visible_members = (member for member in members if not any(map(_is_hidden, member.path.parts)))
    return sorted(visible_members, key=_get_sort_key)


def _read_file(file: Path, byte_count: int) -> bytes:
    with file.open("rb") as stream:
        return stream.read(byte_count)


def make_file_member(file: Path, directory: Path) -> ArchiveMember:
    """Wrap `file` as a member whose path is relative to `directory`."""
    path = PurePosixPath(*file.relative_to(directory).parts)
    return ArchiveMember(path, file.stat().st_size, partial(_read_file, file))


def _make_link_member(link: Path, directory: Path) -> ArchiveMember:
    path = PurePosixPath(*link.relative_to(directory).parts)
    target = os.fsencode(link.readlink())
    return ArchiveMember(path, len(target), lambda byte_count: target[:byte_count], is_link=True)


def _list_children(directory: Path) -> list[Path]:
    try:
        return sorted(child for child in directory.iterdir() if not _is_hidden(child.name))
    except OSError as error:
        raise BadInputError(
            f"the directory cannot be read: {error.strerror}",
            file=str(directory),
            remedy="Check its permissions, or move it elsewhere.",
        ) from error


def _iter_directory_members(root: Path) -> Iterator[ArchiveMember]:
    """Yield the files under `root`, visiting each directory once."""
    visited_directories: set[Path] = set()  # resolved
    # Links are queued last, so a directory that needs no link is listed under its own path.
    pending_directories = deque([root])
    while pending_directories:
        directory = pending_directories.pop()
        target = directory.resolve()
        if directory is not root and (
            target in visited_directories
            or any(path.resolve().is_relative_to(target) for path in (root, directory.parent))
        ):
            if directory.is_symlink():
                yield _make_link_member(directory, root)
            continue
        visited_directories.add(target)
        for child in _list_children(directory):
            if child.is_file():
                yield make_file_member(child, root)
            elif child.is_dir() and child.is_symlink():
                pending_directories.appendleft(child)
            elif child.is_dir():
                pending_directories.append(child)
            elif child.is_symlink():
                yield _make_link_member(child, root)


def list_directory_members(directory: Path) -> list[ArchiveMember]:
    """Return the non-hidden files under `directory`, recursively, sorted by path.

    Symbolic links are followed, also out of `directory`, so it must not come from a request.
    A link that is broken, or leads to an ancestor or to a directory that is already listed, is
    returned with `is_link` set.
    """
    return sorted(_iter_directory_members(directory), key=_get_sort_key)


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, byte_count: int) -> bytes:
    # A bounded read keeps an entry that understates its size from expanding in memory.
    with archive.open(entry) as stream:
        return stream.read(byte_count)


def _decode_entry_name(entry: zipfile.ZipInfo) -> str:
    """Return the entry's name. macOS and Info-ZIP write UTF-8 without setting UTF8_FLAG."""
    with suppress(UnicodeError):
        if not entry.flag_bits & UTF8_FLAG:
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _make_zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> ArchiveMember:
    path = PureWindowsPath(_decode_entry_name(entry))  # parses both separators and drive letters
    if path.anchor or ".." in path.parts:
        raise BadInputError(
            "the path is outside the archive root",
            file=entry.filename,
            remedy="Create the zip from inside the dataset directory.",
        )
    if entry.flag_bits & ENCRYPTED_FLAG:
        raise BadInputError(
            "the zip entry is encrypted",
            file=entry.filename,
            remedy="Create the zip without a password.",
        )
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadInputError(
            f"the zip entry uses compression method {entry.compress_type}, whose expansion cannot "
            "be bounded; expected 0 (store) or 8 (deflate)",
            file=entry.filename,
            remedy="Create the zip with deflate compression.",
        )
    return ArchiveMember(
        PurePosixPath(*path.parts),
        entry.file_size,
        partial(_read_entry, archive, entry),
        is_link=stat.S_ISLNK(entry.external_attr >> UNIX_MODE_SHIFT & 0xFFFF),
    )


def _is_embedded_zip(archive: zipfile.ZipFile, stream: BinaryIO) -> bool:
    """Return whether `archive` is a complete zip that starts after the first byte of `stream`.

    In a truncated zip, `zipfile` may find the central directory of a stored .npz entry.
    """
    entries = archive.infolist()
    stream.seek(archive.start_dir + HEADER_OFFSET_POSITION)
    return bool(entries) and entries[0].header_offset > 0 and stream.read(4) == bytes(4)


def _admit_central_directory(stream: BinaryIO, file_name: str) -> None:
    """Limit the size of the file list of the zip in `stream`, and declare its memory.

    The stated entry count is not used, since `zipfile` reads the whole list whatever it is.
    """
    # zipfile has no public function that reads the end record without the list.
    end_record = zipfile._EndRecData(stream)  # type: ignore[attr-defined]
    directory_bytes = end_record[zipfile._ECD_SIZE] if end_record else 0  # type: ignore[attr-defined]
    if directory_bytes > stream.seek(0, os.SEEK_END):
        return  # zipfile rejects it
    if directory_bytes > MAX_CENTRAL_DIRECTORY_BYTES:
        raise TooLargeError(
            f"the zip's file list has {directory_bytes:,} bytes; the limits are "
            f"{MAX_CENTRAL_DIRECTORY_BYTES:,} bytes and {MAX_DATASET_FILES:,} files",
            file=file_name,
            remedy="Send fewer scans.",
        )
    if directory_bytes > MAX_IN_PROCESS_DIRECTORY_BYTES:
        max_entry_count = directory_bytes // MIN_DIRECTORY_RECORD_BYTES
        require_memory(max(LISTED_ENTRY_BYTES * max_entry_count, MAX_IN_PROCESS_BYTES + 1))


def _open_zip(stream: BinaryIO, file_name: str) -> zipfile.ZipFile:
    size_bytes = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    has_zip_signature = stream.read(len(LOCAL_HEADER_SIGNATURE)) == LOCAL_HEADER_SIGNATURE
    truncation_error = BadInputError(
        f"the zip is truncated or corrupt: its {size_bytes:,} bytes do not end in its file list",
        file=file_name,
        remedy="Copy, download or create the file again.",
    )
    try:
        _admit_central_directory(stream, file_name)
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        if isinstance(error, zipfile.BadZipFile) and (has_zip_signature or not size_bytes):
            raise truncation_error from error
        raise BadInputError(
            f"the file is not a readable zip: {error}",
            file=file_name,
            remedy="Zip the directory of scans and label files.",
        ) from error
    if has_zip_signature and _is_embedded_zip(archive, stream):
        raise truncation_error
    return archive


@contextmanager
def open_zip_members(stream: BinaryIO, file_name: str) -> Iterator[list[ArchiveMember]]:
    """Yield the non-hidden files of the zip in `stream`. Errors report `file_name`.

    Symbolic links are never followed: they have `is_link` set.
    """
    with _open_zip(stream, file_name) as archive:
        entries = [
            entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))
        ]
        expanded_bytes = sum(entry.file_size for entry in entries)
        if len(entries) > MAX_DATASET_FILES or expanded_bytes > MAX_EXPANDED_BYTES:
            raise TooLargeError(
                f"the zip expands to {len(entries):,} files and {expanded_bytes:,} bytes; "
                f"the limits are {MAX_DATASET_FILES:,} files and {MAX_EXPANDED_BYTES:,} bytes",
                file=file_name,
                remedy="Send fewer or smaller scans.",
            )
        yield _filter_hidden_members([_make_zip_member(archive, entry) for entry in entries])


def write_files(output_path: Path, files: Iterable[tuple[str, bytes]]) -> Path:
    """Write (relative path, content) `files` to `output_path`.

    `output_path` is a new .zip, or a new or empty directory. The files are staged in a temporary
    directory, so a failure leaves no partial output.
    """
    if output_path.is_file() or any(output_path.glob("*")):
        raise BadInputError(
            "the output path already exists",
            file=str(output_path),
            remedy="Specify a new output path.",
        )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    staging_parent = output_path if output_path.is_dir() else output_path.parent
    with TemporaryDirectory(prefix=".", dir=staging_parent) as staging_directory:
        staged_path = Path(staging_directory) / "staged"
        if output_path.suffix == ".zip":
            # Stored without compression, because coordinates compress poorly.
            with zipfile.ZipFile(staged_path, "x") as archive:
                for relative_path, content in files:
                    archive.writestr(relative_path, content)
            return staged_path.replace(output_path)
        for relative_path, content in files:
            (staged_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (staged_path / relative_path).write_bytes(content)
        output_path.mkdir(exist_ok=True)
        for child_path in staged_path.glob("*"):
            child_path.replace(output_path / child_path.name)
    return output_path
