"""The backend that samples and searches with the PointNet++ CUDA extension.

Box operators use Triton, and the rest the reference. The extension's sampling breaks ties
differently, and skips points within 3 cm of the origin.
"""

from pointnet2_ops import pointnet2_utils
from torch import Tensor

from coteach3d.core.ops.gpu import box_iou, has_min_points, nms, points_in_boxes
from coteach3d.core.ops.reference import (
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

SUPPORTS_CUDA_GRAPHS = False  # the extension guarantees nothing about streams or allocation


def farthest_point_sample(xyz: Tensor, sample_count: int) -> Tensor:
    return pointnet2_utils.furthest_point_sample(xyz, sample_count).long()


def ball_query(xyz: Tensor, centers: Tensor, radius_squared: float, neighbour_count: int) -> Tensor:
    return pointnet2_utils.ball_query(radius_squared**0.5, neighbour_count, xyz, centers).long()


def three_nn(xyz: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    distances, indices = pointnet2_utils.three_nn(queries, xyz)
    return indices.long(), distances.square()
