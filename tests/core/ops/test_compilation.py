import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

KERNEL_DIRECTORY = Path(__file__).parents[3] / "core/ops/gpu"
MAX_SHARED_BYTES = 64 << 10  # the smallest shared memory among the supported GPUs


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(75, marks=pytest.mark.slow), pytest.param(86, marks=pytest.mark.slow), 90],
)
def test_kernels_compile_and_fit_in_shared_memory(architecture, tmp_path):
    pytest.importorskip("triton")
    script_path = Path(__file__).with_name("compile_for_gpu.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, script_path, str(architecture), "paper"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    shared_bytes_by_kernel = {
        kernel_name: int(byte_count)
        for kernel_name, byte_count in map(str.split, process.stdout.splitlines())
    }
    source = "".join(path.read_text() for path in KERNEL_DIRECTORY.glob("*.py"))
    launched_kernels = set(re.findall(r"(?:launch_kernel|_launch_per_ball)\(\s*(_\w+),", source))
    assert shared_bytes_by_kernel.keys() == launched_kernels - (
        {"_set_abstraction_kernel"} if architecture < 80 else set()
    )
    assert max(shared_bytes_by_kernel.values()) <= MAX_SHARED_BYTES
