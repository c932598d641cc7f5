"""The baseline's preprocessing: voxel means and a floor quantile, in NumPy."""

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig


def preprocess_plainly(xyz: ndarray, preprocessing: PreprocessingConfig) -> PreprocessedCloud:
    """Convert a clean `xyz` [N, 3], in metres with z up, to a network input."""
    x, y, z = np.floor(xyz.T * (1000 / preprocessing.voxel_mm)).astype(np.int64)
    _, voxel_indices = np.unique((x << 42) + (y << 21) + z, return_inverse=True)
    sums = np.stack([np.bincount(voxel_indices, coordinates) for coordinates in xyz.T], 1)
    centroids = sums / np.bincount(voxel_indices)[:, None]
    points = centroids[np.random.default_rng(0).permutation(len(sums))[: preprocessing.points]]
    origin = np.r_[points[:, :2].mean(0), np.quantile(points[:, 2], 0.01)]
    return PreprocessedCloud((points - origin).astype(np.float32), origin, Frame())
