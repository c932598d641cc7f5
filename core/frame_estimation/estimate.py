"""Estimation of a scan's unit, up axis and pose from its declared values and its structure.

A declared value is always used, with a warning if the structure contradicts it. An undeclared one
takes its default unless the structure rules that out, and is an error if no other value is clear.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation

from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.frame_estimation.hypotheses import build_hypotheses, compute_log_likelihoods
from coteach3d.core.frame_estimation.priors import (
    compute_direction_log_priors,
    compute_unit_log_prior,
)
from coteach3d.core.geometry.frames import METRES_PER_UNIT, Frame, FrameWarning, Matrix
from coteach3d.core.schemas.choices import Unit, UpAxis
from coteach3d.core.spatial.sampling import measure_spread

DEFAULT_FRAME = Frame()
UNITS = tuple(METRES_PER_UNIT)
MIN_DEFAULT_PROBABILITY = 0.5  # the default is used if it is at least this probable
MIN_ESTIMATE_PROBABILITY = 0.75  # another value must be this probable
MAX_WARNING_PROBABILITY = 0.25  # a declared value gets a warning if it is less probable
MIN_LISTED_PROBABILITY = 0.02  # of a value that an error names
MAX_UNSTRUCTURED_WIDTH = 150.0  # metres; a wider scan with few planes gets a warning
MIN_WARNED_TILT = math.radians(6)
# Outdoors, a smaller tilt is probably the slope of the ground, which preprocessing removes.
MIN_OUTDOOR_RADIUS = 8.0  # metres
MIN_OUTDOOR_TILT = math.radians(6)
MAX_POSE_ERROR = math.radians(15)  # between gravity and a world axis, for `up` to be estimated
# Depth values per metre, relative to the default: millimetres first, then those of the RealSense
# L515, TUM, SUN RGB-D, a tenth of a millimetre, KITTI and centimetres.
DEPTH_SCALE_FACTORS = (1, 4, 5, 8, 10, 0.256, 0.1)
DEPTH_SCALE_LOG_PRIOR = -3.0  # of each but the first


@dataclass(frozen=True, slots=True)
class DeclaredFrame:
    """What the options and the file state. None means that nothing was stated."""

    unit: Unit | None = None
    up: UpAxis | None = None
    pose: Matrix | None = None
    default_up: UpAxis | None = None  # the convention of the file's format
    has_default_depth_scale: bool = False

    @property
    def is_complete(self) -> bool:
        return bool(self.unit and (self.up or self.pose)) and not self.has_default_depth_scale

    def fill_defaults(self, default: Frame) -> Frame:
        """Return the frame with the unit and up axis of `default` where none is declared."""
        default_up = "z" if self.pose else self.default_up or default.up
        return Frame(self.unit or default.unit, self.up or default_up, self.pose)


class FrameEstimate(NamedTuple):
    frame: Frame
    warnings: list[FrameWarning]
    error: BadInputError | None = None  # if the frame is ambiguous; `frame` then has the defaults


def _find_nearest_axis(direction: ndarray) -> UpAxis:
    axis_index = int(np.abs(direction).argmax())
    return f"{'-' * bool(direction[axis_index] < 0)}{'xyz'[axis_index]}"  # type: ignore[return-value]


def _get_axis_vector(up: UpAxis) -> ndarray:
    return Frame(up=up).get_gravity_alignment()[2]


def _measure_angle(direction: ndarray, other_direction: ndarray) -> float:
    return math.acos(min(max(direction @ other_direction, -1), 1))


def _choose_index(probabilities: ndarray, default_index: int) -> int | None:
    """Return the index of the value to use, or None if `probabilities` are ambiguous."""
    if probabilities[default_index] >= MIN_DEFAULT_PROBABILITY:
        return default_index
    best_index = int(probabilities.argmax())
    return best_index if probabilities[best_index] >= MIN_ESTIMATE_PROBABILITY else None


def _compute_marginal(log_scores: ndarray, summed_axis: int) -> ndarray:
    probabilities = np.exp(log_scores - log_scores.max()).sum(summed_axis)
    return probabilities / probabilities.sum()


def _make_ambiguity_error(option: str, values: Sequence[str], remedy: str) -> BadInputError:
    return BadInputError(
        f"`{option}` is not given, and the scan's structure fits {' or '.join(values)}",
        remedy=remedy,
        code=ErrorCode.AMBIGUOUS_FRAME,
    )


def _list_likeliest[Value](values: Sequence[Value], probabilities: ndarray) -> list[Value]:
    """Return the distinct ones among the two most probable `values`, unless they are negligible."""
    indices = np.argsort(-probabilities)[:2]
    indices = indices[probabilities[indices] > MIN_LISTED_PROBABILITY]
    return list(dict.fromkeys(values[index] for index in indices))


def _resolve_unit(
    estimate: FrameEstimate, declared_frame: DeclaredFrame, probabilities: ndarray, radius: float
) -> FrameEstimate:
    """Apply the [len(UNITS)] `probabilities`. `radius` is the scan's spread in its own unit."""
    frame = estimate.frame
    default_index = UNITS.index(frame.unit)
    if declared_frame.unit:
        if probabilities[default_index] < min(MAX_WARNING_PROBABILITY, probabilities.max()):
            message = (
                f"with unit {frame.unit}, the scan is about "
                f"{2 * radius * METRES_PER_UNIT[frame.unit]:.3g} m wide; "
                f"check `unit`, and try unit={UNITS[probabilities.argmax()]}"
            )
            estimate.warnings.append(FrameWarning("unit", message))
        return estimate
    if (unit_index := _choose_index(probabilities, default_index)) is None:
        values = [f"unit={unit}" for unit in _list_likeliest(UNITS, probabilities)]
        remedy = f"Set `unit` to one of {', '.join(UNITS)}."
        return estimate._replace(error=_make_ambiguity_error("unit", values, remedy))
    return estimate._replace(frame=replace(frame, unit=UNITS[unit_index]))


