"""The frame of a scan, from its options, its file's metadata and its points."""

from collections import Counter
from collections.abc import Sequence

from coteach3d.core.frame_estimation.estimate import DeclaredFrame, FrameEstimate, estimate_frame
from coteach3d.core.geometry.frames import Frame, FrameWarning
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.types import LabelledScan, Scan


def get_declared_frame(scan: Scan, options: ReadingOptions) -> DeclaredFrame:
    """Combine `options` and the metadata of `scan`. The options take precedence."""
    return DeclaredFrame(
        options.unit or scan.unit,
        options.up or (None if options.pose else scan.up),
        options.pose,
        scan.default_up,
        has_default_depth_scale=scan.is_depth_image and not options.depth_scale,
    )


def resolve_frame(scan: Scan, options: ReadingOptions) -> tuple[Frame, list[FrameWarning]]:
    """Return the frame of a single `scan`. Raise BadInputError if it is ambiguous."""
    frame, warnings, error = estimate_frame(scan.sampled_xyz, get_declared_frame(scan, options))
    if error:
        error.file = scan.file_name or None
        raise error
    return frame, warnings


def vote_on_frame(estimates: Sequence[FrameEstimate]) -> Frame | None:
    """Return the most common estimated unit and up axis, or None unless most are unambiguous."""
    frames = [estimate.frame for estimate in estimates if not estimate.error]
    if 2 * len(frames) <= len(estimates):
        return None
    default = Frame()
    # Counting the default first, with no votes, makes it win a tie.
    unit_counts, up_counts = Counter({default.unit: 0}), Counter({default.up: 0})
    unit_counts.update(frame.unit for frame in frames if "unit" in frame.estimated)
    up_counts.update(frame.up for frame in frames if "up" in frame.estimated)
    return Frame(unit_counts.most_common(1)[0][0], up_counts.most_common(1)[0][0])


def remove_estimates(sample: LabelledScan) -> Frame:
    """Return the frame of `sample`, with defaults in place of the values that were estimated."""
    frame = sample.frame
    values = {name: getattr(frame, name) for name in {"unit", "up", "pose"} - {*frame.estimated}}
    return DeclaredFrame(**values, default_up=sample.scan.default_up).fill_defaults(Frame())


def get_read_warnings(scan: Scan, frame: Frame) -> list[str]:
    """Return warnings for dropped points, and for a file unit that differs from `frame.unit`."""
    warnings = []
    if scan.dropped_count:
        warnings.append(
            f"{scan.dropped_count:,} points that are not finite, or are repeats of (0, 0, 0), "
            "were dropped"
        )
    if scan.unit not in (None, frame.unit):
        warnings.append(f"the file declares the unit {scan.unit}, but `unit` is {frame.unit}")
    return warnings
