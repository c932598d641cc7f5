"""The focal loss, and the calibration of scores trained with it."""

import torch
from torch import Tensor
from torch.nn import functional

FOCAL_ALPHA = 0.25
FOCAL_GAMMA = 2
MAX_LOGIT = 15.0


def compute_focal_loss(logit: Tensor, positive_mask: Tensor) -> Tensor:
    error_logit = torch.where(positive_mask, -logit, logit)
    weight = torch.where(positive_mask, FOCAL_ALPHA, 1 - FOCAL_ALPHA)
    return weight * error_logit.sigmoid() ** FOCAL_GAMMA * functional.softplus(error_logit)


def _compute_loss_derivative(error_logit: Tensor) -> Tensor:
    """Return the derivative of the unweighted focal loss with respect to `error_logit`."""
    error_probability = error_logit.sigmoid()
    return error_probability**FOCAL_GAMMA * (
        error_probability
        + FOCAL_GAMMA * (-error_logit).sigmoid() * functional.softplus(error_logit)
    )


def compute_log_odds(logit: Tensor) -> Tensor:
    """Return the log odds of a positive for which `logit` minimises the expected focal loss.

    At that minimum, the gradients from positives and negatives cancel.
    """
    logit = logit.clamp(-MAX_LOGIT, MAX_LOGIT)
    return ((1 - FOCAL_ALPHA) * _compute_loss_derivative(logit)).log() - (
        FOCAL_ALPHA * _compute_loss_derivative(-logit)
    ).log()
