"""Client errors, and the conversion of an HTTP error response to an exception."""

import httpx

from coteach3d.core import errors
from coteach3d.core.schemas.media_types import PROBLEM_MEDIA_TYPE


class AccessError(errors.ProblemError):
    """The key is missing, invalid, or not authorised for this endpoint."""


class UnreachableError(errors.UnavailableError):
    """No response arrived."""


ERROR_TYPES_BY_STATUS_CODE: dict[int, type[errors.ProblemError]] = {
    400: errors.BadInputError,
    401: AccessError,
    403: AccessError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    413: errors.TooLargeError,
    422: errors.BadInputError,
    429: errors.UnavailableError,
    502: errors.UnavailableError,
    503: errors.UnavailableError,
    504: errors.UnavailableError,
    507: errors.UnavailableError,
}


def parse_error_response(response: httpx.Response) -> errors.ProblemError:
    """Return the error for the status of `response`, with a note of the request id."""
    status_code = response.status_code
    error_type = ERROR_TYPES_BY_STATUS_CODE.get(status_code, errors.ProblemError)
    if response.headers.get("content-type") == PROBLEM_MEDIA_TYPE:
        problem = response.json()
        error_code = problem.get("type", "").partition(errors.PROBLEM_TYPE_PREFIX)[2]
        error = error_type(
            problem["cause"], file=problem["file"], remedy=problem["remedy"], code=error_code
        )
    else:
        error = error_type(
            f"{response.url.netloc.decode()} answered {status_code} {response.reason_phrase}",
            remedy="The response is not coteach3d's: check the URL and any reverse proxy.",
        )
    error.add_note(f"HTTP {status_code}, request {response.headers.get('x-request-id', 'unknown')}")
    return error
