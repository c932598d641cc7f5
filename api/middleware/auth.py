"""Authentication and authorisation, from the headers alone and before the body is read."""

import re
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from coteach3d.api.errors import build_problem_response
from coteach3d.api.middleware.api_keys import ApiKeys, Role
from coteach3d.core.errors import ErrorCode, ProblemError
from coteach3d.core.runtime.network import is_loopback

# A path that matches neither pattern needs an admin key.
PUBLIC_PATH_PATTERN = re.compile(
    r"/(healthz|readyz|openapi\.json|console/.*|v2/health/(live|ready))?"
)
DETECT_PATH_PATTERN = re.compile(r"/(detect|metrics|preview|samples/scan|v2(/.*)?)")


def get_required_role(path: str) -> Role:
    if PUBLIC_PATH_PATTERN.fullmatch(path):
        return Role.ANONYMOUS
    return Role.DETECT if DETECT_PATH_PATTERN.fullmatch(path) else Role.ADMIN


@lru_cache(64)
def _is_local_request(host: str, origin: str | None) -> bool:
    """Check `host` against DNS rebinding, and `origin` against cross-site requests."""
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return is_loopback(hostname) and origin in (None, f"http://{host}")


def _get_auth_error(
    api_keys: ApiKeys, path: str, headers: Headers
) -> tuple[int, ProblemError] | None:
    """Return the status code and error that reject the request, or None if it is allowed."""
    if not api_keys.is_key_required:
        if _is_local_request(headers.get("host", ""), headers.get("origin")):
            return None
        return 403, ProblemError(
            f"the request's Host {headers.get('host')!r:.100} or "
            f"Origin {headers.get('origin')!r:.100} is not local",
            remedy="Connect to 127.0.0.1 or localhost, or configure access keys.",
            code=ErrorCode.FOREIGN_ORIGIN,
        )
    role = api_keys.get_role(headers.get("authorization", ""))
    if role >= get_required_role(path):
        return None
    if role == Role.DETECT:
        return 403, ProblemError(
            "the API key is a detect key",
            remedy="This endpoint needs an admin key.",
            code=ErrorCode.ADMIN_KEY_REQUIRED,
        )
    return 401, ProblemError(
        "the API key is not known" if "authorization" in headers else "this endpoint needs a key",
        remedy="Send the header `Authorization: Bearer KEY`.",
        code=ErrorCode.KEY_REQUIRED,
    )


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_keys: ApiKeys) -> None:
        self._app = app
        self._api_keys = api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        auth_error = scope["type"] == "http" and _get_auth_error(
            self._api_keys, scope["path"], Headers(scope=scope)
        )
        if not auth_error:
            return await self._app(scope, receive, send)
        status_code, error = auth_error
        await build_problem_response(status_code, error, scope["path"])(scope, receive, send)
