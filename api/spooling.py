"""Bounds on the memory and the disk space that uploads take. Use it on the event loop only."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from coteach3d.core.errors import ErrorCode, OverloadedError

# Typical scans stay in memory, so that detection works even when the disk is full.
MAX_IN_MEMORY_BYTES = 16 << 20
MIN_IN_MEMORY_BYTES = 64 << 10
MAX_TOTAL_IN_MEMORY_BYTES = 256 << 20
SMALL_UPLOAD_BYTES = 1 << 20
SMALL_UPLOAD_RESERVE_BYTES = 64 << 20  # the part of the total that larger uploads cannot take
DISK_CHECK_INTERVAL_BYTES = 1 << 20
MIN_FREE_DISK_BYTES = 256 << 20  # left for the database and for checkpoints


class SpoolBudget:
    """The memory that all uploads in progress may buffer. The others go to disk."""

    def __init__(self) -> None:
        self.reserved_bytes = 0

    @contextmanager
    def reserve_buffer(self, body_bytes: int, file_count: int = 1) -> Iterator[int]:
        """Yield the size above which a file goes to disk. `body_bytes` is 0 if it is unknown."""
        byte_count = min(body_bytes or sys.maxsize, MAX_IN_MEMORY_BYTES * file_count)
        free_bytes = MAX_TOTAL_IN_MEMORY_BYTES - self.reserved_bytes
        if byte_count > SMALL_UPLOAD_BYTES:
            free_bytes -= SMALL_UPLOAD_RESERVE_BYTES
        if byte_count > free_bytes:
            yield MIN_IN_MEMORY_BYTES
            return
        self.reserved_bytes += byte_count
        try:
            yield MAX_IN_MEMORY_BYTES
        finally:
            self.reserved_bytes -= byte_count


def check_disk_space(previous_bytes: int, received_bytes: int) -> None:
    """Reject an upload that has grown from `previous_bytes` if the disk is nearly full."""
    is_in_same_interval = (
        previous_bytes // DISK_CHECK_INTERVAL_BYTES == received_bytes // DISK_CHECK_INTERVAL_BYTES
    )
    if received_bytes < MAX_IN_MEMORY_BYTES + DISK_CHECK_INTERVAL_BYTES or is_in_same_interval:
        return
    if (free_bytes := shutil.disk_usage(tempfile.gettempdir()).free) < MIN_FREE_DISK_BYTES:
        raise OverloadedError(
            f"after {received_bytes:,} bytes of the upload, the service's disk has only "
            f"{free_bytes:,} bytes free",
            remedy="Retry when other uploads have ended, or free some disk space.",
            code=ErrorCode.DISK_FULL,
        )
