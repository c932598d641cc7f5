"""Compilation of the preprocessing kernels, so that no request waits for it."""

from functools import cache

import numpy as np

from coteach3d.core.frame_estimation.estimate import DeclaredFrame, estimate_frame
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.scans.load import array_to_scan
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_scan


@cache
def compile_preprocessing() -> None:
    """Estimate the frame of a tilted scan, and tile a wide one with points below its floor."""
    xyz = np.random.default_rng(0).uniform((0, 0, -0.5), (14, 3, 2), (30_000, 3))
    xyz[3000:, 2] = 0
    tilted_scan = array_to_scan(xyz + np.outer(xyz[:, 0], (0, 0, 0.15)))
    estimate_frame(tilted_scan.sampled_xyz, DeclaredFrame())
    preprocess_scan(xyz, Frame(), PreprocessingConfig(points=1024, voxel_mm=100))
