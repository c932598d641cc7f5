"""Training of the ensembles that `run_perceptrons` evaluates."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional

MEMBER_COUNT = 3  # their mean output varies less on scans unlike the simulated ones
HIDDEN_WIDTHS = (64, 32)
BATCH_SIZE = 64
DROPOUT = 0.05

# [H, F] float16 features, where a row of NaN is padding, and the index of the true logit.
Example = tuple[ndarray, int]


def _train_member(
    features: Tensor, targets: Tensor, output_width: int, steps: int
) -> dict[str, Tensor]:
    """Fit the softmax over the H * `output_width` logits of `features` [E, H, F] to `targets`."""
    widths = (features.shape[-1], *HIDDEN_WIDTHS, output_width)
    layers = nn.ModuleList(nn.Linear(*layer_widths) for layer_widths in pairwise(widths))
    optimizer = torch.optim.AdamW(layers.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for indices in torch.randint(len(targets), (steps, BATCH_SIZE)):
        batch = features[indices].float()
        # One mask for all rows of an example, so that the noise does not reorder them.
        mask = functional.dropout(torch.ones(BATCH_SIZE, 1, widths[0]), DROPOUT)
        activations = batch.nan_to_num() * mask
        for layer_index, layer in enumerate(layers):
            activations = layer(activations.relu() if layer_index else activations)
        logits = activations.masked_fill(batch[..., :1].isnan(), -math.inf).flatten(1)
        optimizer.zero_grad()
        functional.cross_entropy(logits, targets[indices]).backward()
        optimizer.step()
        schedule.step()
    return layers.state_dict()


def train_perceptrons(
    examples: Sequence[Example], output_width: int, steps: int, seed: int
) -> dict[str, Tensor]:
    """Return the weights of MEMBER_COUNT perceptrons, each stacked along a first dimension."""
    torch.manual_seed(seed)
    features = torch.from_numpy(np.stack([features for features, _ in examples]))
    targets = torch.tensor([target for _, target in examples])
    members = [_train_member(features, targets, output_width, steps) for _ in range(MEMBER_COUNT)]
    return {key: torch.stack([member[key] for member in members]) for key in members[0]}
