"""Point cloud and box operators. Each has one entry point, which dispatches on the device.

Shape letters: B clouds, N points, K samples, S neighbours, M boxes, F and G features. Coordinates
are float32 metres and indices int64. Gradients flow only to features and weights.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.ops.backends import get_tensor_backend, to_contiguous_float
from coteach3d.core.ops.layers import KernelMap, LayerParameters, NormParameters
from coteach3d.core.ops.protocol import FusingBackend


def farthest_point_sample(xyz: Tensor, sample_count: int) -> Tensor:
    """Return [B, sample_count] indices into `xyz` [B, N, 3] by farthest point sampling.

    Sampling starts at index 0, and ties go to the lowest index.
    """
    return get_tensor_backend(xyz).farthest_point_sample(to_contiguous_float(xyz), sample_count)


def ball_query(xyz: Tensor, centers: Tensor, radius: float, neighbour_count: int) -> Tensor:
    """Return [B, K, S] indices of `xyz` [B, N, 3] strictly within `radius` of `centers` [B, K, 3].

    They are the lowest S = `neighbour_count` indices, padded with the first; an empty ball gives 0.
    """
    return get_tensor_backend(xyz).ball_query(
        to_contiguous_float(xyz), to_contiguous_float(centers), radius * radius, neighbour_count
    )


def compute_ball_offsets(
    xyz: Tensor, centers: Tensor, neighbour_indices: Tensor, radius: float
) -> Tensor:
    """Return [B, K, S, 4]: each neighbour's offset from its centre over `radius`, then its z.

    `xyz` is [B, N, 3], `centers` [B, K, 3] and `neighbour_indices` [B, K, S].
    """
    return get_tensor_backend(xyz).compute_ball_offsets(
        to_contiguous_float(xyz), to_contiguous_float(centers), neighbour_indices, radius
    )


def group_points(features: Tensor, index: Tensor) -> Tensor:
    """Gather `features` [B, N, F] by the per-cloud `index` [B, ...], giving [B, ..., F]."""
    return (
        get_tensor_backend(features)
        .group_points(features, index.flatten(1).contiguous())
        .view(*index.shape, -1)
    )


def scatter_add(rows: Tensor, index: Tensor, output_count: int) -> Tensor:
    """Sum `rows` [N, F] into the output rows `index` [N], giving [output_count, F]."""
    return get_tensor_backend(rows).scatter_add(rows, index, output_count)


def batch_norm_relu(features: Tensor, norm: NormParameters, training: bool) -> Tensor:
    """Apply batch norm and ReLU to `features` [..., F].

    With `training`, use the batch statistics, and update the running statistics of `norm` in place.
    """
    return (
        get_tensor_backend(features)
        .batch_norm_relu(features.flatten(0, -2), norm, training)
        .view_as(features)
    )


def set_abstraction(
    offsets: Tensor,
    neighbour_indices: Tensor,
    projected_features: Tensor | None,
    layers: Sequence[LayerParameters],
    training: bool,
) -> Tensor:
    """Apply a PointNet++ set abstraction of two or three `layers`, giving [B, K, G].

    The first layer maps the leading columns of `offsets` [B, K, S, 4], and adds
    `projected_features` [B, N, F], if any, at `neighbour_indices` [B, K, S]. Max pooling over S
    comes before the last batch norm.
    """
    backend = get_tensor_backend(offsets)
    first_layer, *middle_layers, last_layer = layers
    inputs = (
        projected_features,
        *(tensor for layer in layers for tensor in (layer.weight, *layer.norm)),
    )
    requires_grad = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in inputs
    )
    hidden_width = max(len(layer.weight) for layer in (first_layer, *middle_layers))
    if not (training or requires_grad) and backend.supports_fusion(offsets.device, hidden_width):
        fusing_backend = cast(FusingBackend, backend)
        return fusing_backend.fused_set_abstraction(
            offsets, neighbour_indices, projected_features, layers
        )
    rows = backend.gather_first_layer(
        offsets, neighbour_indices, projected_features, first_layer.weight
    )
    rows = backend.batch_norm_relu(rows, first_layer.norm, training)
    for layer in middle_layers:
        rows = functional.linear(rows, layer.weight.to(rows.dtype))
        rows = backend.batch_norm_relu(rows, layer.norm, training)
    pooled_features = backend.linear_max_pool(
        rows.unflatten(0, (-1, neighbour_indices.shape[2])), last_layer.weight.to(rows.dtype)
    )
    pooled_features = backend.batch_norm_relu(pooled_features, last_layer.norm, training)
    return pooled_features.unflatten(0, neighbour_indices.shape[:2])


def three_nn(xyz: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Find the 3 nearest neighbours in `xyz` [B, N >= 3, 3] of each of `queries` [B, K, 3].

    Return indices [B, K, 3], nearest first and lowest on ties, and inverse-distance weights
    [B, K, 3] that sum to 1.
    """
    indices, squared_distances = get_tensor_backend(xyz).three_nn(
        to_contiguous_float(xyz), to_contiguous_float(queries)
    )
    inverse_distances = (squared_distances + 1e-16).rsqrt()
    return indices, inverse_distances / inverse_distances.sum(-1, keepdim=True)


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """Interpolate `features` [B, N, F] by `three_nn`'s `indices` and `weight`, giving [B, K, F]."""
    return (group_points(features, indices) * weight[..., None]).sum(2)


