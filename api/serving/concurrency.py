"""A limit on concurrent detection requests, so that overload is rejected instead of queued."""

from collections.abc import Iterator
from contextlib import contextmanager

from coteach3d.core.errors import OverloadedError


class ConcurrencyLimiter:
    """Not thread-safe: use it only on the event loop's thread."""

    def __init__(self, max_in_flight: int) -> None:
        self._max_in_flight = max_in_flight
        self.in_flight = 0

    def check_capacity(self) -> None:
        if self.in_flight >= self._max_in_flight:
            raise OverloadedError(
                f"{self.in_flight} detection requests are in flight; "
                f"the limit is {self._max_in_flight}",
                remedy="Retry after 1 s, or raise COTEACH3D_MAX_DETECTIONS.",
            )

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        self.check_capacity()
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
