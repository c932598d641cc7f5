"""The weighted distribution of the heights of a sample of points."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial

BIN_SIZE = 0.02  # metres
MAX_DISTANCE = 500.0  # metres from the median; a farther height counts as this far
PADDING_BINS = 16  # empty ones at each end
PEAK_WIDTH_BINS = 4  # the thickness of a level surface
PEAK_MARGIN_BINS = 8  # a level surface is denser than the layers this far above and below it
MIN_SURFACE_FRACTION = 0.002


class LevelSurface(NamedTuple):
    height: float  # metres
    fraction: float  # of the total weight, beyond what walls contribute at that height


@jit_serial
def _accumulate_weights(heights: ndarray, weights: ndarray, median: float) -> tuple[float, ndarray]:
    """Return the first bin edge, and the fraction of `weights` [N] below each edge."""
    min_height = max_height = median
    for height in heights:
        min_height, max_height = min(min_height, height), max(max_height, height)
    min_height, max_height = (
        max(min_height, median - MAX_DISTANCE),
        min(max_height, median + MAX_DISTANCE),
    )
    start = (np.floor(min_height / BIN_SIZE) - PADDING_BINS) * BIN_SIZE
    fractions = np.zeros(int((max_height - start) / BIN_SIZE) + PADDING_BINS)
    for index in range(len(heights)):
        height = min(max(heights[index], min_height), max_height)
        fractions[int((height - start) / BIN_SIZE) + 1] += weights[index]
    for index in range(1, len(fractions)):
        fractions[index] += fractions[index - 1]
    total_weight = fractions[-1]
    for index in range(len(fractions)):
        fractions[index] /= total_weight
    return start, fractions


@jit_serial
def _find_peaks(fractions: ndarray) -> list[tuple[int, float]]:
    """Return the middle edge and the excess weight of each peak in the cumulative `fractions`."""
    excess = np.zeros(len(fractions))
    half_width, margin = PEAK_WIDTH_BINS // 2, PEAK_MARGIN_BINS
    edges = range(margin + half_width, len(fractions) - margin - half_width)
    for edge in edges:
        lower_fraction = (
            fractions[edge - margin + half_width] - fractions[edge - margin - half_width]
        )
        upper_fraction = (
            fractions[edge + margin + half_width] - fractions[edge + margin - half_width]
        )
        excess[edge] = (
            fractions[edge + half_width]
            - fractions[edge - half_width]
            - max(lower_fraction, upper_fraction)
        )
    return [
        (edge, excess[edge])
        for edge in edges
        if excess[edge] > max(excess[edge - 2], excess[edge - 1], MIN_SURFACE_FRACTION)
        and excess[edge] >= max(excess[edge + 1], excess[edge + 2])
    ]


class HeightDistribution:
    """The distribution of `heights` [N >= 1] in metres, in a random order, with `weights` [N]."""

    def __init__(self, heights: ndarray, weights: ndarray) -> None:
        heights = np.ascontiguousarray(heights, np.float32)
        median = float(np.sort(heights[:31])[min(len(heights), 31) // 2])
        start, self.fractions = _accumulate_weights(heights, weights.astype(np.float32), median)
        self.edges = start + BIN_SIZE * np.arange(len(self.fractions))

    def get_fraction_below(self, height: float) -> float:
        return float(np.interp(height, self.edges, self.fractions))

    def get_quantile(self, fraction: float) -> float:
        """Return the height below which `fraction` (under 1) of the weight lies."""
        end = int(self.fractions.searchsorted(fraction, "right")) + 1
        bin_edges = slice(end - 2, end)
        return float(np.interp(fraction, self.fractions[bin_edges], self.edges[bin_edges]))

    def find_level_surfaces(self) -> list[LevelSurface]:
        """Return the heights at which the points concentrate, ascending."""
        peaks = _find_peaks(self.fractions)
        return [LevelSurface(float(self.edges[edge]), fraction) for edge, fraction in peaks]
