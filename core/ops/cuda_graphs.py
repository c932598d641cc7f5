"""CUDA graph capture and replay of a function with static shapes."""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from coteach3d.core.ops.backends import get_backend

_capture_lock = threading.Lock()
# cuBLAS keeps a workspace for each stream and a graph keeps its address, so live graphs must not
# share a stream, and the streams of freed graphs are reused.
_free_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def supports_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and get_backend(device.type).SUPPORTS_CUDA_GRAPHS


def allocate_pinned(
    device: torch.device, *shape: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Allocate an uninitialised host tensor of `shape`, pinned if `device` is a GPU."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> Iterator[None]:
    """Capture into `graph`. Unlike `torch.cuda.graph`, do not synchronise the serving device."""
    with _capture_lock:
        gc.disable()  # freeing another graph on this thread would invalidate the capture
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                yield
            finally:
                graph.capture_end()
        finally:
            gc.enable()


class CudaGraphRunner:
    """Call `function` on `device` with host tensors, and return its output on the host.

    On a GPU, the first call with each set of shapes runs eagerly and then captures a graph, which
    later calls replay. The graphs share a memory pool, so calls must not overlap.
    """

    def __init__(
        self, function: Callable[..., Tensor], device: torch.device, use_graphs: bool = True
    ) -> None:
        self._function = function
        self._device = device
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._stream: torch.cuda.Stream | None = None
        if use_graphs and supports_cuda_graphs(device):
            with _capture_lock:
                free_streams = _free_streams[device]
                self._stream = free_streams.pop() if free_streams else torch.cuda.Stream(device)
            weakref.finalize(self, free_streams.append, self._stream)
            self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: Tensor, prefetch: Callable[[], object] = lambda: None) -> Tensor:
        """Run the function on `inputs`, and call `prefetch` while the device computes."""
        if self._stream is None:
            output = self._function(*(host_input.to(self._device) for host_input in inputs))
            prefetch()
            return output.cpu()
        shapes = tuple(host_input.shape for host_input in inputs)
        if shapes not in self._graphs:
            torch.cuda.current_stream(self._device).synchronize()  # wait for the weights' upload
        with torch.cuda.stream(self._stream):
            if shapes in self._graphs:
                graph, static_inputs, output = self._graphs[shapes]
                for static_input, host_input in zip(static_inputs, inputs, strict=True):
                    static_input.copy_(host_input, non_blocking=True)
                graph.replay()
            else:
                static_inputs = [host_input.to(self._device) for host_input in inputs]
                graph = torch.cuda.CUDAGraph()
                output = self._function(*static_inputs)
                with _capture_graph(graph, self._pool):
                    static_output = self._function(*static_inputs)
                self._graphs[shapes] = (graph, static_inputs, static_output)
            host_output = output.to("cpu", non_blocking=True)
        prefetch()
        self._stream.synchronize()
        return host_output