def _resolve_depth_scale(estimate: FrameEstimate, probabilities: ndarray) -> FrameEstimate:
    """Reject a depth image unless `probabilities` of DEPTH_SCALE_FACTORS allow the first."""
    if probabilities[0] >= MIN_DEFAULT_PROBABILITY:
        return estimate
    factors = _list_likeliest(DEPTH_SCALE_FACTORS, probabilities)
    values = [f"depth_scale={1000 * factor:g}" for factor in factors]
    remedy = "Set `depth_scale` to the image's values per metre: 1000 for millimetres."
    return estimate._replace(error=_make_ambiguity_error("depth_scale", values, remedy))


def _check_declared_up(
    estimate: FrameEstimate, declared_frame: DeclaredFrame, direction: ndarray
) -> FrameEstimate:
    """Report that gravity appears along `direction` [3], in the world's axes, not `frame.up`."""
    frame = estimate.frame
    angle = _measure_angle(direction, _get_axis_vector(frame.up))
    nearest_axis = _find_nearest_axis(direction)
    if angle < MIN_WARNED_TILT:
        return estimate
    description = f"the scan appears tilted by {math.degrees(angle):.0f}°"
    if not declared_frame.pose:
        hint = "to level it, set `pose`, or do not declare `up`"
        if _measure_angle(direction, _get_axis_vector(nearest_axis)) < MIN_WARNED_TILT:
            hint = f"check `up`, and try up={nearest_axis}"
        message = f"with up axis {frame.up}, {description}; {hint}"
    elif frame.up != "z" and _measure_angle(direction, _get_axis_vector("z")) < MAX_POSE_ERROR:
        error = BadInputError(
            f"`pose` makes the scan upright along z, which conflicts with up={frame.up}",
            remedy="Omit `up`: with a `pose`, it is the world's up axis, not the sensor's.",
            code=ErrorCode.AMBIGUOUS_FRAME,
        )
        return estimate._replace(error=error)
    else:
        message = f"{description} after `pose` is applied; check that `pose` is world from scan"
    estimate.warnings.append(FrameWarning("up", message))
    return estimate


