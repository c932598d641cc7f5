"""Exception handlers that return RFC 9457 problem documents."""

import errno
import json
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from coteach3d.api.request_body import OPENAPI_REMEDY
from coteach3d.core import errors
from coteach3d.core.io.labels.schema import format_validation_errors
from coteach3d.core.schemas.media_types import PROBLEM_MEDIA_TYPE

STATUS_CODE_BY_ERROR_TYPE: dict[type[Exception], int] = {
    errors.BadInputError: 422,
    errors.TooLargeError: 413,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.UnavailableError: 503,
    errors.OverloadedError: 503,
}


class ProblemDetails(BaseModel):
    type: str = Field(description=f"`{errors.PROBLEM_TYPE_PREFIX}` and a stable error code")
    title: str
    status: int
    detail: str
    file: str | None
    cause: str
    remedy: str | None


def get_status_code(error: errors.ProblemError) -> int:
    return next(
        status_code
        for error_type, status_code in STATUS_CODE_BY_ERROR_TYPE.items()
        if isinstance(error, error_type)
    )


def build_problem_response(status_code: int, error: errors.ProblemError, path: str) -> Response:
    """Return `error` as the problem document for a request to `path`."""
    # Clients of the inference protocol read the member `error`.
    extra_fields = {"error": str(error)} if path.startswith("/v2") else {}
    problem = ProblemDetails(
        type=errors.PROBLEM_TYPE_PREFIX + error.code,
        title=HTTPStatus(status_code).phrase,
        status=status_code,
        detail=str(error),
        file=error.file,
        cause=error.cause,
        remedy=error.remedy,
    )
    headers = {"WWW-Authenticate": "Bearer"} if status_code == 401 else {}
    if isinstance(error, errors.OverloadedError | errors.OutageError):
        headers["Retry-After"] = "1"
    # json.dumps escapes to ASCII: the message may quote a lone surrogate from the request.
    return Response(
        json.dumps(problem.model_dump() | extra_fields), status_code, headers, PROBLEM_MEDIA_TYPE
    )


async def _handle_exception(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case errors.ProblemError():
            return build_problem_response(get_status_code(error), error, path)
        case RequestValidationError():
            cause = format_validation_errors(error.errors())
            return build_problem_response(
                422,
                errors.ProblemError(
                    cause, remedy=OPENAPI_REMEDY, code=errors.ErrorCode.INVALID_OPTION
                ),
                path,
            )
        case HTTPException():
            problem_error = errors.ProblemError(
                error.detail.rstrip("."),
                remedy=OPENAPI_REMEDY,
                code=errors.ErrorCode.INVALID_REQUEST,
            )
            response = build_problem_response(error.status_code, problem_error, path)
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return build_problem_response(
                400,
                errors.ProblemError(
                    "the client disconnected before the response",
                    code=errors.ErrorCode.INVALID_REQUEST,
                ),
                path,
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            disk_error = errors.ProblemError(
                "the service's disk is full",
                remedy="Free some disk space.",
                code=errors.ErrorCode.DISK_FULL,
            )
            return build_problem_response(507, disk_error, path)
    raise error


def register_exception_handlers(app: FastAPI) -> None:
    for error_type in (
        *STATUS_CODE_BY_ERROR_TYPE,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        OSError,
    ):
        app.add_exception_handler(error_type, _handle_exception)
