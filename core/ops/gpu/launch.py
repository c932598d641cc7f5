"""The Triton kernel launcher, and the tile shape of row-wise kernels."""

from typing import Any

import torch
import triton

TILE_SIZE = 4096  # elements per program


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, exact: bool = True, **constants: Any
) -> None:
    """Launch `kernel` on the device of `arguments[0]`; do nothing if `grid` is empty.

    `exact` disables fused multiply-add, so that distances equal the reference's bit for bit.
    """
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, enable_fp_fusion=not exact, **constants)


def get_tile_shape(width: int) -> dict[str, Any]:
    """Return the constants of the tile that one program processes in an [R, width] matrix."""
    padded_width = triton.next_power_of_2(width)
    return {"BLOCK_ROWS": max(1, TILE_SIZE // padded_width), "BLOCK_WIDTH": padded_width}
