"""Detection of an NVIDIA GPU on the host, and diagnosis of why PyTorch cannot use it."""

import os
import re
from functools import cache
from pathlib import Path

import torch

from coteach3d.core.errors import UnavailableError, describe_exception

DEVICE_DIRECTORY = Path("/dev")
PCI_DIRECTORY = Path("/sys/bus/pci/devices")
DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
NVIDIA_VENDOR_ID = "0x10de"
DISPLAY_CLASS_PREFIX = "0x03"


def _has_device_node() -> bool:
    return any(DEVICE_DIRECTORY.glob("nvidia[0-9]*"))


def has_nvidia_gpu() -> bool:
    """Return whether CUDA, a device node or the PCI bus shows a GPU, usable or not."""
    return (
        torch.cuda.device_count() > 0
        or _has_device_node()
        or any(
            vendor_file.read_text().strip() == NVIDIA_VENDOR_ID
            and vendor_file.with_name("class").read_text().startswith(DISPLAY_CLASS_PREFIX)
            for vendor_file in PCI_DIRECTORY.glob("*/vendor")
        )
    )


def get_driver_version() -> str | None:
    """Return the version of NVIDIA's kernel module, or None if it is not loaded."""
    version_text = DRIVER_VERSION_FILE.read_text() if DRIVER_VERSION_FILE.exists() else ""
    return match[0] if (match := re.search(r"\b\d{3,}\.[\d.]+", version_text)) else None


def _explain_missing_device(device_index: int, device_count: int) -> UnavailableError:
    if torch.version.cuda is None:
        return UnavailableError(
            f"torch {torch.__version__} is built without CUDA",
            remedy="Install PyTorch's CUDA build, or use the CUDA image.",
        )
    cause = f"the CUDA device count is {device_count}"
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return UnavailableError(
            f"{cause}, with CUDA_VISIBLE_DEVICES={visible_devices!r}",
            remedy="Unset CUDA_VISIBLE_DEVICES, or add the GPU's index to its value.",
        )
    if device_count:
        return UnavailableError(
            f"{cause}; the device index is {device_index}",
            remedy=f"Use a device index below {device_count}.",
        )
    if not _has_device_node():
        return UnavailableError(
            f"{cause}, and there is no /dev/nvidia0",
            remedy="Install NVIDIA's driver; in a container, expose the GPU with `--gpus all`.",
        )
    return UnavailableError(
        f"{cause}; PyTorch needs CUDA {torch.version.cuda}, and the driver version is "
        f"{get_driver_version() or 'unknown'}",
        remedy="Upgrade the driver, or install a PyTorch build for the driver's CUDA version.",
    )


@cache
def diagnose_gpu(device_index: int, probe: bool) -> UnavailableError | None:
    """Return why GPU `device_index` is unusable, or None. `probe` also runs a test kernel."""
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device_index >= device_count:
        return _explain_missing_device(device_index, device_count)
    if probe:
        try:
            torch.ones(8, device=f"cuda:{device_index}").sum().item()
        except RuntimeError as error:
            return UnavailableError(
                f"a test kernel on cuda:{device_index} raised {describe_exception(error)}",
                remedy="Check in `nvidia-smi` that the GPU has free memory and is not reserved, "
                "and that this PyTorch build supports its compute capability.",
            )
    return None
