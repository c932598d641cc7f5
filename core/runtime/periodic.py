"""Periodic background tasks, and retries during a storage outage."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tenacity

from coteach3d.core.errors import OutageError, ProblemError

log = logging.getLogger(__name__)

RETRY_TIMEOUT_SECONDS = 120
JOIN_TIMEOUT_SECONDS = 2  # a task that is blocked on a server must not delay process exit


class PeriodicTask:
    """Calls `action` without raising. Logs a repeated error once, and logs the recovery."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name = name
        self._action = action
        self.last_error: str | None = None

    def __call__(self) -> None:
        try:
            self._action()
        except Exception as error:
            is_expected = isinstance(error, ProblemError)
            cause = error.cause if isinstance(error, ProblemError) else repr(error)
            if cause != self.last_error:
                log.warning("%s failed: %s", self.name, error, exc_info=not is_expected)
            self.last_error = cause
        else:
            if self.last_error:
                log.info("%s recovered", self.name)
            self.last_error = None


@contextmanager
def run_periodically(task: PeriodicTask, interval_seconds: float) -> Iterator[None]:
    """Call `task` on a background thread, waiting `interval_seconds` before each call."""
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(interval_seconds):
            task()

    thread = threading.Thread(target=run_loop, name=task.name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(JOIN_TIMEOUT_SECONDS)


def retry_on_outage[Result](action: Callable[[], Result]) -> Result:
    """Call the idempotent `action`, retrying on OutageError for up to RETRY_TIMEOUT_SECONDS."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OutageError),
        wait=tenacity.wait_exponential(0.5, max=5),
        stop=tenacity.stop_after_delay(RETRY_TIMEOUT_SECONDS),
        before_sleep=lambda retry_state: log.warning(
            "retrying after an outage: %s", retry_state.outcome and retry_state.outcome.exception()
        ),
        reraise=True,
    )(action)
