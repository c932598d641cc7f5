"""The dataset index that every layout reader fills, and their shared parsing helpers."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError, ProblemError
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.labels.schema import Box, describe_parse_error
from coteach3d.core.io.labels.views import View
from coteach3d.core.io.limits import MAX_BOXES_PER_SCAN, MAX_LABEL_BYTES
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.schemas.choices import Unit, UpAxis

SPLIT_BY_NAME = {"train": "train", "training": "train", "val": "val", "validation": "val"}
DETECTION_PREFIX_BYTES = 1 << 20  # read from a JSON file to detect its format

MembersByPath = Mapping[PurePosixPath, ArchiveMember]


@dataclass(frozen=True, slots=True)
class ParsedLabels:
    format: str
    boxes: Sequence[Box]
    options: ReadingOptions = field(default_factory=ReadingOptions)  # for reading the scan
    yaw_is_facing: bool = False
    boxes_from_scan: ndarray | None = None  # [4, 4], if scan and boxes use different frames
    views: Sequence[View] = ()
    # [P, 4] planes. A point on the negative side of any plane is outside the labelled region.
    labelled_region_planes: ndarray | None = None
    # The layout's frame. As with `Scan.unit` and `Scan.up`, any reading option overrides it.
    unit: Unit | None = None
    up: UpAxis | None = None

    def __post_init__(self) -> None:
        check_box_count(self.boxes)


@dataclass(frozen=True, slots=True)
class DatasetEntry:
    name: str  # path of the label file, or of the scan if one file labels many scans
    scan_file: ArchiveMember
    load_labels: Callable[[], ParsedLabels]
    split: str | None = None


@dataclass(slots=True)
class DatasetIndex:
    entries: list[DatasetEntry] = field(default_factory=list)
    problems: list[ProblemError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_stored: bool = False  # if so, the dataset was accepted once, and must still be read

    def add_problem(self, file: object, cause: str, remedy: str) -> None:
        self.problems.append(BadInputError(cause, file=str(file), remedy=remedy))


@contextmanager
def collect_problems(problems: list[ProblemError]) -> Iterator[None]:
    """Catch a ProblemError raised in the block, and append it to `problems`."""
    try:
        yield
    except ProblemError as error:
        problems.append(error.with_traceback(None))
        error.__cause__ = error.__context__ = None  # their stack frames reference whole files


def check_box_count(boxes: Sequence[Any]) -> Sequence[Any]:
    """Return `boxes`. Raise ValueError if there are more than MAX_BOXES_PER_SCAN."""
    if len(boxes) > MAX_BOXES_PER_SCAN:
        raise ValueError(
            f"the box count {len(boxes):,} exceeds the limit of {MAX_BOXES_PER_SCAN:,} per scan"
        )
    return boxes


@contextmanager
def wrap_parse_errors(file: object) -> Iterator[None]:
    """Convert any exception in the block to a BadInputError about `file`.

    Third-party label files are parsed without a schema, so any exception means a malformed file.
    """
    try:
        with np.errstate(all="ignore"):
            yield
    except (ProblemError, MemoryError):
        raise
    except Exception as error:
        raise BadInputError(
            f"the file cannot be read as labels: {describe_parse_error(error)}",
            file=str(file),
            remedy="Correct the label file, or export it again.",
        ) from error


def read_lines(member: ArchiveMember) -> list[str]:
    data = member.read(MAX_LABEL_BYTES)
    return data.decode(json.detect_encoding(data)).splitlines()


def has_json_string(member: ArchiveMember, *strings: str) -> bool:
    """Return whether one of `strings` is a key or a value near the start of the JSON `member`."""
    data = member.read_prefix(DETECTION_PREFIX_BYTES)
    text = data.decode(json.detect_encoding(data), "replace")
    return any(f'"{string}"' in text for string in strings)


def make_rotated_box(label: str, center: Any, size: Any, rotation: ndarray) -> Box:
    """Build a box from `center` [3], `size` [3] and `rotation` [3, 3].

    The sign of `size` is ignored: tools write a negative size when a face is dragged past its
    opposite face.
    """
    yaw = np.arctan2(rotation[1, 0], rotation[0, 0])
    size = tuple(np.abs(np.array(size, np.float64)))
    return Box(label=label, center=tuple(center), size=size, yaw=yaw, rotation=rotation)


def parse_xyz(point: dict[str, Any], keys: Sequence[str] = "xyz") -> list[float]:
    """Return the values of `keys` in the JSON object `point` as floats."""
    for key in keys:
        if point[key] is None:
            raise ValueError(f"`{key}` of a box is null; expected a number")
    return [float(point[key]) for key in keys]


def to_xyz_dict(values: Sequence[float] | ndarray) -> dict[str, float]:
    return {axis: round(float(value), 8) for axis, value in zip("xyz", values, strict=True)}
