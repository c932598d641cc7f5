"""Dataset sources in S3: URL validation, listing, snapshots and presigned uploads."""

import re
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO

from sqlalchemy import insert

from coteach3d.core.errors import BadInputError, ConflictError, TooLargeError
from coteach3d.core.io.limits import MAX_DATASET_FILES, MAX_UPLOAD_BYTES
from coteach3d.core.registry.db.dialects import get_database_time
from coteach3d.core.registry.db.schema import PendingDeletion
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage.store import REGISTRY_PREFIX, create_temporary_file
from coteach3d.core.settings import Settings

if TYPE_CHECKING:
    from coteach3d.core.registry.storage.s3 import S3

MANIFEST_FILENAME = "job.json"
UPLOADS_PREFIX = "uploads/"  # under REGISTRY_PREFIX, so that garbage collection can delete them
PRESIGNED_URL_TTL = timedelta(hours=12)
UPLOAD_TTL = timedelta(days=2)
MAX_KEY_BYTES = 1024
# Refused in a name that a request gives: NUL, a line feed, and surrogates, which UTF-8 lacks.
INVALID_CHARACTER_PATTERN = re.compile(r"[\0\n\ud800-\udfff]")
# Dotfiles, and the file in which macOS keeps a directory's icon.
HIDDEN_PATH_PATTERN = re.compile(r"(^|/)(\.|Icon\r\Z)")
MAX_CONCURRENT_DOWNLOADS = 8
DOWNLOAD_BATCH_SIZE = 4 * MAX_CONCURRENT_DOWNLOADS
NO_STORAGE_MESSAGE = "this service has no object storage"
NO_STORAGE_REMEDY = "Send the dataset as the multipart field `file`."


@dataclass(frozen=True, slots=True)
class ObjectEntry:
    key: str
    size_bytes: int
    etag: str  # identifies one upload; under SSE-KMS, equal content has different ETags
    modified_at: datetime


@dataclass(frozen=True, slots=True)
class SourceListing:
    """The objects of a source: one zip archive, or the files under a prefix."""

    url: str
    bucket: str
    prefix: str
    entries: Sequence[ObjectEntry]


@dataclass(frozen=True, slots=True)
class PresignedUpload:
    source: str
    urls: dict[str, str]
    expires_at: datetime


def _validate_object_key(key: str, display_name: str) -> None:
    """Reject a `key` that HTTP path normalisation could resolve to a different object."""
    unsafe_segments = {"", ".", ".."} & set(re.split(r"[/\\]", key.removesuffix("/")))
    if unsafe_segments or len(key.encode()) > MAX_KEY_BYTES:
        raise BadInputError(
            "the object key is not a plain path",
            file=display_name,
            remedy=f"Use at most {MAX_KEY_BYTES:,} bytes, with no empty, `.` or `..` segment.",
        )


def _validate_requested_key(key: str, display_name: str) -> None:
    """Validate a `key` that comes from a request, and may be stored in the database."""
    if match := INVALID_CHARACTER_PATTERN.search(key):
        raise BadInputError(
            f"the object key contains the character U+{ord(match[0]):04X}",
            file=ascii(display_name),
            remedy="Rename the file or directory.",
        )
    _validate_object_key(key, display_name)


