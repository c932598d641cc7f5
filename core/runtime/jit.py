"""Numba compilation decorators. They are outside `core.ops`, whose import loads torch."""

import numba

# NumPy's error model drops the zero check that would keep a division from vectorising.
jit_parallel = numba.njit(parallel=True, nogil=True, cache=True, error_model="numpy")
jit_serial = numba.njit(nogil=True, cache=True, error_model="numpy")
jit_inline = numba.njit(inline="always", error_model="numpy")
