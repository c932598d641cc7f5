"""The launcher of Numba kernels, and their shared helpers."""

import threading
from collections.abc import Callable
from contextlib import nullcontext

import numba
import numpy as np
import torch
from torch import Tensor

from coteach3d.core.runtime.jit import jit_inline

PARTITION_COUNT = 16  # partial sums; fixed, so that results do not depend on the thread count

# Where Numba finds no OpenMP, its own thread pool aborts if two threads enter it.
_launch_lock = threading.Lock()
_thread_state = threading.local()


def _convert_to_arrays(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.numpy(force=True)
    return tuple(map(_convert_to_arrays, argument)) if isinstance(argument, tuple) else argument


def launch_kernel(kernel: Callable[..., None], *arguments: object) -> None:
    """Call `kernel` with NumPy views of the tensor `arguments`, using torch's thread count."""
    thread_count = torch.get_num_threads()
    if getattr(_thread_state, "thread_count", None) != thread_count:
        with _launch_lock:
            numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
            # Numba's start-up resets the OpenMP pool that it shares with torch.
            torch.set_num_threads(thread_count)
        _thread_state.thread_count = thread_count
        _thread_state.lock = (
            _launch_lock if numba.threading_layer() == "workqueue" else nullcontext()
        )
    with _thread_state.lock:
        kernel(*map(_convert_to_arrays, arguments))


@jit_inline
def get_partition_range(partition: int, row_count: int) -> range:
    """Return the rows of `partition`, one of PARTITION_COUNT, among `row_count` rows.

    The range is unsigned, so that indexing by it needs no wraparound check.
    """
    return range(
        np.uint64(row_count * partition // PARTITION_COUNT),
        np.uint64(row_count * (partition + 1) // PARTITION_COUNT),
    )


def to_channels_first(tensor: Tensor) -> Tensor:
    """Transpose `tensor` [B, N, F] to contiguous [B, F, N], so that loops over N vectorise."""
    return tensor.transpose(1, 2).contiguous()
