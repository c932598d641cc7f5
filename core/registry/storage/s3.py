"""S3 operations and the S3 implementation of `Store`, built on the minio SDK."""

import io
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import BinaryIO

from minio import Minio
from minio.datatypes import Object
from minio.error import MinioException, S3Error
from minio.versioningconfig import OFF

from coteach3d.core.errors import OutageError, StorageError
from coteach3d.core.registry.storage.s3_clients import S3Clients
from coteach3d.core.registry.storage.s3_credentials import get_remaining_lifetime
from coteach3d.core.registry.storage.s3_transport import translate_s3_errors
from coteach3d.core.registry.storage.store import (
    PROBE_KEY_PREFIX,
    REGISTRY_PREFIX,
    create_temporary_file,
)
from coteach3d.core.settings import Settings

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
PART_BYTES = 16 << 20
RETENTION_REMEDY = (
    "Allow s3:ListBucketVersions and s3:DeleteObjectVersion and use no object lock, "
    f"or add a lifecycle rule that expires noncurrent versions under {REGISTRY_PREFIX}."
)


class S3:
    """S3 operations on any bucket. Each may raise StorageError."""

    def __init__(self, settings: Settings) -> None:
        self.service_bucket = settings.s3_bucket
        self._scratch_directory = settings.data_dir
        self._clients = S3Clients(settings)

    @contextmanager
    def use_client(self, bucket: str, key: str = "") -> Iterator[Minio]:
        """Yield the client for `bucket`, and translate its errors as errors about `key`."""
        with translate_s3_errors(f"s3://{bucket}/{key}"):
            yield self._clients.get_client(bucket)

    def list_objects(self, bucket: str, prefix: str, recursive: bool) -> Iterator[Object]:
        with self.use_client(bucket, prefix) as client:
            yield from client.list_objects(bucket_name=bucket, prefix=prefix, recursive=recursive)

    def stat_object(self, bucket: str, key: str) -> Object | None:
        """Return the metadata of `key`, by a HEAD request, or None if it is missing."""
        with suppress(FileNotFoundError), self.use_client(bucket, key) as client:
            return client.stat_object(bucket_name=bucket, object_name=key)
        return None

    def download_object(self, bucket: str, key: str, etag: str | None = None) -> BinaryIO:
        """Download to a temporary file. Raise FileNotFoundError if missing or `etag` differs."""
        with (
            self.use_client(bucket, key) as client,
            create_temporary_file(self._scratch_directory) as file,
        ):
            response = client.get_object(
                bucket_name=bucket,
                object_name=key,
                request_headers={"If-Match": f'"{etag}"'} if etag else None,
            )
            try:
                file.writelines(response.stream(CHUNK_BYTES, decode_content=False))
            finally:
                response.close()
                response.release_conn()
        return file

    def limit_presigned_ttl(self, ttl: timedelta) -> timedelta:
        """Return at most `ttl`: a presigned URL expires with the credentials that signed it."""
        return min(ttl, get_remaining_lifetime(self._clients.credential_provider.retrieve()))

    def presign_upload_url(self, key: str, ttl: timedelta) -> str:
        with translate_s3_errors(f"s3://{self.service_bucket}/{key}"):
            return self._clients.get_presigning_client(self.service_bucket).presigned_put_object(
                bucket_name=self.service_bucket, object_name=key, expires=ttl
            )


