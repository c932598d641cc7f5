"""The hardware description that is printed with each measurement."""

import platform
import re
from pathlib import Path

import torch


def describe_hardware(device: torch.device) -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    cpu_names = (
        re.findall(r"model name\s*: (.*)", cpuinfo_path.read_text())
        if cpuinfo_path.exists()
        else []
    )
    processor = (
        f"{cpu_names[0] if cpu_names else platform.machine()}, threads: {torch.get_num_threads()}"
    )
    gpu_prefix = f"{torch.cuda.get_device_name(device)} on " if device.type == "cuda" else ""
    return f"{gpu_prefix}{processor}; torch {torch.__version__}"
