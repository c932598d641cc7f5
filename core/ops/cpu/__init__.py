"""The CPU backend, in Numba. Outer loops are parallel; inner loops are branch-free to vectorise."""

from coteach3d.core.ops.autograd import (
    batch_norm_relu,
    gather_first_layer,
    group_points,
    linear_max_pool,
    scatter_add,
    sparse_conv,
)
from coteach3d.core.ops.cpu import features, sparse
from coteach3d.core.ops.cpu.abstraction import fused_set_abstraction, supports_fusion
from coteach3d.core.ops.cpu.boxes import box_iou, has_min_points, points_in_boxes
from coteach3d.core.ops.cpu.neighbours import (
    ball_query,
    compute_ball_offsets,
    farthest_point_sample,
    three_nn,
)
from coteach3d.core.ops.cpu.nms import nms
from coteach3d.core.ops.cpu.sparse import find_keys, matmul_rows
from coteach3d.core.ops.reference import solve_assignment

SUPPORTS_CUDA_GRAPHS = False