class S3Store:
    """A `Store` under REGISTRY_PREFIX in the service's bucket."""

    def __init__(self, s3: S3) -> None:
        self._s3 = s3
        self._bucket = s3.service_bucket
        self._is_retention_checked = False

    def ensure_exists(self) -> None:
        """Create the bucket if it is missing. Warn, once, if it retains deleted objects."""
        with self._s3.use_client(self._bucket) as client:
            if not client.bucket_exists(bucket_name=self._bucket):
                try:
                    client.make_bucket(bucket_name=self._bucket)
                except S3Error:  # another replica may have created it concurrently
                    if not client.bucket_exists(bucket_name=self._bucket):
                        raise
        if not self._is_retention_checked:
            with suppress(StorageError):  # the next call repeats the check
                if warning := self.check_retention():
                    log.warning("%s. %s", warning, RETENTION_REMEDY)
                self._is_retention_checked = True

    def check_retention(self) -> str | None:
        """Return a warning if the bucket retains deleted objects. This may write an empty one."""
        with self._s3.use_client(self._bucket) as client, suppress(MinioException):
            if client.get_bucket_versioning(bucket_name=self._bucket).status_string == OFF:
                return None
        # Only an attempt shows the combined effect of policies, object lock and MFA delete.
        key = PROBE_KEY_PREFIX + secrets.token_hex(8)
        version_id = self._upload_object(key, io.BytesIO())
        error_message = self._delete_versions(key)
        if version_id and error_message:
            return f"deleted files remain in the versioned bucket {self._bucket}: {error_message}"
        return None

    def has_objects(self) -> bool:
        """Return whether any file lies under REGISTRY_PREFIX. A missing bucket has none."""
        with self._s3.use_client(self._bucket) as client:
            if not client.bucket_exists(bucket_name=self._bucket):
                return False
        return any(
            not s3_object.is_dir  # a directory marker, as from the S3 console
            and not str(s3_object.object_name).startswith(REGISTRY_PREFIX + PROBE_KEY_PREFIX)
            for s3_object in self._s3.list_objects(self._bucket, REGISTRY_PREFIX, recursive=True)
        )

    def _upload_object(self, key: str, content: BinaryIO) -> str | None:
        """Write `content`, and return its version ID if the bucket is versioned."""
        size_bytes = content.seek(0, io.SEEK_END)
        content.seek(0)
        with self._s3.use_client(self._bucket, REGISTRY_PREFIX + key) as client:
            result = client.put_object(
                bucket_name=self._bucket,
                object_name=REGISTRY_PREFIX + key,
                data=content,
                length=size_bytes,
                part_size=PART_BYTES,
                num_parallel_uploads=1,  # with more, the SDK may read ahead without bound
            )
        if not result.etag:
            raise OutageError("object storage did not confirm the write (no ETag)")
        return result.version_id

    def put(self, key: str, content: BinaryIO) -> None:
        self._upload_object(key, content)

    def open(self, key: str) -> BinaryIO:
        return self._s3.download_object(self._bucket, REGISTRY_PREFIX + key)

    def _delete_versions(self, key: str) -> str | None:
        """Delete `key`, then its versions and delete markers. Return why the latter failed."""
        object_name = REGISTRY_PREFIX + key
        with self._s3.use_client(self._bucket, object_name) as client:
            client.remove_object(bucket_name=self._bucket, object_name=object_name)
            try:
                listing = client.list_objects(
                    bucket_name=self._bucket,
                    prefix=object_name,
                    recursive=True,
                    include_version=True,
                )
                versions = [version for version in listing if version.object_name == object_name]
            except MinioException as error:  # denied, or the store has no versioning
                return f"listing versions is refused ({getattr(error, 'code', 'not S3 XML')})"
            try:
                # Markers go last, so that a version that cannot be deleted stays hidden.
                for version in sorted(versions, key=lambda version: version.is_delete_marker):
                    client.remove_object(
                        bucket_name=self._bucket,
                        object_name=object_name,
                        version_id=version.version_id,
                    )
            except S3Error as error:
                error_message = f"deleting a version is refused ({error.code}: {error.message})"
                if not key.startswith(PROBE_KEY_PREFIX):
                    log.warning("s3://%s/%s remains: %s", self._bucket, object_name, error_message)
                return error_message
        return None

    def delete(self, key: str) -> None:
        """A version that the bucket retains is no error: it would block garbage collection."""
        self._delete_versions(key)
