"""The depth of a floor that a scan does not show, from the heights of its furniture and ceiling."""

import math
from pathlib import Path

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial
from coteach3d.core.runtime.perceptrons import run_perceptrons

REGRESSOR_PATH = Path(__file__).with_name("hidden_floor.safetensors")
BIN_SIZE = 0.05  # metres, of the heights and of the depths
HEIGHT_BIN_COUNT = 56
DEPTH_BIN_COUNT = 21  # the first is centred on 0
MIN_POINT_WEIGHT = 0.05  # a sparser point is ignored
COLUMN_SIZE = 0.15  # metres
GRID_SIZE = 64  # columns per axis; larger indices wrap around
MIN_DEPTH = 0.125  # metres
# The estimate fades to 0 over this range of the probability of a depth under MIN_DEPTH.
VISIBLE_PROBABILITY_RANGE = (0.03, 0.22)


@jit_serial
def compute_floor_features(points: ndarray, weights: ndarray, bottom: float) -> ndarray:
    """Return [1, F] float32 for `points` [N, 3], in metres: three histograms of height.

    They are of the points above `bottom`, of each column's highest one, and of its lowest one.
    `weights` [N] is from `compute_density_weights`.
    """
    histograms = np.zeros((3, HEIGHT_BIN_COUNT), np.float32)
    tops = np.full(GRID_SIZE * GRID_SIZE, -1, np.int8)
    bottoms = np.full(GRID_SIZE * GRID_SIZE, HEIGHT_BIN_COUNT, np.int8)
    for index in range(len(points)):
        position = (points[index, 2] - bottom) / BIN_SIZE + 0.5
        if position > -1 and weights[index] > MIN_POINT_WEIGHT:
            bin_index = int(min(position, HEIGHT_BIN_COUNT - 1))
            x = math.floor(points[index, 0] / COLUMN_SIZE) % GRID_SIZE
            column = x * GRID_SIZE + math.floor(points[index, 1] / COLUMN_SIZE) % GRID_SIZE
            histograms[0, bin_index] += 1
            tops[column] = max(tops[column], bin_index)
            bottoms[column] = min(bottoms[column], bin_index)
    for column in range(len(tops)):
        if tops[column] >= 0:
            histograms[1, tops[column]] += 1
            histograms[2, bottoms[column]] += 1
    for histogram in histograms:
        total = max(histogram.sum(), 1)
        for bin_index in range(HEIGHT_BIN_COUNT):
            histogram[bin_index] = 3 * math.sqrt(histogram[bin_index] / total)
    return histograms.reshape(1, -1)


def estimate_hidden_depth(points: ndarray, weights: ndarray, bottom: float) -> float:
    """Return how far below `bottom` the floor of `points` [N, 3] clearly is, in metres, or 0."""
    (logits,) = run_perceptrons(REGRESSOR_PATH, compute_floor_features(points, weights, bottom))
    cumulative = np.exp(logits - logits.max()).cumsum()
    cumulative /= cumulative[-1]
    visible_probability = cumulative[round(MIN_DEPTH / BIN_SIZE - 0.5)]
    median_depth = np.interp(0.5, cumulative, (np.arange(DEPTH_BIN_COUNT) + 0.5) * BIN_SIZE)
    return float(median_depth * np.interp(visible_probability, VISIBLE_PROBABILITY_RANGE, (1, 0)))