class DatasetSources:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry = registry
        self._allowed_buckets = (settings.s3_bucket, *settings.s3_source_buckets)

    @property
    def s3(self) -> "S3":
        if self._registry.s3 is None:
            raise ConflictError(NO_STORAGE_MESSAGE, remedy=NO_STORAGE_REMEDY)
        return self._registry.s3

    def _parse_source_url(self, url: str) -> tuple[str, str]:
        """Return the bucket and key of `url`, which must be a permitted s3:// location."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        if not url.startswith("s3://") or bucket not in self._allowed_buckets:
            raise BadInputError(
                "the source is not in a bucket that this service reads",
                file=url,
                remedy=f"Use s3://BUCKET/PATH, in {' or '.join(self._allowed_buckets)}.",
            )
        if key or bucket == self.s3.service_bucket:
            _validate_requested_key(key, url)
        path = f"{key.removesuffix('/')}/"
        is_upload = re.match(f"{REGISTRY_PREFIX}{UPLOADS_PREFIX}[^/]+/", path)
        if bucket == self.s3.service_bucket and path.startswith(REGISTRY_PREFIX) and not is_upload:
            raise BadInputError(
                f"{REGISTRY_PREFIX} holds the service's own files",
                file=url,
                remedy=f"Use a path outside {REGISTRY_PREFIX}.",
            )
        return bucket, key

    def list_entries(self, bucket: str, prefix: str, recursive: bool) -> Iterator[ObjectEntry]:
        for s3_object in self.s3.list_objects(bucket, prefix, recursive):
            if not s3_object.is_dir and s3_object.object_name and s3_object.last_modified:
                yield ObjectEntry(
                    s3_object.object_name,
                    s3_object.size or 0,
                    s3_object.etag or "",
                    s3_object.last_modified,
                )

    def find_entry(self, bucket: str, key: str) -> ObjectEntry | None:
        """Look `key` up in a listing, whose timestamps are more precise than those of a HEAD."""
        entries = self.list_entries(bucket, key, recursive=False)
        return next((entry for entry in entries if entry.key == key), None)

    def resolve_source(self, url: str) -> SourceListing:
        """List the objects at `url`, and check their keys, count and total size."""
        if self._registry.s3 is None:
            raise BadInputError(NO_STORAGE_MESSAGE, file=url, remedy=NO_STORAGE_REMEDY)
        bucket, key = self._parse_source_url(url)
        if key.lower().endswith(".zip") and (archive_entry := self.find_entry(bucket, key)):
            prefix = ""
            entries = [archive_entry]
        else:
            prefix = key and f"{key.removesuffix('/')}/"
            listing = (
                entry
                for entry in self.list_entries(bucket, prefix, recursive=True)
                if entry.key != prefix + MANIFEST_FILENAME
            )
            entries = sorted(islice(listing, MAX_DATASET_FILES + 1), key=lambda entry: entry.key)
        if not entries:
            raise BadInputError(
                "nothing is stored there",
                file=url,
                remedy="Upload a zip archive, or scans and label files, to the source first.",
            )
        if len(entries) > MAX_DATASET_FILES:
            raise TooLargeError(
                f"the source exceeds the limit of {MAX_DATASET_FILES:,} files",
                file=url,
                remedy="Send fewer scans.",
            )
        if (total_bytes := sum(entry.size_bytes for entry in entries)) > MAX_UPLOAD_BYTES:
            raise TooLargeError(
                f"the source size of {total_bytes:,} bytes exceeds "
                f"the limit of {MAX_UPLOAD_BYTES:,} bytes",
                file=url,
                remedy="Send fewer or smaller scans.",
            )
        for entry in entries:
            _validate_object_key(entry.key, f"s3://{bucket}/{entry.key}")
        return SourceListing(url, bucket, prefix, entries)

    def download_entry(self, bucket: str, entry: ObjectEntry) -> BinaryIO:
        try:
            return self.s3.download_object(bucket, entry.key, entry.etag)
        except FileNotFoundError as error:
            raise ConflictError(
                f"the object changed after it was listed with ETag {entry.etag}",
                file=f"s3://{bucket}/{entry.key}",
                remedy="Finish the upload, then submit the job again.",
            ) from error

    def create_snapshot(self, source: SourceListing) -> BinaryIO:
        """Return a deterministic zip archive of the objects in `source`, without hidden files."""
        entries = [
            entry
            for entry in source.entries
            if not HIDDEN_PATH_PATTERN.search(entry.key.removeprefix(source.prefix))
        ]
        if len(entries) == 1 and entries[0].key.lower().endswith(".zip"):
            return self.download_entry(source.bucket, entries[0])
        with (
            create_temporary_file(self._registry.scratch_directory) as file,
            zipfile.ZipFile(file, "w") as archive,
            ThreadPoolExecutor(MAX_CONCURRENT_DOWNLOADS) as pool,
        ):
            for start_index in range(0, len(entries), DOWNLOAD_BATCH_SIZE):
                batch = entries[start_index : start_index + DOWNLOAD_BATCH_SIZE]
                contents = pool.map(lambda entry: self.download_entry(source.bucket, entry), batch)
                for entry, content in zip(batch, contents, strict=True):
                    member = zipfile.ZipInfo(entry.key.removeprefix(source.prefix))
                    member.file_size = entry.size_bytes  # zipfile selects Zip64 from this
                    with content, archive.open(member, "w") as member_file:
                        shutil.copyfileobj(content, member_file)
        return file

    def create_presigned_upload(self, file_names: Sequence[str]) -> PresignedUpload:
        """Return a presigned PUT URL for each of `file_names`. Uploads expire after UPLOAD_TTL."""
        prefix = f"{UPLOADS_PREFIX}{secrets.token_hex(16)}/"
        for file_name in file_names:
            _validate_requested_key(f"{REGISTRY_PREFIX}{prefix}{file_name}/", file_name)
        url_ttl = self.s3.limit_presigned_ttl(PRESIGNED_URL_TTL)
        urls = {
            file_name: self.s3.presign_upload_url(REGISTRY_PREFIX + prefix + file_name, url_ttl)
            for file_name in file_names
        }
        with self._registry.write_transaction() as db:
            now = get_database_time(db)
            rows = [
                {"key": prefix + file_name, "delete_at": now + UPLOAD_TTL} for file_name in urls
            ]
            db.execute(insert(PendingDeletion), rows)
        return PresignedUpload(
            f"s3://{self.s3.service_bucket}/{REGISTRY_PREFIX}{prefix}",
            urls,
            now + url_ttl,
        )
