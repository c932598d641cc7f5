"""Baselines: the same network and weights on third-party operators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from coteach3d.core.ops.backends import get_backend, load_backend, use_backend

PEER_NAMES = {"cpu": "PyTorch, fpsample, SciPy", "cuda": "PyTorch, pointnet2_ops"}


@contextmanager
def use_float32_backend(backend: ModuleType) -> Iterator[None]:
    """Use `backend` with IEEE float32 matrix multiplication."""
    matmul_backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    saved_precisions = [matmul_backend.fp32_precision for matmul_backend in matmul_backends]
    for matmul_backend in matmul_backends:
        matmul_backend.fp32_precision = "ieee"
    try:
        with use_backend(backend):
            yield
    finally:
        for matmul_backend, precision in zip(matmul_backends, saved_precisions, strict=True):
            matmul_backend.fp32_precision = precision


def is_peer_active(device: torch.device) -> bool:
    return get_backend(device.type).__name__.endswith(("cpu_peer", "pointnet2_ops"))


def compare_with_peer(device: torch.device, measure_ms: Callable[[], float]) -> list[float | None]:
    """Return the peer's time, coteach3d's, and their ratio; None where the peer is missing."""
    coteach3d_ms = measure_ms()
    if device.type == "cuda" and not find_spec("pointnet2_ops"):
        return [None, coteach3d_ms, None]
    peer_backend = (
        import_module("timing.cpu_peer") if device.type == "cpu" else load_backend("pointnet2_ops")
    )
    with use_float32_backend(peer_backend):
        peer_ms = measure_ms()
    return [peer_ms, coteach3d_ms, peer_ms / coteach3d_ms]
