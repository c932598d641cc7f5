"""Limits on the work of checking a dataset in a request. They never depend on the clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.types import LabelledScan


@dataclass(frozen=True, slots=True)
class WorkLimits:
    max_scan_count: int
    max_point_count: int
    max_pixel_count: int
    max_read_bytes: int  # a file that is read twice, as in format detection, counts twice


# An archive within these two limits has FULL_CHECK_LIMITS, and any other has PREFIX_LIMITS.
MAX_FULL_CHECK_FILES = 5_000
MAX_FULL_CHECK_BYTES = 1 << 30  # expanded
FULL_CHECK_LIMITS = WorkLimits(
    max_scan_count=MAX_FULL_CHECK_FILES,
    max_point_count=100_000_000,
    max_pixel_count=2_000_000_000,
    max_read_bytes=8 * MAX_FULL_CHECK_BYTES,
)
PREFIX_LIMITS = WorkLimits(
    max_scan_count=32,
    max_point_count=5_000_000,
    max_pixel_count=100_000_000,
    max_read_bytes=256 << 20,
)


class WorkLimitReached(BaseException):
    """Stops a check. No reader's `except Exception` catches it."""


def select_limits(members: Sequence[ArchiveMember]) -> WorkLimits:
    expanded_bytes = sum(member.size for member in members)
    is_full_check = len(members) <= MAX_FULL_CHECK_FILES and expanded_bytes <= MAX_FULL_CHECK_BYTES
    return FULL_CHECK_LIMITS if is_full_check else PREFIX_LIMITS


class WorkMeter:
    """Counts work before it is done. Each method raises WorkLimitReached beyond `limits`."""

    def __init__(self, limits: WorkLimits) -> None:
        self._limits = limits
        self._read_bytes = 0
        self._point_count = 0
        self._pixel_count = 0.0

    def count_read(self, byte_count: int) -> None:
        self._read_bytes += byte_count
        if self._read_bytes > self._limits.max_read_bytes:
            raise WorkLimitReached

    def count_entry(self, entry_index: int, _entry_count: int) -> None:
        if entry_index >= self._limits.max_scan_count:
            raise WorkLimitReached

    def count_scan(self, sample: LabelledScan) -> None:
        """Count `sample`, which is parsed, but not yet measured, and whose images are encoded."""
        self._point_count += len(sample.scan.xyz) + sample.scan.dropped_count
        self._pixel_count += sum(math.prod(view.camera.size) for view in sample.views)
        if (
            self._point_count > self._limits.max_point_count
            or self._pixel_count > self._limits.max_pixel_count
        ):
            raise WorkLimitReached
