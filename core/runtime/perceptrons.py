"""Inference of a small ensemble of perceptrons in NumPy, for code that avoids torch."""

from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy import ndarray


@cache
def _load_layers(path: Path) -> list[tuple[ndarray, ndarray]]:
    """Return each layer's [members, inputs, outputs] weights and [members, 1, outputs] biases."""
    tensors = safetensors.numpy.load_file(path)
    return [
        (np.ascontiguousarray(tensors[f"{index}.weight"].mT), tensors[f"{index}.bias"][:, None])
        for index in range(len(tensors) // 2)
    ]


def run_perceptrons(path: Path, features: ndarray) -> ndarray:
    """Map float32 `features` [N, F] to [N, K] float64: the mean output of the members in `path`."""
    activations = features
    for layer_index, (weights, biases) in enumerate(_load_layers(path)):
        activations = (
            np.maximum(activations, 0) if layer_index else activations
        ) @ weights + biases
    return activations.sum(0, np.float64) / len(activations)
