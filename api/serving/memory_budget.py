"""The memory that a task process can reserve, from the memory that is free at that moment."""

from collections.abc import Mapping
from dataclasses import dataclass

from coteach3d.core.errors import ErrorCode, OverloadedError, ProblemError, UnavailableError
from coteach3d.core.runtime.free_memory import measure_memory, measure_resident_bytes

PROCESS_BYTES = 280 << 20  # the interpreter, libraries and kernels of a task process


def make_memory_error(
    cause: str = "the service ran out of memory for the input", is_transient: bool = False
) -> ProblemError:
    return (OverloadedError if is_transient else UnavailableError)(
        cause,
        remedy="Split or downsample the input, or give the service more memory.",
        code=ErrorCode.INSUFFICIENT_MEMORY,
    )


@dataclass(frozen=True, slots=True)
class Capacity:
    """The memory that the task of one process can have."""

    available_bytes: int  # now
    max_bytes: int  # an upper bound, if nothing else used memory
    limit_bytes: int

    def make_error(self, byte_count: int) -> ProblemError:
        return make_memory_error(
            f"the input needs about {byte_count / 1e9:.2f} GB of memory, but the service has "
            f"{max(0, self.available_bytes) / 1e9:.2f} GB available, "
            f"of {self.limit_bytes / 1e9:.2f} GB",
            is_transient=2 * byte_count < self.limit_bytes,
        )


@dataclass(frozen=True, slots=True)
class MemoryBudget:
    limit_bytes: int | None
    headroom_bytes: int  # never reserved: the serving process needs it for small inputs

    def measure_capacity(self, pid: int | None, reservations_by_pid: Mapping[int, int]) -> Capacity:
        """Return the capacity of process `pid`, or of a new one, beside the other reservations.

        A reservation counts only as far as its process has not yet allocated it.
        """
        # Read first: an allocation between the two readings is then counted twice, not missed.
        unallocated_bytes = sum(
            max(0, PROCESS_BYTES + reserved_bytes - measure_resident_bytes(other_pid))
            for other_pid, reserved_bytes in reservations_by_pid.items()
            if other_pid != pid
        )
        resident_bytes = measure_resident_bytes(pid) if pid else 0
        free_bytes, limit_bytes = measure_memory(self.limit_bytes)
        overhead_bytes = self.headroom_bytes + PROCESS_BYTES
        available_bytes = free_bytes + resident_bytes - unallocated_bytes - overhead_bytes
        return Capacity(available_bytes, limit_bytes - overhead_bytes, limit_bytes)
