"""The CPU baseline backend: plain PyTorch layers, fpsample's bucket FPS, and SciPy's k-d tree.

It uses coteach3d's box kernels, and its ball query returns the nearest points rather than the
first: both favour the baseline. Its sparse convolution is gather-matmul-scatter per kernel offset.
"""

import fpsample
import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from coteach3d.core.ops.cpu import box_iou, has_min_points, nms, points_in_boxes
from coteach3d.core.ops.reference import (
    SUPPORTS_CUDA_GRAPHS,
    batch_norm_relu,
    compute_ball_offsets,
    find_keys,
    gather_first_layer,
    group_points,
    linear_max_pool,
    matmul_rows,
    scatter_add,
    solve_assignment,
    sparse_conv,
    supports_fusion,
)


def farthest_point_sample(xyz: Tensor, sample_count: int) -> Tensor:
    # The heights that fpsample's documentation recommends.
    tree_height = 7 if xyz.shape[1] > 10_000 else 5 if xyz.shape[1] > 2000 else 3
    indices = [
        fpsample.bucket_fps_kdline_sampling(cloud, sample_count, h=tree_height, start_idx=0)
        for cloud in xyz.numpy()
    ]
    return torch.from_numpy(np.stack(indices).astype(np.int64))


def _query_kd_tree(
    xyz: Tensor, queries: Tensor, neighbour_count: int, max_distance: float
) -> tuple[Tensor, Tensor]:
    results = [
        KDTree(cloud, balanced_tree=False).query(
            cloud_queries,
            neighbour_count,
            distance_upper_bound=max_distance,
            workers=torch.get_num_threads() if len(cloud_queries) > 500 else 1,
        )
        for cloud, cloud_queries in zip(xyz.numpy(), queries.numpy(), strict=True)
    ]
    distance, index = (torch.from_numpy(np.stack(part)) for part in zip(*results, strict=True))
    return index, distance.float()


def ball_query(xyz: Tensor, centers: Tensor, radius_squared: float, neighbour_count: int) -> Tensor:
    index, _ = _query_kd_tree(xyz, centers, neighbour_count, radius_squared**0.5)
    return index.where(index < xyz.shape[1], index[..., :1])


def three_nn(xyz: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    index, distance = _query_kd_tree(xyz, queries, 3, np.inf)
    return index, distance.square()
