"""The dataset validator: per-class statistics, and the errors and warnings that they imply.

Inspection, dry runs, job submission and the worker all validate through DatasetStatistics.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.labels.schema import get_class_key
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.preprocessing.measurements import compute_canonical_boxes
from coteach3d.core.schemas.class_names import describe_comma_quoting, join_class_names

MEAN_SIZE_RANGE = (0.01, 50.0)  # metres, of the longest side of a class's mean box
MAX_TILT = math.radians(15)
MAX_LISTED_ENTRIES = 20  # per list of labels or warnings
FRAME_REMEDY = "Check that boxes and scans share one frame, and set `unit` and `up` to match it."


@dataclass(slots=True)
class ClassStatistics:
    name: str
    scan_count: int = 0
    box_sizes: list[list[float]] = field(default_factory=list)  # metres, per non-empty box
    point_counts: list[int] = field(default_factory=list)  # per non-empty box
    empty_box_files: list[str] = field(default_factory=list)  # the label file of each empty box
    tilted_box_files: list[str] = field(default_factory=list)

    @property
    def box_count(self) -> int:
        return len(self.point_counts) + len(self.empty_box_files)

    def find_problems(self) -> Iterator[BadInputError]:
        """Yield an error if most boxes are empty or tilted, or their mean size is implausible."""
        class_description = f"the {self.box_count} boxes of class '{self.name}'"
        if len(self.empty_box_files) > len(self.point_counts):
            yield BadInputError(
                f"{len(self.empty_box_files)} of {class_description} contain no points, "
                "which suggests a wrong unit or frame",
                file=self.empty_box_files[0],
                remedy=FRAME_REMEDY,
            )
        if len(self.tilted_box_files) > self.box_count / 2:
            yield BadInputError(
                f"{len(self.tilted_box_files)} of {class_description} "
                f"are tilted by over {math.degrees(MAX_TILT):.0f}°",
                file=self.tilted_box_files[0],
                remedy="Boxes must be aligned with the up axis. For a tilted sensor, set `pose`.",
            )
        longest_side = np.mean(self.box_sizes, axis=0).max() if self.box_sizes else 1
        min_size, max_size = MEAN_SIZE_RANGE
        if not min_size <= longest_side <= max_size:
            yield BadInputError(
                f"the mean box of class '{self.name}' has a longest side of {longest_side:.4g} m, "
                f"which suggests a wrong unit; expected {min_size:g} to {max_size:g} m",
                remedy="Set `unit` to the unit of the scans and boxes.",
            )


class DatasetStatistics:
    """Accumulates ClassStatistics. Validates `class_names`, or every class if it is empty."""

    def __init__(self, class_names: Sequence[str], for_training: bool) -> None:
        self.classes = {get_class_key(name): ClassStatistics(name) for name in class_names}
        self.requested_class_keys = set(self.classes)
        self._for_training = for_training
        self._unrequested_label_counts: Counter[str] = Counter()
        self._scan_count = 0
        self._frame_warnings_by_option: dict[str, list[str]] = defaultdict(list)
        self._reader_warnings: list[str] = []

    def add_scan(self, sample: LabelledScan) -> ndarray:
        """Measure and add `sample`. Return the [M] full-resolution point counts of its boxes."""
        self._scan_count += 1
        self._reader_warnings += sample.warnings
        for warning in sample.frame_warnings:
            message = f"{sample.name}: {warning.message}"
            self._frame_warnings_by_option[warning.option].append(message)
        self._unrequested_label_counts.update(
            box.label
            for box in sample.boxes
            if get_class_key(box.label) not in self.requested_class_keys
        )
        canonical_boxes, tilts, point_counts = compute_canonical_boxes(sample)
        sizes = canonical_boxes[:, 3:6].tolist()
        for box, size, tilt, point_count in zip(
            sample.boxes, sizes, tilts, point_counts.tolist(), strict=True
        ):
            class_key = get_class_key(box.label)
            statistics = self.classes.setdefault(class_key, ClassStatistics(box.label))
            if tilt > MAX_TILT:
                statistics.tilted_box_files.append(sample.name)
            if point_count:
                statistics.box_sizes.append(size)
                statistics.point_counts.append(point_count)
            else:
                statistics.empty_box_files.append(sample.name)
        for class_key in {get_class_key(box.label) for box in sample.boxes}:
            self.classes[class_key].scan_count += 1
        return point_counts

    def _get_classes_to_validate(self) -> list[ClassStatistics]:
        return [
            statistics
            for class_key, statistics in self.classes.items()
            if class_key in self.requested_class_keys or not self.requested_class_keys
        ]

    def _format_unrequested_labels(self) -> str:
        label_counts = self._unrequested_label_counts.most_common(MAX_LISTED_ENTRIES)
        return ", ".join(
            f"{join_class_names([label])} ({box_count})" for label, box_count in label_counts
        )

    def find_problems(self) -> Iterator[BadInputError]:
        """Yield the errors of each class, then one for the requested classes with no boxes.

        Training needs boxes of every requested class; an evaluation needs boxes of at least one.
        """
        classes = self._get_classes_to_validate()
        for statistics in classes:
            yield from statistics.find_problems()
        missing_names = [statistics.name for statistics in classes if not statistics.box_count]
        if (
            missing_names
            and self._scan_count
            and (self._for_training or len(missing_names) == len(self.requested_class_keys))
        ):
            yield BadInputError(
                f"the dataset has no boxes of class {', '.join(map(repr, missing_names))}",
                remedy="Check the spelling of the class names. "
                f"The dataset's other labels are: {self._format_unrequested_labels() or 'none'}."
                + describe_comma_quoting(self._unrequested_label_counts),
            )

    def get_warnings(self) -> list[str]:
        empty_box_handling = "is excluded" if self._for_training else "is still evaluated"
        warnings = self._reader_warnings[:MAX_LISTED_ENTRIES]
        for statistics in self._get_classes_to_validate():
            box_description = f"a box of class '{statistics.name}'"
            warnings += [
                f"{file_name}: {box_description} contains no points, and {empty_box_handling}"
                for file_name in statistics.empty_box_files
            ]
            warnings += [
                f"{file_name}: {box_description} is tilted by over {math.degrees(MAX_TILT):.0f}°, "
                "and is aligned with the up axis"
                for file_name in statistics.tilted_box_files
            ]
        for messages in self._frame_warnings_by_option.values():
            if len(messages) > self._scan_count / 10:  # any large dataset has some false positives
                warnings.append(
                    f"{messages[0]} (detected in {len(messages)} of {self._scan_count} scans)"
                )
        if self.requested_class_keys and self._unrequested_label_counts:
            warnings.append(
                f"labels of other classes were not read: {self._format_unrequested_labels()}"
            )
        return warnings
