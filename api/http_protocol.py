"""Uvicorn's HTTP protocol with a header size limit and a stall timeout. Uvicorn has neither."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from coteach3d.api.errors import build_problem_response
from coteach3d.core.errors import ErrorCode, ProblemError

MAX_HEADER_BYTES = 256 << 10  # with the request line, whose query may list a thousand classes
MIN_PROGRESS_BYTES = 1 << 10  # in each timeout period, so that a trickle counts as a stall
CHECKS_PER_TIMEOUT = 4


class StallTimeoutHttpProtocol(HttpToolsProtocol):
    """Closes a connection whose client stops sending its request or reading its response."""

    def __init__(self, *arguments: Any, stall_timeout_seconds: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stall_timeout_seconds = stall_timeout_seconds
        self._is_receiving = False  # whether a request has begun and is incomplete
        self._header_bytes: int | None = None  # None unless the headers are incomplete
        self._received_bytes = 0  # since the last progress
        self._unsent_bytes = 0
        self._stalled_check_count = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._received_bytes += len(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES:
            error = ProblemError(
                f"the request's headers exceed the limit of {MAX_HEADER_BYTES:,} bytes",
                remedy="Send long options in the body.",
                code=ErrorCode.TOO_LARGE,
            )
            self._reject_request(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, error)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        self._header_bytes = 0
        self._stalled_check_count = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = None

    def on_message_complete(self) -> None:
        self._is_receiving = False
        super().on_message_complete()

    def _reject_request(self, status: HTTPStatus, error: ProblemError) -> None:
        """Send `error` unless a response has already begun, and close the connection."""
        has_headers = self._header_bytes is None
        if has_headers:
            can_respond = not (self.pipeline or self.cycle.response_started)
        else:
            can_respond = self.cycle is None or self.cycle.response_complete
        if can_respond and not self.transport.is_closing():
            path = self.url[:100].decode("latin-1")
            response = build_problem_response(status, error, path)
            lines = [
                f"HTTP/1.1 {status} {status.phrase}".encode(),
                *map(b": ".join, response.raw_headers),
                b"connection: close",
            ]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()

    def _is_waiting_for_request(self) -> bool:
        """Return whether only the client can make the connection advance."""
        if self.flow.read_paused:
            return False
        is_idle = self.cycle is None or self.cycle.response_complete
        return self._is_receiving or (is_idle and self.timeout_keep_alive_task is None)

    def _schedule_check(self) -> None:
        interval_seconds = self._stall_timeout_seconds / CHECKS_PER_TIMEOUT
        self._check_timer = self.loop.call_later(interval_seconds, self._check_progress)

    def _check_progress(self) -> None:
        self._schedule_check()
        unsent_bytes = self.transport.get_write_buffer_size()
        has_progressed = (
            unsent_bytes != self._unsent_bytes or self._received_bytes >= MIN_PROGRESS_BYTES
        )
        self._unsent_bytes = unsent_bytes
        if has_progressed or not (unsent_bytes or self._is_waiting_for_request()):
            self._received_bytes = self._stalled_check_count = 0
            return
        self._stalled_check_count += 1
        if self._stalled_check_count <= CHECKS_PER_TIMEOUT:
            return
        if unsent_bytes or not self._is_receiving:
            self.transport.abort()
            return
        error = ProblemError(
            f"fewer than {MIN_PROGRESS_BYTES:,} bytes of the request arrived in "
            f"{self._stall_timeout_seconds:g} s",
            remedy="Check the network, and send the request again.",
            code=ErrorCode.REQUEST_TIMEOUT,
        )
        self._reject_request(HTTPStatus.REQUEST_TIMEOUT, error)
