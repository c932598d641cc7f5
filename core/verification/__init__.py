"""Checks of the fast path (custom kernels, CUDA graphs) against the plain path on a simulated scan.

Final boxes cannot be compared between the two paths: rounding changes which votes form a cluster,
which displaces some boxes. Instead, each operator call is compared on identical inputs, and a graph
replay is compared with an eager run of the same kernels.
"""
