"""Short descriptions of scans' frames, which separate declared from estimated values."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from coteach3d.core.schemas.frames import compute_tilt_degrees

# A detection's JSON, or an element of a report's `files`. An older server omits `estimated`.
FrameDocument = Mapping[str, Any]


def _describe_unit_and_up(frame: FrameDocument) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the descriptions of the declared values, and of the estimated unit and up axis."""
    estimated_names = frame.get("estimated", ())
    descriptions = {"unit": frame["unit"], "up": f"{frame['up']} up"}
    if frame.get("pose") and "pose" not in estimated_names:
        descriptions["pose"] = "with a pose"
    return (
        tuple(text for name, text in descriptions.items() if name not in estimated_names),
        tuple(text for name, text in descriptions.items() if name in estimated_names),
    )


def _describe_tilts(frames: Sequence[FrameDocument]) -> list[str]:
    """Return the range of the estimated tilts in `frames`, or no element if there are none."""
    tilts = [
        round(compute_tilt_degrees(frame["up"], frame["pose"]))
        for frame in frames
        if "pose" in frame.get("estimated", ())
    ]
    if not tilts:
        return []
    range_text = " to ".join(f"{tilt}°" for tilt in sorted({min(tilts), max(tilts)}))
    count_text = f" in {len(tilts):,} of {len(frames):,} scans" if len(frames) > 1 else ""
    return [f"tilt {range_text}{count_text}"]


def describe_frames(frames: Iterable[FrameDocument]) -> list[tuple[str, int]]:
    """Group `frames` by all but their tilt. Return each group's description and scan count.

    A description is like "mm; estimated: y up, tilt 12°".
    """
    groups = defaultdict(list)
    for frame in frames:
        groups[_describe_unit_and_up(frame)].append(frame)
    results = []
    for (declared_values, estimated_values), group in groups.items():
        estimated_text = ", ".join([*estimated_values, *_describe_tilts(group)])
        parts = [", ".join(declared_values), estimated_text and f"estimated: {estimated_text}"]
        results.append(("; ".join(filter(None, parts)), len(group)))
    return results


def describe_frame(frame: FrameDocument) -> str:
    ((description, _),) = describe_frames([frame])
    return description
