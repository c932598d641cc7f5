"""Triton helpers for loading points and computing squared distances."""

import triton
import triton.language as tl


@triton.jit
def load_points(xyz: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Load x, y and z of `xyz` [N, 3] at `index`; 0 where `mask` is False."""
    pointer = xyz + 3 * index
    return (
        tl.load(pointer, mask, 0.0),
        tl.load(pointer + 1, mask, 0.0),
        tl.load(pointer + 2, mask, 0.0),
    )


@triton.jit
def compute_squared_norm(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return x * x + y * y + z * z
