"""Compiled point-set primitives whose results do not depend on the order of the points.

They avoid torch, which would start a thread pool for each calling request thread.
"""
