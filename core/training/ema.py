"""The exponential moving average (EMA) update of the dynamic teacher."""

import torch
from torch import Tensor


def update_ema_teacher(
    teacher_state: list[Tensor], student_state: list[Tensor], ema_decay: Tensor
) -> None:
    """Update the dynamic teacher in place: teacher += (1 - `ema_decay`) * (student - teacher).

    The states are `state_dict` values, so batch-norm statistics are averaged with the weights.
    `ema_decay` is a scalar from `schedules.compute_ema_decay`.
    """
    deltas = torch._foreach_sub(student_state, teacher_state)
    torch._foreach_mul_(deltas, 1 - ema_decay)
    torch._foreach_add_(teacher_state, deltas)