def points_in_boxes(xyz: Tensor, boxes: Boxes) -> Tensor:
    """Return the [B, M, N] mask of `xyz` [B, N, 3] inside `boxes` [B, M], faces included."""
    return get_tensor_backend(xyz).points_in_boxes(
        to_contiguous_float(xyz), to_contiguous_float(boxes.pack())
    )


def has_min_points(xyz: Tensor, boxes: Boxes, min_points: int) -> Tensor:
    """Return the [B, M] mask of `boxes` that contain at least `min_points` of `xyz` [B, N, 3]."""
    return get_tensor_backend(xyz).has_min_points(
        to_contiguous_float(xyz), to_contiguous_float(boxes.pack()), min_points
    )


def box_iou(first_boxes: Boxes, second_boxes: Boxes) -> Tensor:
    """Return the oriented 3D IoU [B, M, K] of `first_boxes` [B, M] and `second_boxes` [B, K]."""
    return get_tensor_backend(first_boxes.yaw).box_iou(
        to_contiguous_float(first_boxes.pack()), to_contiguous_float(second_boxes.pack())
    )


def nms(overlap_mask: Tensor, score: Tensor, candidate_mask: Tensor) -> Tensor:
    """Return the [B, M] mask of the boxes in `candidate_mask` [B, M] that greedy NMS keeps.

    A kept box i suppresses box j if `overlap_mask[b, i, j]`. `score` [B, M] must be non-negative;
    ties go to the lowest index.
    """
    return get_tensor_backend(score).nms(
        overlap_mask.contiguous(), to_contiguous_float(score), candidate_mask.contiguous()
    )


def solve_assignment(cost: Tensor, valid_mask: Tensor) -> Tensor:
    """Assign each row in `valid_mask` [B, M] a column of `cost` [B, M, K] by Hungarian matching.

    Return each column's row index, or -1: [B, K]. Only the first K valid rows are assigned.
    """
    assignable_mask = valid_mask & (valid_mask.cumsum(-1) <= cost.shape[2])
    return get_tensor_backend(cost).solve_assignment(
        to_contiguous_float(cost).nan_to_num(0, 0, 0), assignable_mask
    )


def find_keys(keys: Tensor, queries: Tensor, shifts: Tensor) -> Tensor:
    """Return the [T, K] int32 indices of `queries` [K] + `shifts` [T] in `keys`, or -1 if absent.

    The inputs are int64, and `keys` [N >= 1] is ascending. Ascending `queries` are the fastest.
    """
    return get_tensor_backend(keys).find_keys(keys, queries.contiguous(), shifts)


def matmul_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows` [N, F] @ `weight` [F, G], for an N that changes from call to call."""
    return get_tensor_backend(rows).matmul_rows(rows, weight)


def sparse_conv(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    """Convolve sparse `features` [inputs, F] with `weight` [T, F, G], giving [outputs, G]."""
    return get_tensor_backend(features).sparse_conv(features, weight, kernel_map)
