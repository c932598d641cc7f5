"""Autograd functions over the forward and backward kernels of the Numba and Triton backends."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from coteach3d.core.ops.backends import get_backend, to_contiguous_float
from coteach3d.core.ops.layers import KernelMap, NormParameters


def _save_feature_kernels(ctx: Any, tensor: Tensor) -> ModuleType:
    """Store the feature kernels for `tensor`'s device on `ctx`, and return them.

    The backward pass may run on another thread, where a different backend is selected.
    """
    ctx.kernels = get_backend(tensor.device.type).features
    return ctx.kernels


class _GroupPoints(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, index: Tensor) -> Tensor:
        ctx.point_count = features.shape[1]
        ctx.save_for_backward(index)
        return _save_feature_kernels(ctx, features).gather_rows(
            to_contiguous_float(features), index
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        grad = to_contiguous_float(grads[0])
        return ctx.kernels.scatter_rows(grad, *ctx.saved_tensors, ctx.point_count), None


class _ScatterAdd(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, output_count: int) -> Tensor:
        ctx.save_for_backward(index[None])
        kernels = _save_feature_kernels(ctx, rows)
        return kernels.scatter_rows(to_contiguous_float(rows)[None], index[None], output_count)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad = to_contiguous_float(grads[0])
        return ctx.kernels.gather_rows(grad[None], *ctx.saved_tensors)[0], None, None


class _GatherFirstLayer(Function):
    @staticmethod
    def forward(
        ctx: Any,
        offsets: Tensor,
        neighbour_indices: Tensor,
        projected_features: Tensor | None,
        weight: Tensor,
    ) -> Tensor:
        ctx.point_count = 0 if projected_features is None else projected_features.shape[1]
        ctx.column_count = weight.shape[1]
        ctx.save_for_backward(offsets, neighbour_indices)
        return _save_feature_kernels(ctx, offsets).compute_first_layer(
            offsets, neighbour_indices, projected_features, weight
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, Tensor | None, Tensor]:
        offsets, neighbour_indices = ctx.saved_tensors
        grad = grads[0].contiguous()
        weight_grad = ctx.kernels.compute_offset_gradients(grad, offsets.view(-1, 4))
        weight_grad = weight_grad[:, : ctx.column_count]
        if not ctx.needs_input_grad[2]:
            return None, None, None, weight_grad
        batched_grad = grad.unflatten(0, (len(neighbour_indices), -1))
        projected_grad = ctx.kernels.scatter_rows(
            batched_grad, neighbour_indices.flatten(1), ctx.point_count
        )
        return None, None, projected_grad, weight_grad


class _BatchNormRelu(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, training: bool, *norm_tensors: Tensor) -> Tensor:
        kernels = _save_feature_kernels(ctx, rows)
        rows = rows.contiguous()
        norm = NormParameters(*norm_tensors)
        if training:
            norm = NormParameters(
                norm.weight, norm.bias, *kernels.update_batch_statistics(rows, norm)
            )
        ctx.training = training
        ctx.save_for_backward(rows, *norm)
        return kernels.normalise_rows(rows, norm)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, *norm_tensors = ctx.saved_tensors
        rows_grad, (bias_grad, weight_grad) = ctx.kernels.compute_norm_gradients(
            grads[0].contiguous(), rows, NormParameters(*norm_tensors), ctx.training
        )
        return rows_grad, None, weight_grad, bias_grad, None, None


class _LinearMaxPool(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        pooled_features, argmax = _save_feature_kernels(ctx, rows).pool_rows(rows, weight)
        ctx.save_for_backward(rows, weight, argmax)
        return pooled_features

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return ctx.kernels.compute_pool_gradients(to_contiguous_float(grads[0]), *ctx.saved_tensors)


class _SparseConv(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        ctx.kernels = get_backend(features.device.type).sparse
        ctx.kernel_map = kernel_map
        ctx.save_for_backward(features, weight)
        return ctx.kernels.convolve_rows(
            to_contiguous_float(features), kernel_map.table, to_contiguous_float(weight)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, weight = ctx.saved_tensors
        grad = to_contiguous_float(grads[0])
        features_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            transposed_table = ctx.kernel_map.transposed.table
            features_grad = ctx.kernels.convolve_rows(
                grad, transposed_table, to_contiguous_float(weight.mT)
            )
        if ctx.needs_input_grad[1]:
            weight_grad = ctx.kernels.compute_weight_gradients(
                to_contiguous_float(features), ctx.kernel_map.table, grad
            )
        return features_grad, weight_grad, None


def scatter_add(rows: Tensor, index: Tensor, output_count: int) -> Tensor:
    return _ScatterAdd.apply(rows, index, output_count)


def gather_first_layer(
    offsets: Tensor, neighbour_indices: Tensor, projected_features: Tensor | None, weight: Tensor
) -> Tensor:
    return _GatherFirstLayer.apply(offsets, neighbour_indices, projected_features, weight)


def linear_max_pool(rows: Tensor, weight: Tensor) -> Tensor:
    return _LinearMaxPool.apply(rows, weight)


# Without gradients, the functions below skip autograd, whose overhead exceeds a small kernel's.


def group_points(features: Tensor, index: Tensor) -> Tensor:
    if features.requires_grad:
        return _GroupPoints.apply(features, index)
    return get_backend(features.device.type).features.gather_rows(
        to_contiguous_float(features), index
    )


def batch_norm_relu(rows: Tensor, norm: NormParameters, training: bool) -> Tensor:
    if training or torch.is_grad_enabled():
        return _BatchNormRelu.apply(rows, training, *norm)
    return get_backend(rows.device.type).features.normalise_rows(rows.contiguous(), norm)


def sparse_conv(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    if torch.is_grad_enabled():
        return _SparseConv.apply(features, weight, kernel_map)
    return get_backend(features.device.type).sparse.convolve_rows(
        features.contiguous(), kernel_map.table, weight.contiguous()
    )
