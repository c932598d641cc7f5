"""SDK clients, each of which signs for the region of its bucket."""

import logging
from functools import cache
from urllib.parse import urlsplit

import urllib3
from minio import Minio
from minio.error import S3Error
from minio.helpers import BaseURL

from coteach3d.core.errors import BadInputError
from coteach3d.core.registry.storage.s3_credentials import create_provider
from coteach3d.core.registry.storage.s3_transport import (
    REGION_HEADER,
    RetryingPool,
    create_tls_context,
)
from coteach3d.core.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_REGION = "us-east-1"
TIMEOUT = urllib3.Timeout(connect=3, read=30)  # the SDK's default is five minutes


class S3Clients:
    """Unless S3_REGION is set, a bucket's first use asks S3_ENDPOINT for its region."""

    def __init__(self, settings: Settings) -> None:
        assert settings.s3_endpoint
        self._settings = settings
        self._endpoint = settings.s3_endpoint
        self._public_endpoint = settings.s3_public_endpoint or settings.s3_endpoint
        tls_context = create_tls_context()
        self._pool = RetryingPool("object storage", tls_context, TIMEOUT)
        self.credential_provider = create_provider(settings, tls_context)
        # A client is never discarded, because its finaliser would clear the shared pool.
        self._get_cached_client = cache(self._create_client)
        self._regions_by_bucket: dict[str, str] = {}
        try:
            self._configured_region = BaseURL(self._endpoint, settings.s3_region).region
            self._initial_region = self._configured_region or DEFAULT_REGION
            BaseURL(self._public_endpoint, self._initial_region)
        except ValueError as error:
            raise BadInputError(
                f"the S3 settings are invalid: {error}",
                remedy="Check COTEACH3D_S3_REGION and the S3 endpoints.",
            ) from error

    def _create_client(self, endpoint: str, region: str) -> Minio:
        endpoint_parts = urlsplit(endpoint)
        return Minio(
            endpoint=endpoint_parts.netloc,
            secure=endpoint_parts.scheme == "https",
            credentials=self.credential_provider,
            region=region,  # explicit, so that signing needs no request
            http_client=self._pool,
        )

    def _find_region(self, bucket: str) -> str:
        """Use HeadBucket, which names the region in its error. GetBucketLocation may be denied."""
        if region := self._settings.s3_region or self._regions_by_bucket.get(bucket):
            return region
        region = self._initial_region
        try:
            client = self._get_cached_client(self._endpoint, region)
            if not client.bucket_exists(bucket_name=bucket):
                return region
        except S3Error as error:
            region = error.response.headers.get(REGION_HEADER, region)
        if bucket == self._settings.s3_bucket and self._configured_region not in (None, "", region):
            log.warning(
                "bucket %s is in %s, not in the endpoint's region, %s. To store data there, copy "
                "the bucket to a new one in that region, and set COTEACH3D_S3_BUCKET.",
                bucket,
                region,
                self._configured_region,
            )
        self._regions_by_bucket[bucket] = region
        return region

    def get_client(self, bucket: str) -> Minio:
        return self._get_cached_client(self._endpoint, self._find_region(bucket))

    def get_presigning_client(self, bucket: str) -> Minio:
        """Return a client for S3_PUBLIC_ENDPOINT, which may be unreachable from this process."""
        return self._get_cached_client(self._public_endpoint, self._find_region(bucket))
