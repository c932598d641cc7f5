"""A backend that runs each operator call on both the fast backend and the reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from coteach3d.core import ops
from coteach3d.core.errors import describe_exception
from coteach3d.core.ops import reference
from coteach3d.core.ops.backends import use_backend

INDEX_TOLERANCE = 1e-3  # fraction of elements that differ
GEOMETRY_TOLERANCE = 1e-2  # relative L2 error
FEATURE_TOLERANCE = 3e-2  # relative L2 error; bfloat16 products give up to 1e-2
TOLERANCES_BY_OPERATOR = {
    "farthest_point_sample": GEOMETRY_TOLERANCE,
    "ball_query": INDEX_TOLERANCE,
    "compute_ball_offsets": GEOMETRY_TOLERANCE,
    "three_nn": INDEX_TOLERANCE,
    "points_in_boxes": INDEX_TOLERANCE,
    "has_min_points": INDEX_TOLERANCE,
    "box_iou": GEOMETRY_TOLERANCE,
    "nms": INDEX_TOLERANCE,
    "solve_assignment": INDEX_TOLERANCE,
    "find_keys": 0.0,
    "group_points": FEATURE_TOLERANCE,
    "scatter_add": FEATURE_TOLERANCE,
    "matmul_rows": FEATURE_TOLERANCE,
    "gather_first_layer": FEATURE_TOLERANCE,
    "batch_norm_relu": FEATURE_TOLERANCE,
    "linear_max_pool": FEATURE_TOLERANCE,
    "fused_set_abstraction": FEATURE_TOLERANCE,
    "sparse_conv": FEATURE_TOLERANCE,
}
MIN_REFERENCE_RMS = 1e-2  # an expected value near zero is compared in absolute terms


@dataclass(frozen=True, slots=True)
class Comparison:
    """The worst result of one check. An exception counts as an infinite error."""

    error: float
    tolerance: float
    exception: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def format_result(self) -> str:
        if self.exception:
            return f"raised {self.exception}"
        return f"error {self.error:.2g}, tolerance {self.tolerance:g}"


def compare_safely(measure_error: Callable[[], float], tolerance: float) -> Comparison:
    """Call `measure_error`, and report any exception except OutOfMemoryError as a failure."""
    try:
        return Comparison(measure_error(), tolerance)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return Comparison(math.inf, tolerance, describe_exception(error))


@torch.no_grad()
def compute_error(actual: Tensor, expected: Tensor, min_rms: float = MIN_REFERENCE_RMS) -> float:
    """Return the relative L2 error of floats, or the fraction of other elements that differ.

    The RMS of `expected` counts as at least `min_rms`. NaN, or a different shape, gives infinity.
    """
    if actual.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0.0
    if not expected.is_floating_point():
        return float((actual != expected).float().mean())
    scale = expected.float().norm().clamp(min=min_rms * expected.numel() ** 0.5)
    error = (actual.float() - expected.float()).norm() / scale
    return float(error.nan_to_num(nan=math.inf, posinf=math.inf))


def _compute_sample_distances(indices: Tensor, xyz: Tensor, _sample_count: int) -> list[Tensor]:
    """Return [B, K - 1] metres from each sample in `indices` [B, K] to the nearest earlier one."""
    if indices.min() < 0 or indices.max() >= xyz.shape[1]:
        raise IndexError(
            f"sample indices range from {int(indices.min())} to {int(indices.max())}; "
            f"expected 0 to {xyz.shape[1] - 1}"
        )
    nearest_distances = []
    for samples in reference.group_points(xyz, indices).double():
        distances = torch.cdist(samples, samples)
        is_earlier = torch.ones_like(distances, dtype=torch.bool).tril(-1)
        nearest_distances.append(distances.where(is_earlier, math.inf).amin(1)[1:])
    return [torch.stack(nearest_distances).float()]


def _summarize_assignment(rows: Tensor, cost: Tensor, _present_mask: Tensor) -> list[Tensor]:
    """Return the [B] total `cost` of the assigned `rows` [B, K], and `rows` in sorted order."""
    is_assigned = rows[:, None] == torch.arange(cost.shape[1], device=cost.device)[:, None]
    return [(cost * is_assigned).sum((1, 2)), rows.sort().values]


# Extracts the tensors to compare, for operators with ambiguous ties or in-place argument updates.
SUMMARISERS_BY_OPERATOR: dict[str, Callable[..., list[Tensor]]] = {
    "farthest_point_sample": _compute_sample_distances,
    "solve_assignment": _summarize_assignment,
    "batch_norm_relu": lambda output, _rows, norm, _training: [output, norm.mean, norm.variance],
}


def _call_operator(backend: ModuleType, operator_name: str, *arguments: Any) -> Any:
    with use_backend(backend):
        if backend is reference and operator_name == "fused_set_abstraction":
            return ops.set_abstraction(*arguments, training=False)  # type: ignore[misc]
        return getattr(backend, operator_name)(*arguments)


def _evaluate_on_copies(
    backend: ModuleType, operator_name: str, arguments: tuple[Any, ...]
) -> list[Tensor]:
    """Return the operator's outputs, then the gradients of its arguments that require them."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        requires_grad = tensor.requires_grad and torch.is_grad_enabled()
        return tensor.detach().clone().requires_grad_(requires_grad)

    argument_copies = tree_map_only(Tensor, copy_tensor, arguments)
    output = _call_operator(backend, operator_name, *argument_copies)
    results = (
        SUMMARISERS_BY_OPERATOR[operator_name](output, *argument_copies)
        if operator_name in SUMMARISERS_BY_OPERATOR
        else tree_leaves(output)
    )
    inputs = [
        leaf for leaf in tree_leaves(argument_copies) if getattr(leaf, "requires_grad", False)
    ]
    if inputs:
        generator = torch.Generator(output.device).manual_seed(0)
        output_gradient = torch.randn(output.shape, generator=generator, device=output.device)
        results.extend(torch.autograd.grad(output, inputs, output_gradient.to(output.dtype)))
    return results


class ComparingBackend(ModuleType):
    """Returns the results of `fast_backend`, and records in `comparisons` how they differ from
    the reference's. After an operator has failed, its results come from the reference."""

    SUPPORTS_CUDA_GRAPHS = False

    def __init__(self, fast_backend: ModuleType) -> None:
        super().__init__("comparing")
        self._fast_backend = fast_backend
        self.supports_fusion = fast_backend.supports_fusion
        self.comparisons: dict[str, Comparison] = {}
        for operator_name in TOLERANCES_BY_OPERATOR:
            setattr(self, operator_name, partial(self._compare_operator, operator_name))

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons.values())

    def _measure_error(self, operator_name: str, arguments: tuple[Any, ...]) -> float:
        expected = _evaluate_on_copies(reference, operator_name, arguments)
        actual = _evaluate_on_copies(self._fast_backend, operator_name, arguments)
        return max(compute_error(*pair) for pair in zip(actual, expected, strict=True))

    def _compare_operator(self, operator_name: str, *arguments: Any) -> Any:
        worst_comparison = self.comparisons.get(
            operator_name, Comparison(0.0, TOLERANCES_BY_OPERATOR[operator_name])
        )
        if worst_comparison.passed:
            comparison = compare_safely(
                partial(self._measure_error, operator_name, arguments), worst_comparison.tolerance
            )
            worst_comparison = self.comparisons[operator_name] = max(
                comparison, worst_comparison, key=lambda result: result.error
            )
        return _call_operator(
            self._fast_backend if worst_comparison.passed else reference, operator_name, *arguments
        )
