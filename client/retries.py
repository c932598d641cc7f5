"""The retry policy: which failures are retried, the backoff, and the deadline."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import httpx
from tenacity import RetryCallState, Retrying, retry_if_result, wait_exponential

from coteach3d.client.errors import parse_error_response
from coteach3d.core.errors import ProblemError
from coteach3d.core.schemas.media_types import PROBLEM_MEDIA_TYPE

INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 5.0
MAX_JITTER_FACTOR = 1.25
GATEWAY_ERROR_STATUS_CODES = (502, 503, 504)


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    error: ProblemError
    is_retryable: bool
    min_delay_seconds: float = 0


def classify_error_response(response: httpx.Response, idempotent: bool) -> FailedAttempt:
    """Retry `response` if it has Retry-After, or if a gateway failed an `idempotent` request."""
    error = parse_error_response(response)
    retry_after = response.headers.get("retry-after", "")
    if response.status_code in (429, 503) and retry_after.isdecimal():
        return FailedAttempt(error, is_retryable=True, min_delay_seconds=float(retry_after))
    is_from_service = response.headers.get("content-type") == PROBLEM_MEDIA_TYPE
    is_gateway_error = response.status_code in GATEWAY_ERROR_STATUS_CODES and not is_from_service
    return FailedAttempt(error, is_retryable=idempotent and is_gateway_error)


def _get_last_failure(retry_state: RetryCallState) -> FailedAttempt:
    assert retry_state.outcome is not None
    return retry_state.outcome.result()


def _compute_delay(retry_state: RetryCallState) -> float:
    backoff = wait_exponential(multiplier=INITIAL_BACKOFF_SECONDS, max=MAX_BACKOFF_SECONDS)(
        retry_state
    )
    delay = max(_get_last_failure(retry_state).min_delay_seconds, backoff)
    return delay * random.uniform(1, MAX_JITTER_FACTOR)


def send_with_retries(
    send_once: Callable[[], httpx.Response | FailedAttempt], retry_seconds: float
) -> httpx.Response:
    """Call `send_once` until it returns a response, or raise the error of its last failure.

    `retry_seconds` counts from the first failure, since one upload can take longer than that.
    """
    deadline = math.inf

    def is_next_attempt_past_deadline(retry_state: RetryCallState) -> bool:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + retry_seconds)
        return time.monotonic() + retry_state.upcoming_sleep > deadline

    outcome = Retrying(
        retry=retry_if_result(
            lambda result: isinstance(result, FailedAttempt) and result.is_retryable
        ),
        wait=_compute_delay,
        stop=is_next_attempt_past_deadline,
        retry_error_callback=_get_last_failure,
    )(send_once)
    if isinstance(outcome, FailedAttempt):
        raise outcome.error
    return outcome