def _resolve_up(
    estimate: FrameEstimate,
    declared_frame: DeclaredFrame,
    directions: ndarray,  # [D, 3] in the world's axes
    probabilities: ndarray,  # [D]
    radius: float,  # the scan's spread in its own unit
) -> FrameEstimate:
    """Apply the `probabilities` of `directions`."""
    frame = estimate.frame
    cosines = directions @ _get_axis_vector(frame.up)
    default_index = int(cosines.argmax())
    best_direction = directions[probabilities.argmax()]
    nearest_axis = _find_nearest_axis(best_direction)
    is_unexplained_by_pose = declared_frame.pose and (
        _measure_angle(best_direction, _get_axis_vector(nearest_axis)) > MAX_POSE_ERROR
        or nearest_axis == frame.up
    )
    if declared_frame.up or is_unexplained_by_pose:
        is_contradicted = probabilities[default_index] < MAX_WARNING_PROBABILITY
        direction = best_direction if is_contradicted else directions[default_index]
        return _check_declared_up(estimate, declared_frame, direction)
    if (index := _choose_index(probabilities, default_index)) is None:
        axes = [_find_nearest_axis(direction) for direction in directions]
        values = [f"up={up}" for up in _list_likeliest(axes, probabilities)]
        if len(values) == 1:
            values.append("a tilt")
        remedy = "Set `up` to the scan's up axis, or `pose` for a tilted sensor."
        return estimate._replace(error=_make_ambiguity_error("up", values, remedy))
    up = _find_nearest_axis(directions[index])
    pose = frame.pose
    is_outdoors = radius * METRES_PER_UNIT[frame.unit] > MIN_OUTDOOR_RADIUS
    min_tilt = MIN_OUTDOOR_TILT if is_outdoors else 0
    if not pose and _measure_angle(directions[index], _get_axis_vector(up)) > min_tilt:
        rotation, _ = Rotation.align_vectors(_get_axis_vector(up), directions[index])
        pose = tuple(map(tuple, rotation.as_matrix().round(9).tolist()))
    return estimate._replace(frame=replace(frame, up=up, pose=pose))


def _check_extent(sample: ndarray, unit: Unit) -> list[FrameWarning]:
    """Warn if `sample` [N >= 1, 3], which has few planes, is implausibly large in `unit`."""
    width = 2 * measure_spread(sample)[1] * METRES_PER_UNIT[unit]
    message = f"with unit {unit}, the scan is about {width:.4g} m wide; check `unit`"
    return [FrameWarning("unit", message)] if width > MAX_UNSTRUCTURED_WIDTH else []


def estimate_frame(
    sample: ndarray, declared_frame: DeclaredFrame, default: Frame = DEFAULT_FRAME
) -> FrameEstimate:
    """Return the frame of a scan from its `sample` [N, 3], the result of `sample_scan`.

    `default` has the most probable unit and up axis.
    """
    frame = declared_frame.fill_defaults(default)
    estimate = FrameEstimate(frame, [])
    scales = list(METRES_PER_UNIT.values())
    if declared_frame.has_default_depth_scale:
        scales = [METRES_PER_UNIT[frame.unit] / factor for factor in DEPTH_SCALE_FACTORS]
    alignment = frame.get_gravity_alignment()
    if hypotheses := build_hypotheses(sample, scales, alignment):
        directions = hypotheses.directions
        if frame.pose:
            directions = directions @ alignment.T @ Frame(up=frame.up).get_gravity_alignment()
            directions = directions.round(12)  # keeps the world's axes exact
        scale_log_priors = [0] + [DEPTH_SCALE_LOG_PRIOR] * (len(scales) - 1)
        if not declared_frame.has_default_depth_scale:
            scale_log_priors = [
                compute_unit_log_prior(unit, frame.unit, hypotheses.center, hypotheses.radius)
                for unit in UNITS
            ]
        log_scores = compute_log_likelihoods(hypotheses.features) + scale_log_priors
        log_scores += compute_direction_log_priors(directions, _get_axis_vector(frame.up))[:, None]
        scale_probabilities = _compute_marginal(log_scores, 0)
        if declared_frame.has_default_depth_scale:
            estimate = _resolve_depth_scale(estimate, scale_probabilities)
        else:
            estimate = _resolve_unit(
                estimate, declared_frame, scale_probabilities, hypotheses.radius
            )
        if not estimate.error:
            probabilities = _compute_marginal(log_scores, 1)
            estimate = _resolve_up(
                estimate, declared_frame, directions, probabilities, hypotheses.radius
            )
    else:
        estimate.warnings.extend(_check_extent(sample, frame.unit))
    if estimate.error:
        return estimate._replace(frame=frame)
    estimated = [option for option in ("unit", "up") if not getattr(declared_frame, option)]
    if estimate.frame.pose and not declared_frame.pose:
        estimated.append("pose")
    return estimate._replace(frame=replace(estimate.frame, estimated=tuple(estimated)))
