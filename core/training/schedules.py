"""Schedules for the learning rate, the loss ramp-up and the EMA decay. Steps count from 0."""

import math

WARM_UP_FRACTION = 0.03  # of the total steps
EMA_WINDOW_FRACTION = 0.1  # the maximum EMA window, as a fraction of the completed steps


def compute_learning_rate_factor(step: int, total_steps: int) -> float:
    """Return the factor at `step`: linear warm-up, times cosine decay to 0 at `total_steps`."""
    warm_up_factor = min(1.0, (step + 1) / max(1.0, WARM_UP_FRACTION * total_steps))
    return warm_up_factor * (1 + math.cos(math.pi * step / total_steps)) / 2


def compute_ramp_weight(step: int, ramp_steps: float) -> float:
    """Return exp(-5 (1 - t)²), where t = min(`step` / `ramp_steps`, 1)."""
    return 1.0 if step >= ramp_steps else math.exp(-5 * (1 - step / ramp_steps) ** 2)


def compute_ema_decay(step: int, ramp_steps: float, decays: tuple[float, float]) -> float:
    """Return `decays[0]` before `ramp_steps` and `decays[1]` after, capped by the EMA window.

    Without the cap, the EMA of a short run at 0.999 would remain near the initial weights.
    """
    return min(decays[step >= ramp_steps], 1 - 1 / (1 + EMA_WINDOW_FRACTION * step))
