"""The optimizer: Muon for hidden layers and AdamW for the rest, which needs fewer steps.

The learning rate is a tensor and matrices of equal shape are batched, so that a step launches few
kernels and can be captured in a CUDA graph. `torch.optim.Muon` supports neither.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.nn import Parameter

MIN_HIDDEN_WIDTH = 32  # a matrix with a smaller dimension is an input or an output layer
MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5
ADAMW_RMS = 0.2  # Muon's update is scaled to this RMS, so both use the same learning rate


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` [B, M, N] near 1 by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    iterate = matrices.mT if is_tall else matrices
    iterate = iterate / torch.linalg.matrix_norm(iterate, keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = iterate @ iterate.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        iterate = torch.baddbmm(iterate, polynomial, iterate, beta=linear)
    return iterate.mT if is_tall else iterate


class _MuonGroup:
    """Muon for matrices with the same shape and learning rate factor."""

    def __init__(self, matrices: list[Parameter], lr_factor: float, weight_decay: float) -> None:
        self._matrices: list[Any] = list(matrices)
        self._lr_factor = lr_factor
        self._weight_decay = weight_decay
        self.momentum = matrices[0].new_zeros(len(matrices), *matrices[0].shape)

    def step(self, learning_rate: Tensor) -> None:
        grad = torch.stack([matrix.grad for matrix in self._matrices])
        direction = orthogonalise_matrices(
            grad.lerp_(self.momentum.lerp_(grad, 1 - MOMENTUM), MOMENTUM)
        )
        update = torch.stack(self._matrices).mul_(self._weight_decay)
        update.add_(direction, alpha=ADAMW_RMS * max(grad.shape[1:]) ** 0.5).mul_(learning_rate)
        torch._foreach_add_(self._matrices, update.unbind(), alpha=-self._lr_factor)


class MuonAdamW:
    @torch.no_grad()
    def __init__(
        self, groups: Sequence[tuple[Sequence[Parameter], float]], weight_decay: float
    ) -> None:
        """`groups` holds (parameters, learning rate factor). `weight_decay` applies to Muon."""
        muon_parameters = defaultdict(list)
        adamw_parameters = defaultdict(list)
        self._parameters = [parameter for group, _ in groups for parameter in group]
        for group, lr_factor in groups:
            for parameter in group:
                if parameter.ndim == 2 and min(parameter.shape) >= MIN_HIDDEN_WIDTH:
                    muon_parameters[lr_factor, parameter.shape].append(parameter)
                else:
                    adamw_parameters[lr_factor].append(parameter)
        self._muon_groups = [
            _MuonGroup(matrices, lr_factor, weight_decay)
            for (lr_factor, _), matrices in muon_parameters.items()
        ]
        device = self._parameters[0].device
        self._lr_by_factor = {
            lr_factor: torch.zeros((), device=device) for lr_factor in adamw_parameters
        }
        self._adamw = optim.AdamW(
            [
                {"params": adamw_parameters[lr_factor], "lr": group_lr}
                for lr_factor, group_lr in self._lr_by_factor.items()
            ],
            weight_decay=0,
            fused=True,
            capturable=device.type == "cuda",
        )

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        """Apply the gradients at the scalar `learning_rate`, then clear them."""
        for muon_group in self._muon_groups:
            muon_group.step(learning_rate)
        for lr_factor, group_lr in self._lr_by_factor.items():
            torch.mul(learning_rate, lr_factor, out=group_lr)
        self._adamw.step()
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        momenta = [muon_group.momentum for muon_group in self._muon_groups]
        return {"muon": momenta, "adam": self._adamw.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for muon_group, momentum in zip(self._muon_groups, state["muon"], strict=True):
            muon_group.momentum.copy_(momentum)
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": state["adam"]})
        for group, group_lr in zip(
            self._adamw.param_groups, self._lr_by_factor.values(), strict=True
        ):
            group["lr"] = group_lr  # load_state_dict replaced the tensor with a copy
