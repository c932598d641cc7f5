"""The HTTP transport: the connection pool, authentication and timeouts."""

from contextlib import suppress
from typing import Any

import httpx

from coteach3d.client.errors import UnreachableError, parse_error_response
from coteach3d.client.retries import FailedAttempt, classify_error_response, send_with_retries
from coteach3d.core.errors import BadInputError, NotFoundError
from coteach3d.core.runtime.network import is_loopback
from coteach3d.core.schemas.media_types import JSON_MEDIA_TYPE

CONNECT_TIMEOUT_SECONDS = 10
CHUNK_BYTES = 1 << 19  # of a request body, per write
CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


def _parse_url(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        parsed_url = httpx.URL(url if "://" in url else f"http://{url}")
        if parsed_url.scheme in ("http", "https") and parsed_url.host:
            return parsed_url
    raise BadInputError(
        f"url {url!r} is not an address", remedy="Pass a URL such as http://127.0.0.1:8000."
    )


def validate_path_segment(segment: str) -> str:
    """Return `segment` if it is alphanumeric with dashes, and so cannot select another route."""
    if not (segment.isascii() and segment.replace("-", "").isalnum()):
        raise NotFoundError(
            f"no resource has the id {segment!r}", remedy="Use an id from the job or dataset list."
        )
    return segment


def _make_unreachable_error(error: httpx.RequestError, idempotent: bool) -> UnreachableError:
    if isinstance(error, CONNECT_ERRORS):
        remedy = "Start the service with `coteach3d serve`, or check its address."
    elif idempotent:
        remedy = "Retry the request."
    else:
        remedy = "The request may have taken effect: check the service's state before a retry."
    address = error.request.url.netloc.decode()
    cause = str(error).rstrip(".") or type(error).__name__
    return UnreachableError(f"no response from {address}: {cause}", remedy=remedy)


class Transport:
    """A connection pool for the service at `url`. `timeout` and `retry_seconds` are Client's."""

    def __init__(self, url: str, api_key: str | None, timeout: float, retry_seconds: float) -> None:
        parsed_url = _parse_url(url)
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise BadInputError(
                "the key is not one line of ASCII", remedy="Check `key` or COTEACH3D_KEY."
            )
        self.url = str(parsed_url).rstrip("/")
        self.timeout = timeout
        self.retry_seconds = retry_seconds
        self._auth_headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._has_received_response = False
        self._http_client = httpx.Client(
            timeout=httpx.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT_SECONDS)),
            # Scans for a loopback address must not leave the host through an environment proxy.
            trust_env=not is_loopback(parsed_url.host),
        )

    def close(self) -> None:
        self._http_client.close()

    def _send_request(
        self, request: httpx.Request, idempotent: bool
    ) -> httpx.Response | FailedAttempt:
        try:
            response = self._http_client.send(request)
        except httpx.RequestError as error:
            # An address that has never responded is probably wrong, so fail immediately.
            is_retryable = (
                self._has_received_response if isinstance(error, CONNECT_ERRORS) else idempotent
            )
            return FailedAttempt(_make_unreachable_error(error, idempotent), is_retryable)
        self._has_received_response = True
        if response.is_success:
            return response
        return classify_error_response(response, idempotent)

    def _send_with_retries(
        self, request: httpx.Request, idempotent: bool, retry_seconds: float
    ) -> httpx.Response:
        return send_with_retries(lambda: self._send_request(request, idempotent), retry_seconds)

    def request_json(
        self,
        method: str,
        path: str,
        *,
        idempotent: bool = True,
        retry_seconds: float | None = None,
        headers: dict[str, str] | None = None,
        **request_options: Any,
    ) -> Any:
        """Send a request, and return its JSON body. `request_options` go to httpx.

        Unless `idempotent`, retry only if the service cannot have run the request.
        """
        headers = self._auth_headers | (headers or {})
        if isinstance(body := request_options.get("content"), bytes):
            # Without chunks, the remainder of the body is copied after each partial write.
            request_options["content"] = [
                memoryview(body)[offset : offset + CHUNK_BYTES]
                for offset in range(0, len(body), CHUNK_BYTES)
            ]
            headers["Content-Length"] = str(len(body))
        request = self._http_client.build_request(
            method, self.url + path, headers=headers, **request_options
        )
        if retry_seconds is None:
            retry_seconds = self.retry_seconds
        response = self._send_with_retries(request, idempotent, retry_seconds)
        if response.status_code == httpx.codes.NO_CONTENT:
            return None
        if response.headers.get("content-type") != JSON_MEDIA_TYPE:
            raise parse_error_response(response)
        return response.json()

    def request_raw(self, method: str, path: str, *, idempotent: bool = True) -> httpx.Response:
        """Send a request with no body, and return the response unparsed."""
        request = self._http_client.build_request(
            method, self.url + path, headers=self._auth_headers
        )
        return self._send_with_retries(request, idempotent, self.retry_seconds)

    def upload_object(self, presigned_url: str, content: Any, byte_count: int) -> None:
        """Upload `byte_count` bytes to `presigned_url`, with no retry and no API key."""
        request = self._http_client.build_request(
            "PUT", presigned_url, content=content, headers={"Content-Length": str(byte_count)}
        )
        self._send_with_retries(request, idempotent=True, retry_seconds=0)
