"""HTTP for S3: TLS verification, retries, and the translation of failures to StorageError."""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from xml.etree.ElementTree import ParseError

import certifi
import tenacity
import urllib3
from minio.error import MinioException, S3Error

from coteach3d.core.errors import OutageError, StorageError

MAX_ATTEMPTS = 3
MAX_CONNECTIONS = 16
BACKOFF_SECONDS = 0.4  # the upper bound of the first random delay; it doubles with each attempt
TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
TRANSIENT_ERROR_CODES = ("InternalError", "RequestTimeout", "SlowDown")
NOT_FOUND_ERROR_CODES = ("NoSuchKey", "PreconditionFailed")
WRONG_REGION_ERROR_CODES = ("AuthorizationHeaderMalformed", "BadRequest", "PermanentRedirect")
ERROR_CODE_PATTERN = re.compile(rb"<Error[ >].*?<Code>([\w.]+)</Code>", re.DOTALL)
REGION_HEADER = "x-amz-bucket-region"


def create_tls_context() -> ssl.SSLContext:
    """Trust the system's CAs (or SSL_CERT_FILE and SSL_CERT_DIR), certifi's, and AWS_CA_BUNDLE."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # a minimal image has no system CAs
    if bundle_path := os.getenv("AWS_CA_BUNDLE"):
        try:
            context.load_verify_locations(bundle_path)
        except OSError as error:
            raise StorageError(
                f"AWS_CA_BUNDLE cannot be loaded: {error.strerror}",
                file=bundle_path,
                remedy="Set it to a PEM file of CA certificates.",
            ) from error
    return context


def _describe_transient_failure(method: str, response: urllib3.BaseHTTPResponse) -> str | None:
    """Return the status and error code of `response` if the request should be retried."""
    is_success = response.status < HTTPStatus.MULTIPLE_CHOICES
    if is_success and method != "POST":
        return None
    match = ERROR_CODE_PATTERN.search(response.data)
    error_code = match[1].decode() if match else ""
    # CompleteMultipartUpload sends status 200 first, and reports a later failure in the body.
    if (
        (is_success and error_code)
        or response.status in TRANSIENT_STATUSES
        or error_code in TRANSIENT_ERROR_CODES
    ):
        return f"status {response.status} {error_code}".strip()
    return None


class RetryingPool(urllib3.PoolManager):
    """Retries transient failures of any method, then raises OutageError about `service_name`.

    urllib3's own retry policy cannot read the error code in a response's body. No error message
    contains the request's path or query, which may hold a token.
    """

    def __init__(
        self, service_name: str, tls_context: ssl.SSLContext, timeout: urllib3.Timeout
    ) -> None:
        super().__init__(
            timeout=timeout, retries=False, maxsize=MAX_CONNECTIONS, ssl_context=tls_context
        )
        self._service_name = service_name

    def urlopen(  # type: ignore[override]
        self, method: str, url: str, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OutageError),
            wait=tenacity.wait_random_exponential(BACKOFF_SECONDS),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
            reraise=True,
        )(self._send_request, method, url, options)

    def _send_request(
        self, method: str, url: str, options: dict[str, Any]
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = super().urlopen(method, url, redirect=False, **options)
            failure = _describe_transient_failure(method, response)
        except urllib3.exceptions.HTTPError as error:
            tls_error = next((item for item in error.args if isinstance(item, ssl.SSLError)), None)
            if isinstance(tls_error, ssl.SSLCertVerificationError):
                raise StorageError(
                    f"the TLS certificate of {urllib3.util.parse_url(url).host} is not trusted: "
                    f"{tls_error.verify_message.rstrip('.')}",
                    remedy="Check the endpoint's host name and the certificate's dates. For a "
                    "private CA, set AWS_CA_BUNDLE or SSL_CERT_FILE to its PEM file.",
                ) from None
            cause = f"TLS: {tls_error.reason}" if tls_error else type(error).__name__
            raise OutageError(f"{self._service_name} is unreachable ({cause})") from None
        if failure:
            raise OutageError(f"{self._service_name} failed temporarily ({failure})")
        return response


def _choose_remedy(error: S3Error) -> str:
    if error.response.status == HTTPStatus.INSUFFICIENT_STORAGE:
        return "Check its free space."
    if error.code == "IncompleteBody":  # MinIO also returns it if its disk fills during a write
        return "Check its free space, and any proxy in front of it."
    if error.code in WRONG_REGION_ERROR_CODES and (
        region := error.response.headers.get(REGION_HEADER)
    ):
        return f"Check that COTEACH3D_S3_REGION is unset, or is the bucket's region, {region}."
    return "Check the COTEACH3D_S3_* settings, and the credentials' expiry and permissions."


@contextmanager
def translate_s3_errors(object_name: str) -> Iterator[None]:
    """Convert SDK errors on `object_name` to FileNotFoundError, OutageError or StorageError."""
    try:
        yield
    except S3Error as error:
        if error.code in NOT_FOUND_ERROR_CODES:
            raise FileNotFoundError(object_name) from error
        if error.code == "NoSuchUpload":  # after a retry of a completion whose response was lost
            raise OutageError("object storage did not confirm the write (NoSuchUpload)") from error
        raise StorageError(
            f"object storage returned {error.code}: {error.message}".rstrip("."),
            file=object_name,
            remedy=_choose_remedy(error),
        ) from error
    except (MinioException, ParseError, urllib3.exceptions.HTTPError) as error:
        raise OutageError(
            f"object storage sent an incomplete or invalid response ({type(error).__name__})"
        ) from error
