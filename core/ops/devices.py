"""Device selection, and the process-wide setup of allocator, precision and operator backend."""

import ctypes
import logging
import platform
from typing import NamedTuple

import torch

from coteach3d.core import ops
from coteach3d.core.errors import UnavailableError, describe_exception
from coteach3d.core.ops.backends import Backend, load_backend, set_default_backend, use_backend
from coteach3d.core.ops.gpu_diagnosis import diagnose_gpu, has_nvidia_gpu

log = logging.getLogger(__name__)

# mallopt parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MALLOC_THRESHOLD_BYTES = 1 << 30
MIN_COMPUTE_CAPABILITY = (7, 5)  # the lowest for which the tests compile the Triton kernels


class KernelSelection(NamedTuple):
    """The operator implementation in use, and the reason if it is a fallback."""

    name: str
    fallback_reason: str | None = None

    def __str__(self) -> str:
        return f"{self.name}, since {self.fallback_reason}" if self.fallback_reason else self.name


def choose_device(device_name: str, probe: bool = True) -> torch.device:
    """Resolve `auto`, `cpu` or `cuda[:n]`. Raise UnavailableError if a named GPU is unusable.

    With `probe`, a GPU must also run a kernel, which creates a CUDA context in this process.
    """
    device = torch.device("cuda" if device_name == "auto" else device_name)
    if device.type == "cpu" or not (gpu_error := diagnose_gpu(device.index or 0, probe)):
        return device
    if device_name != "auto":
        raise UnavailableError(
            f"device {device_name} cannot be used: {gpu_error.cause}",
            remedy=f"{gpu_error.remedy} Or set COTEACH3D_DEVICE to auto or cpu.",
        )
    if has_nvidia_gpu():
        log.warning("using the CPU, although a GPU is present: %s", gpu_error)
    return torch.device("cpu")


def get_cpu_fallback_reason(device_name: str) -> UnavailableError | None:
    """Return the GPU error if `device_name` falls back to the CPU although a GPU is present."""
    return diagnose_gpu(0, True) if device_name == "auto" and has_nvidia_gpu() else None


def retain_freed_memory() -> None:
    """Stop glibc from unmapping each freed activation: the page faults would dominate a pass.

    It cannot be undone, so only the project's own processes call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MALLOC_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, MALLOC_THRESHOLD_BYTES)


def _diagnose_triton(device: torch.device) -> str | None:
    """Return why Triton kernels cannot run on `device`, or None if they can."""
    if (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        return "the compute capability is {}.{}; expected at least {}.{}".format(
            *capability, *MIN_COMPUTE_CAPABILITY
        )
    try:
        with use_backend("gpu"):
            ops.farthest_point_sample(torch.zeros(1, 2, 3, device=device), 2).cpu()
    except Exception as error:  # no Triton, no C compiler for its launcher, or an unknown GPU
        return f"Triton cannot run on {device}: {describe_exception(error)}"
    return None


def _choose_backend(device: torch.device, kernels: str) -> tuple[Backend, KernelSelection]:
    if kernels == "plain":
        return "reference", KernelSelection("plain")
    if kernels == "pointnet2_ops":
        try:
            if device.type != "cuda":
                raise ImportError(f"the device is {device}; expected a CUDA device")
            load_backend("pointnet2_ops")
        except ImportError as error:
            raise UnavailableError(
                f"pointnet2_ops cannot be used: {error}", remedy="Set COTEACH3D_KERNELS to auto."
            ) from error
        return "pointnet2_ops", KernelSelection(kernels)
    if device.type == "cpu":
        return "cpu", KernelSelection("numba")
    if fallback_reason := _diagnose_triton(device):
        log.warning("using plain PyTorch, which is much slower: %s", fallback_reason)
        return "reference", KernelSelection("plain", fallback_reason)
    return "gpu", KernelSelection("triton")


def enable_reduced_precision() -> None:
    """Allow TF32 matmuls on a GPU and bfloat16 on a CPU.

    The CPU setting also selects oneDNN, which unlike MKL uses AVX-512 on AMD processors too.
    """
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]


def select_kernels(device: torch.device, kernels: str = "auto") -> KernelSelection:
    """Set the matmul precision and the backend of `device` for the whole process.

    `kernels` is `auto`, `plain` or `pointnet2_ops`. Return the implementation that was selected.
    """
    if kernels == "auto":
        enable_reduced_precision()
    backend, selection = _choose_backend(device, kernels)
    set_default_backend(device.type, backend)
    return selection


def configure_device(device: torch.device, kernels: str = "auto") -> KernelSelection:
    """Tune the allocator of a process that the project owns, and call `select_kernels`."""
    retain_freed_memory()
    return select_kernels(device, kernels)
