"""Compile every Triton kernel for a GPU architecture, by training and detecting on meta tensors.

Usage: compile_for_gpu.py ARCHITECTURE PRESET. Prints each kernel's name and shared memory in bytes.

It needs no GPU, and runs as a subprocess because the other tests' Triton interpreter cannot
compile. Meta tensors also show that nothing synchronises with the device, which would break graph
capture.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from coteach3d.core import ops
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.inference.engine import predict_boxes
from coteach3d.core.model.factory import create_untrained_model
from coteach3d.core.ops.backends import load_backend, set_default_backend
from coteach3d.core.ops.layers import KernelMap
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.optimizer import MuonAdamW
from coteach3d.core.training.step import TrainStep

architecture = int(sys.argv[1])
preset = sys.argv[2]
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
)
shared_bytes_by_kernel = {}


def make_compiling_launcher(kernel, grid):
    def compile_kernel(*arguments, **constants):
        compiled_kernel = kernel.run(*arguments, grid=grid, warmup=True, **constants)
        assert compiled_kernel.asm["cubin"]
        kernel_name = kernel.__name__
        shared_bytes_by_kernel[kernel_name] = max(
            shared_bytes_by_kernel.get(kernel_name, 0), compiled_kernel.metadata.shared
        )

    return compile_kernel


JITFunction.__getitem__ = make_compiling_launcher
MuonAdamW.step = lambda *_: None  # fused AdamW needs a real device
set_default_backend("meta", "gpu")
if architecture >= 80:
    load_backend("gpu").features.get_grouped_feature_dtype = lambda _: torch.bfloat16
else:
    load_backend("gpu").supports_fusion = lambda *_: False

old_class, new_class = (ClassInfo(class_name, 1, (1, 1, 1)) for class_name in ("old", "new"))
for detector_name in ("votenet", "3detr", "3detr-m"):
    parent_model = replace(create_untrained_model(detector_name, preset), classes=(old_class,))
    parent_model.detector.add_classes([old_class])
    parent_model.detector.to("meta")
    with torch.device("meta"):
        points = torch.empty(2, 8, parent_model.preprocessing.points, 3)
        for method in ("sdcot++", "branch"):
            step = TrainStep(parent_model, [new_class], TrainingConfig(method=method))
            step(points, torch.empty(8, 9, 8), torch.empty(8, 8), torch.empty(3))
        predict_boxes(step.model, points[0], torch.empty(8, dtype=torch.int64))
# CAGroup3D's shapes depend on values, so only sparse convolution can run on meta tensors.
torch.backends.cuda.matmul.fp32_precision = "tf32" if architecture >= 80 else "ieee"
with torch.device("meta"):
    for in_channels, out_channels in ((5, 64), (512, 512)):
        rows = torch.empty(99, in_channels)
        weight = torch.empty(27, in_channels, out_channels, requires_grad=True)
        kernel_map = KernelMap(torch.empty(27, 99, dtype=torch.int32), 99)
        ops.sparse_conv(rows.requires_grad_(), weight, kernel_map).sum().backward()
for kernel_name, byte_count in shared_bytes_by_kernel.items():
    print(kernel_name, byte_count)
