"""Request ids, the access log and the request latency metric."""

import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coteach3d.api.errors import build_problem_response
from coteach3d.api.metrics import Metrics
from coteach3d.core.errors import ProblemError
from coteach3d.core.runtime import logs

log = logging.getLogger(__name__)

REQUEST_ID_PATTERN = re.compile(r"[\w.:-]{1,100}", re.ASCII)
PROBE_PATHS = ("/healthz", "/readyz", "/metrics")


class RequestLoggingMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        provided_id = Headers(scope=scope).get("x-request-id", "")
        request_id = (
            provided_id if REQUEST_ID_PATTERN.fullmatch(provided_id) else secrets.token_hex(8)
        )
        context_token = logs.log_context.set({"request_id": request_id})
        start_time = time.perf_counter()
        status_code = 0

        async def send_with_request_id(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception:
            log.exception("unhandled exception in the request")
            if not status_code:
                remedy = f"The service log has the details, under request {request_id}."
                error = ProblemError("the service had an internal error", remedy=remedy)
                response = build_problem_response(500, error, scope["path"])
                await response(scope, receive, send_with_request_id)
        finally:
            self._record_request(scope, status_code, time.perf_counter() - start_time)
            logs.log_context.reset(context_token)

    def _record_request(self, scope: Scope, status_code: int, duration_seconds: float) -> None:
        """Record the route template, never the raw path, which is untrusted and may hold a key."""
        route_template = getattr(scope.get("route"), "path", None)
        endpoint = f"{scope['method']} {route_template}" if route_template else "other"
        self._metrics.observe_request(endpoint, status_code, duration_seconds)
        if status_code != 200 or route_template not in PROBE_PATHS:
            client_host = (scope.get("client") or [None])[0]
            log_fields = {
                "call": endpoint,
                "status": status_code,
                "seconds": round(duration_seconds, 4),
                "client": client_host,
            }
            log.info("%s %d", endpoint, status_code, extra=log_fields)
