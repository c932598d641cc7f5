"""The reference backend: each operator in plain PyTorch, against which the kernels are tested.

See `coteach3d.core.ops` for the arguments' shapes and units.
"""

from itertools import product

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from coteach3d.core.geometry.boxes import Boxes, rotate_2d, rotate_about_z
from coteach3d.core.ops.layers import EPSILON, MOMENTUM, KernelMap, NormParameters

SUPPORTS_CUDA_GRAPHS = False  # whether a CUDA graph can capture these operators
# These bound the memory of the temporaries.
BOX_PAIRS_PER_CHUNK = 1 << 15
POINT_PAIRS_PER_CHUNK = 1 << 23


def supports_fusion(device: torch.device, hidden_width: int) -> bool:
    """Return False: this backend has no `fused_set_abstraction`."""
    return False


def _compute_squared_distances(queries: Tensor, xyz: Tensor) -> Tensor:
    x, y, z = (queries[:, :, None] - xyz[:, None]).unbind(-1)
    return x * x + y * y + z * z


def farthest_point_sample(xyz: Tensor, sample_count: int) -> Tensor:
    sample_indices = xyz.new_zeros(len(xyz), sample_count, dtype=torch.int64)
    min_squared_distances = torch.full_like(xyz[..., 0], torch.inf)
    for step in range(1, sample_count):
        last_sample = group_points(xyz, sample_indices[:, step - 1 : step])
        min_squared_distances = min_squared_distances.minimum(
            _compute_squared_distances(last_sample, xyz)[:, 0]
        )
        sample_indices[:, step] = min_squared_distances.argmax(1)
    return sample_indices


