"""S3 credentials: fixed keys, or those of an IAM role, which are refreshed before they expire."""

import logging
import os
import re
import ssl
import threading
from datetime import UTC, datetime, timedelta

import urllib3
from minio.credentials import Credentials, EnvAWSProvider, IamAwsProvider, Provider, StaticProvider

from coteach3d.core.errors import StorageError
from coteach3d.core.registry.storage.s3_transport import RetryingPool
from coteach3d.core.settings import Settings

log = logging.getLogger(__name__)

MIN_LIFETIME = timedelta(seconds=10)  # for a request to reach the server
TIMEOUT = urllib3.Timeout(connect=3, read=10)
METADATA_TIMEOUT = urllib3.Timeout(connect=1, read=1)  # outside EC2, nothing responds
CONTAINER_VARIABLES = (
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
# The parts of the SDK's messages that may be shown. The rest can contain a token.
SAFE_MESSAGE_PATTERN = re.compile(
    r"HTTP status code \d+$|^error in reading file .*|\S+ is not loopback.*|failed with code \w+"
)


class NoCredentialsError(StorageError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"there are no S3 credentials: no keys are set, and {reason}",
            remedy="Set COTEACH3D_S3_ACCESS_KEY and COTEACH3D_S3_SECRET_KEY, "
            "or give the pod, task or instance an IAM role.",
        )


def get_remaining_lifetime(credentials: Credentials) -> timedelta:
    if credentials.expiration is None:
        return timedelta.max
    return credentials.expiration.replace(tzinfo=UTC) - datetime.now(UTC)


class RoleProvider(Provider):
    """The credentials of a web identity, a container or an EC2 instance, in that order.

    They are refreshed at half their lifetime. The SDK alone would wait until 10 seconds before
    they expire, which is too late for a presigned URL or for an outage of their source.
    """

    def __init__(self, tls_context: ssl.SSLContext) -> None:
        self._tls_context = tls_context
        self._lock = threading.Lock()
        self._credentials: Credentials | None = None
        self._refresh_threshold = timedelta()  # of the remaining lifetime

    def retrieve(self) -> Credentials:
        with self._lock:
            credentials = self._credentials
            if credentials and get_remaining_lifetime(credentials) > self._refresh_threshold:
                return credentials
            try:
                credentials = self._fetch_credentials()
            except StorageError as error:
                if credentials is None or get_remaining_lifetime(credentials) < MIN_LIFETIME:
                    raise
                log.warning("refreshing the S3 credentials failed: %s", error)
            self._credentials = credentials
            self._refresh_threshold = get_remaining_lifetime(credentials) / 2
            return credentials

    def _fetch_credentials(self) -> Credentials:
        if os.getenv("AWS_WEB_IDENTITY_TOKEN_FILE"):
            return self._query_source("STS", os.getenv("AWS_ENDPOINT_URL_STS"), TIMEOUT)
        if any(map(os.getenv, CONTAINER_VARIABLES)):
            return self._query_source("the container credentials endpoint", None, TIMEOUT)
        if os.getenv("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            raise NoCredentialsError("AWS_EC2_METADATA_DISABLED is true")
        endpoint = os.getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", "").rstrip("/")
        try:
            return self._query_source("the instance metadata service", endpoint, METADATA_TIMEOUT)
        except StorageError as error:
            if self._credentials:  # the instance has a role, so this failure may be an outage
                raise
            raise NoCredentialsError(error.cause) from None

    def _query_source(
        self, source_name: str, endpoint: str | None, timeout: urllib3.Timeout
    ) -> Credentials:
        """Query the source that the AWS_* variables select, at `endpoint` if one is given."""
        with RetryingPool(source_name, self._tls_context, timeout) as pool:
            try:
                return IamAwsProvider(custom_endpoint=endpoint, http_client=pool).retrieve()
            except OSError as error:
                cause = f"{error.filename}: {error.strerror}"
            except (ValueError, KeyError, SyntaxError) as error:  # SyntaxError is invalid XML
                match = SAFE_MESSAGE_PATTERN.search(str(error))
                cause = match[0] if match else type(error).__name__
        raise StorageError(
            f"{source_name} gave no credentials ({cause})",
            remedy="Check the IAM role, its trust policy, and the AWS_* variables.",
        )


def create_provider(settings: Settings, tls_context: ssl.SSLContext) -> Provider:
    """Return the first of: the keys in `settings`, AWS_ACCESS_KEY_ID and its secret, a role."""
    if settings.s3_access_key and settings.s3_secret_key:
        return StaticProvider(
            settings.s3_access_key.get_secret_value(),
            settings.s3_secret_key.get_secret_value(),
            settings.s3_session_token.get_secret_value() if settings.s3_session_token else None,
        )
    if bool(os.getenv("AWS_ACCESS_KEY_ID")) != bool(os.getenv("AWS_SECRET_ACCESS_KEY")):
        raise StorageError("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY must be set together")
    return EnvAWSProvider() if os.getenv("AWS_ACCESS_KEY_ID") else RoleProvider(tls_context)
