"""Validation of a dataset's camera views: images, calibration and 2D boxes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from coteach3d.core.data.statistics import MAX_LISTED_ENTRIES
from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.io.labels.schema import get_class_key
from coteach3d.core.io.labels.views import View
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.runtime.memory import require_memory

MAX_SAMPLED_POINTS = 200_000  # per scan
DECODED_PIXEL_BYTES = 8  # a decoded image and its RGB copy
COVERAGE_GRID_SIZE = 12  # cells along each side of an image
MIN_COVERAGE = 0.1  # the fraction of grid cells that must contain a projected point
CALIBRATION_REMEDY = (
    "`camera_from_scan` transforms points in the scan's unit to a camera frame with x right, "
    "y down and z forward. If the matrix is a camera pose, invert it."
)


def _compute_coverage(sample: LabelledScan, view: View) -> float:
    """Return the fraction of the grid cells of `view` that points of `sample` project into."""
    xyz = sample.scan.xyz[:: 1 + len(sample.scan.xyz) // MAX_SAMPLED_POINTS]
    pixels, _, visible_mask = view.camera.project(xyz)
    cells = (pixels[visible_mask] / view.camera.size * COVERAGE_GRID_SIZE).astype(np.int64)
    cell_indices = cells @ (1, COVERAGE_GRID_SIZE)
    return np.count_nonzero(np.bincount(cell_indices)) / COVERAGE_GRID_SIZE**2


def get_usable_cameras(scans: Iterable[LabelledScan]) -> dict[str, list[Camera]]:
    """Return, by label file, the cameras that reach MIN_COVERAGE, in the canonical frame."""
    return {
        sample.name: [
            view.camera.apply_linear_transform(sample.frame.get_canonical_transform())
            for view in sample.views
            if _compute_coverage(sample, view) >= MIN_COVERAGE
        ]
        for sample in scans
    }


def check_calibration(sample: LabelledScan) -> list[str]:
    """Decode each image, and warn of each view below MIN_COVERAGE. Raise if all views are."""
    messages = []
    for view in sample.views:
        image_bytes = DECODED_PIXEL_BYTES * int(math.prod(view.camera.size))
        require_memory(sample.scan.xyz.nbytes + image_bytes)
        view.load_image()
        if (coverage := _compute_coverage(sample, view)) < MIN_COVERAGE:
            messages.append(
                f"the projected points cover {coverage:.0%} of {view.file.path} "
                f"(minimum {MIN_COVERAGE:.0%})"
            )
    if len(messages) == len(sample.views):
        cause = f"{messages[0]}, which suggests a wrong calibration"
        raise BadInputError(cause, file=sample.name, remedy=CALIBRATION_REMEDY)
    return [f"{sample.name}: {message}" for message in messages]


class ViewChecker:
    """With `use_provided_boxes`, fully labelled views must have 2D boxes of all `class_names`."""

    def __init__(self, class_names: Sequence[str], use_provided_boxes: bool) -> None:
        self._class_names = class_names
        self._use_provided_boxes = use_provided_boxes
        self._warnings: list[str] = []
        self._box_counts: Counter[str] = Counter()
        self._view_count = 0
        self._unlabelled_view_count = 0

    def add_scan(self, sample: LabelledScan) -> None:
        self._warnings += [*sample.warnings, *check_calibration(sample)]
        for view in sample.views:
            self._view_count += 1
            self._unlabelled_view_count += view.boxes is None
            self._box_counts.update(get_class_key(box.label) for box in view.boxes or ())

    def check_dataset(self) -> list[str]:
        """Raise BadInputError if the added scans lack a class, or return their warnings."""
        missing_names = [
            name for name in self._class_names if not self._box_counts[get_class_key(name)]
        ]
        if self._use_provided_boxes and missing_names and not self._unlabelled_view_count:
            label_summary = ", ".join(
                f"{label} ({box_count})"
                for label, box_count in self._box_counts.most_common(MAX_LISTED_ENTRIES)
            )
            raise BadInputError(
                f"the dataset has no 2D boxes of class {', '.join(map(repr, missing_names))}",
                remedy=f"The labels are: {label_summary or 'none'}. To detect classes by name, "
                'omit `boxes_2d`, or send settings={"weak": {"image_model": "for_boxes"}}.',
            )
        warnings = []
        if self._use_provided_boxes and 0 < self._unlabelled_view_count < self._view_count:
            warnings.append(
                f"{self._unlabelled_view_count} of {self._view_count} views have no 2D boxes, "
                "so the image model labels them"
            )
        return (warnings + self._warnings)[:MAX_LISTED_ENTRIES]


def check_views(
    scans: Iterable[LabelledScan], class_names: Sequence[str], use_provided_boxes: bool
) -> list[str]:
    """Validate the views of `scans`, and return warnings. Raise BadInputError if unusable."""
    checker = ViewChecker(class_names, use_provided_boxes)
    for sample in scans:
        checker.add_scan(sample)
    return checker.check_dataset()