def ball_query(xyz: Tensor, centers: Tensor, radius_squared: float, neighbour_count: int) -> Tensor:
    chunk_size = max(1, POINT_PAIRS_PER_CHUNK // xyz[..., 0].numel())
    chunks = centers.split(chunk_size, dim=1)
    return torch.cat(
        [_query_balls(xyz, chunk, radius_squared, neighbour_count) for chunk in chunks], dim=1
    )


def _query_balls(
    xyz: Tensor, centers: Tensor, radius_squared: float, neighbour_count: int
) -> Tensor:
    cumulative_hits = (_compute_squared_distances(centers, xyz) < radius_squared).cumsum(-1)
    ranks = torch.arange(1, neighbour_count + 1, device=xyz.device).repeat(*centers.shape[:2], 1)
    point_indices = torch.searchsorted(cumulative_hits, ranks)
    valid_mask = point_indices < xyz.shape[1]
    return point_indices.where(valid_mask, point_indices[..., :1].where(valid_mask[..., :1], 0))


def group_points(features: Tensor, index: Tensor) -> Tensor:
    first_row = torch.arange(len(index), device=index.device)[:, None] * features.shape[1]
    rows = features.flatten(0, 1).index_select(0, (index + first_row).flatten())
    return rows.unflatten(0, index.shape)


def scatter_add(rows: Tensor, index: Tensor, output_count: int) -> Tensor:
    return rows.new_zeros(output_count, rows.shape[1]).index_add_(0, index, rows)


def compute_ball_offsets(
    xyz: Tensor, centers: Tensor, neighbour_indices: Tensor, radius: float
) -> Tensor:
    points = group_points(xyz, neighbour_indices.flatten(1)).view(*neighbour_indices.shape, 3)
    return torch.cat([(points - centers[:, :, None]) / radius, points[..., 2:]], dim=-1)


def gather_first_layer(
    offsets: Tensor, neighbour_indices: Tensor, projected_features: Tensor | None, weight: Tensor
) -> Tensor:
    rows = functional.linear(offsets.flatten(0, 2)[:, : weight.shape[1]], weight)
    return (
        rows
        if projected_features is None
        else rows + group_points(projected_features, neighbour_indices.flatten(1)).flatten(0, 1)
    )


def batch_norm_relu(rows: Tensor, norm: NormParameters, training: bool) -> Tensor:
    return functional.batch_norm(
        rows, norm.mean, norm.variance, norm.weight, norm.bias, training, MOMENTUM, EPSILON
    ).relu_()


def linear_max_pool(rows: Tensor, weight: Tensor) -> Tensor:
    activations = functional.linear(rows, weight)
    return activations.max(dim=1).values if activations.requires_grad else activations.amax(dim=1)


def three_nn(xyz: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    squared_distances, indices = _compute_squared_distances(queries, xyz).sort(dim=-1, stable=True)
    return indices[..., :3], squared_distances[..., :3]


def points_in_boxes(xyz: Tensor, packed_boxes: Tensor) -> Tensor:
    boxes = Boxes.unpack(packed_boxes)
    offset = xyz[:, None] - boxes.center[:, :, None]
    local_xyz = rotate_about_z(offset, -boxes.yaw[..., None])
    return (local_xyz.abs() <= boxes.size[:, :, None] / 2).all(-1)


def has_min_points(xyz: Tensor, packed_boxes: Tensor, min_points: int) -> Tensor:
    return points_in_boxes(xyz, packed_boxes).sum(-1) >= min_points


def _clip_polygons(polygons: Tensor, axis: int, side: int, limit: Tensor) -> Tensor:
    """Clip [P, V, 2] polygons to `side * coordinate <= limit`, [P, 1], giving [P, 2 V, 2].

    This is Sutherland-Hodgman with fixed shapes: a vertex outside is moved onto the clip line,
    which adds no area, and is followed by its edge's crossing of that line, or else repeated.
    """
    excess = side * polygons[..., axis] - limit
    next_excess = excess.roll(-1, 1)
    clamped = polygons.clone()
    clamped[..., axis] -= side * excess.clamp(min=0)
    intersections = polygons.lerp(
        polygons.roll(-1, 1), (excess / (excess - next_excess))[..., None]
    )
    intersections = intersections.where((excess * next_excess < 0)[..., None], clamped)
    return torch.stack([clamped, intersections], dim=2).flatten(1, 2)


def _compute_intersection_area(first_boxes: Boxes, second_boxes: Boxes) -> Tensor:
    """Return the footprint intersections of `first_boxes` and `second_boxes` [P], in m^2."""
    polygons = rotate_2d(
        second_boxes.compute_footprint() - first_boxes.center[:, None, :2],
        -first_boxes.yaw[:, None],
    )
    for axis, side in product((0, 1), (1, -1)):
        polygons = _clip_polygons(polygons, axis, side, first_boxes.size[:, axis, None] / 2)
    x, y = polygons.unbind(-1)
    return (x * y.roll(-1, 1) - y * x.roll(-1, 1)).sum(1).clamp(min=0) / 2


def box_iou(first_packed: Tensor, second_packed: Tensor) -> Tensor:
    first_boxes, second_boxes = (
        Boxes.unpack(first_packed.double()),
        Boxes.unpack(second_packed.double()),
    )
    row_boxes = first_boxes[:, :, None]
    column_boxes = second_boxes[:, None]
    top = torch.minimum(
        row_boxes.center + row_boxes.size / 2, column_boxes.center + column_boxes.size / 2
    )[..., 2]
    bottom = torch.maximum(
        row_boxes.center - row_boxes.size / 2, column_boxes.center - column_boxes.size / 2
    )[..., 2]
    radius_sums = (
        row_boxes.size[..., :2].norm(dim=-1) + column_boxes.size[..., :2].norm(dim=-1)
    ) / 2
    is_near = ((row_boxes.center - column_boxes.center)[..., :2].norm(dim=-1) < radius_sums) & (
        top > bottom
    )
    area = torch.zeros_like(top)
    for pair_indices in is_near.nonzero().split(BOX_PAIRS_PER_CHUNK):
        batch_index, row, column = pair_indices.unbind(1)
        area[batch_index, row, column] = _compute_intersection_area(
            first_boxes[batch_index, row], second_boxes[batch_index, column]
        )
    intersection = area * (top - bottom).clamp(min=0)
    union = row_boxes.size.prod(-1) + column_boxes.size.prod(-1) - intersection
    return (intersection / union.clamp(min=1e-20)).float()


def nms(overlap_mask: Tensor, score: Tensor, candidate_mask: Tensor) -> Tensor:
    # Copy to the host, where reading an element needs no transfer.
    overlaps = overlap_mask.numpy(force=True)
    remaining_mask = candidate_mask.numpy(force=True).copy()
    keep_mask = np.zeros_like(remaining_mask)
    for batch_index, order in enumerate(
        score.argsort(dim=1, descending=True, stable=True).tolist()
    ):
        for box_index in order:
            if remaining_mask[batch_index, box_index]:
                keep_mask[batch_index, box_index] = True
                remaining_mask[batch_index] &= ~overlaps[batch_index, box_index]
    return torch.from_numpy(keep_mask).to(candidate_mask.device)


def solve_assignment(cost: Tensor, valid_mask: Tensor) -> Tensor:
    assigned_rows = torch.full((len(cost), cost.shape[2]), -1)
    for sample_assignment, sample_cost, row_mask in zip(
        assigned_rows.numpy(), cost.cpu().numpy(), valid_mask.cpu().numpy(), strict=True
    ):
        row_indices, column_indices = linear_sum_assignment(sample_cost[row_mask])
        sample_assignment[column_indices] = row_mask.nonzero()[0][row_indices]
    return assigned_rows.to(cost.device)


def find_keys(keys: Tensor, queries: Tensor, shifts: Tensor) -> Tensor:
    shifted_queries = queries + shifts[:, None]
    indices = torch.searchsorted(keys, shifted_queries, out_int32=True).clamp_(max=len(keys) - 1)
    return indices.where(keys[indices] == shifted_queries, -1)


matmul_rows = torch.matmul


def sparse_conv(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    output = features.new_zeros(kernel_map.table.shape[1], weight.shape[2])
    for input_indices, offset_weight in zip(kernel_map.table, weight, strict=True):
        output_indices = (input_indices >= 0).nonzero()[:, 0]
        output.index_add_(
            0,
            output_indices,
            features.index_select(0, input_indices[output_indices]) @ offset_weight,
        )
    return output
