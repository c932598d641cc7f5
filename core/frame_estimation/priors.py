"""Log prior probabilities of units and up directions, relative to the default's 0."""

import math

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.frames import METRES_PER_UNIT
from coteach3d.core.schemas.choices import Unit

UNIT_LOG_PRIORS: dict[Unit, float] = {"m": -4, "ft": -2, "in": -3, "cm": -3, "mm": -3}
# Outdoor scans are rarely in other units than the default, and resemble each other at any scale.
MAX_ROOM_RADIUS = 3.0  # metres
OUTDOOR_LOG_PRIOR_PER_OCTAVE = -3.0
MIN_OUTDOOR_LOG_PRIOR = -12.0
# A scan this far from its origin has map coordinates, which are in metres or feet.
MAP_COORDINATE_RANGE = (1e5, 2e7)
SMALL_MAP_UNIT_LOG_PRIOR = -8.0

# For a direction nearest to ±x, ±y and ±z, if that is not the default axis.
AXIS_LOG_PRIORS = np.array([[-7.0, -7.0], [-2.5, -2.5], [-3.0, -8.0]])
TILT_LOG_PRIOR = -2.0  # for any direction that is not exactly a coordinate axis
TILT_LOG_PRIOR_PER_RADIAN = -2.5
STRUCTURE_AXIS_COUNT = 3
UNSUPPORTED_LOG_PRIOR = -2.0  # for the default direction, if it is no axis of the structure


def compute_unit_log_prior(unit: Unit, default_unit: Unit, center: ndarray, radius: float) -> float:
    """Return the log prior of `unit` for a scan with `center` [3] and `radius` in that unit."""
    if unit in (default_unit, "m"):
        return 0.0 if unit == default_unit else UNIT_LOG_PRIORS[unit]
    octaves = math.log2(max(radius * METRES_PER_UNIT[unit] / MAX_ROOM_RADIUS, 1))
    min_distance, max_distance = MAP_COORDINATE_RANGE
    has_map_coordinates = min_distance < math.hypot(*center) < max_distance
    return (
        UNIT_LOG_PRIORS[unit]
        + max(OUTDOOR_LOG_PRIOR_PER_OCTAVE * octaves, MIN_OUTDOOR_LOG_PRIOR)
        + SMALL_MAP_UNIT_LOG_PRIOR * (has_map_coordinates and unit != "ft")
    )


def compute_direction_log_priors(directions: ndarray, default_direction: ndarray) -> ndarray:
    """Return the [D] log priors of `directions` [D, 3], from `find_up_candidates`.

    `default_direction` [3] is a coordinate axis.
    """
    axis_indices = np.abs(directions).argmax(1)
    cosines = directions[np.arange(len(directions)), axis_indices]
    is_default_axis = default_direction[axis_indices] * cosines > 0
    axis_log_priors = AXIS_LOG_PRIORS[axis_indices, (cosines < 0).astype(int)] * ~is_default_axis
    tilts = np.arccos(np.minimum(np.abs(cosines), 1))
    is_unsupported = np.arange(len(directions)) % (len(directions) // 2) >= STRUCTURE_AXIS_COUNT
    return (
        axis_log_priors
        + TILT_LOG_PRIOR * (tilts > 0)
        + TILT_LOG_PRIOR_PER_RADIAN * tilts
        + UNSUPPORTED_LOG_PRIOR * is_unsupported
    )
