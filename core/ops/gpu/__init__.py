"""The GPU backend, in Triton. No kernel depends on a feature of one GPU architecture."""

from coteach3d.core.ops.autograd import (
    batch_norm_relu,
    gather_first_layer,
    group_points,
    linear_max_pool,
    scatter_add,
    sparse_conv,
)
from coteach3d.core.ops.gpu import features, sparse
from coteach3d.core.ops.gpu.abstraction import fused_set_abstraction, supports_fusion
from coteach3d.core.ops.gpu.assignment import solve_assignment
from coteach3d.core.ops.gpu.boxes import box_iou, has_min_points, points_in_boxes
from coteach3d.core.ops.gpu.neighbours import ball_query, compute_ball_offsets, three_nn
from coteach3d.core.ops.gpu.nms import nms
from coteach3d.core.ops.gpu.sampling import farthest_point_sample
from coteach3d.core.ops.reference import find_keys, matmul_rows

SUPPORTS_CUDA_GRAPHS = True
