"""Selection of the operator backend, per device type and per thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

from torch import Tensor

from coteach3d.core.ops.protocol import OperatorBackend

Backend = Literal["reference", "cpu", "gpu", "pointnet2_ops"]

_default_backends: dict[str, Backend] = {"cpu": "cpu", "cuda": "gpu"}
_backend_override: ContextVar[Backend | ModuleType | None] = ContextVar("backend", default=None)


@cache
def load_backend(backend_name: Backend) -> ModuleType:
    """Import `backend_name` on first use, since CPU installs have no Triton."""
    return import_module(f"{__package__}.{backend_name}")


def set_default_backend(device_type: str, backend_name: Backend) -> None:
    """Select `backend_name` for `device_type` in every thread of this process."""
    _default_backends[device_type] = backend_name


@contextmanager
def use_backend(backend: Backend | ModuleType) -> Iterator[None]:
    """Run this thread's operators on `backend` for every device, to compare or time them."""
    token = _backend_override.set(backend)
    try:
        yield
    finally:
        _backend_override.reset(token)


def get_backend(device_type: str) -> ModuleType:
    """Return this thread's backend module for `device_type`."""
    backend = _backend_override.get() or _default_backends[device_type]
    return load_backend(backend) if isinstance(backend, str) else backend


def is_reference_backend(device_type: str) -> bool:
    """Return whether the reference is this thread's backend for `device_type`."""
    return get_backend(device_type) is load_backend("reference")


def get_tensor_backend(tensor: Tensor) -> OperatorBackend:
    """Return this thread's backend for the device of `tensor`, typed for operator calls."""
    return get_backend(tensor.device.type)


def to_contiguous_float(tensor: Tensor) -> Tensor:
    """Return `tensor` detached, contiguous and float32, as the kernels require."""
    return tensor.detach().float().contiguous()
