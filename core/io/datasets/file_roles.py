"""Classification of a dataset's files by name and content: scans, labels and by-products."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePosixPath

from coteach3d.core.errors import ProblemError
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.labelcloud import SETTINGS_FILE
from coteach3d.core.io.datasets.text_labels import NUMBER_PATTERN
from coteach3d.core.io.labels.schema import DATASET_FILE
from coteach3d.core.io.limits import MAX_JSON_SCAN_BYTES
from coteach3d.core.io.scans.load import READERS_BY_FORMAT, infer_format, read_scan

LABEL_DIRECTORIES = ("labels", "label", "label_2", "ann", "annotations")
METADATA_DIRECTORIES = ("calib", "ImageSets", "oxts", "planes")  # KITTI's
# Files in these formats are often not scans.
AMBIGUOUS_FORMATS = ("csv", "tsv", "asc", "txt", "png", "json")
MESH_FORMATS = ("obj", "glb", "stl", "usdz")
# Among files with one stem, any other format is read first, then these in order.
FORMAT_PRECEDENCE = (*AMBIGUOUS_FORMATS[:-1], *MESH_FORMATS, "json")
PNG_PIXEL_FORMAT_SLICE = slice(24, 26)  # bit depth and colour type in the IHDR chunk
DEPTH_PIXEL_FORMAT = b"\x10\0"  # 16-bit greyscale
SNIFF_BYTE_COUNT = 1 << 14
# KITTI's zips, each extracted to its own directory: data_object_velodyne, data_object_calib, ...
DOWNLOAD_DIRECTORY_PATTERN = re.compile(r"data_(object|tracking)_(velodyne|calib|label_2)")
LABEL_WORD_PATTERN = re.compile(
    r"label|annotat|box|cuboid|object|tracklet|categor|class|centroid", re.IGNORECASE
)


def get_format(member: ArchiveMember) -> str:
    return infer_format(member.path.name)


def get_lookup_path(member: ArchiveMember) -> PurePosixPath:
    """Return the member's path with a lower-case extension and no KITTI download directory."""
    directory_names = (
        name for name in member.path.parent.parts if not DOWNLOAD_DIRECTORY_PATTERN.fullmatch(name)
    )
    return PurePosixPath(*directory_names, f"{member.path.stem}.{get_format(member)}")


def get_format_rank(member: ArchiveMember) -> int:
    """Return the 1-based position of the member's format in FORMAT_PRECEDENCE, or 0 if absent."""
    format = get_format(member)
    return FORMAT_PRECEDENCE.index(format) + 1 if format in FORMAT_PRECEDENCE else 0


def is_scan_candidate(member: ArchiveMember) -> bool:
    format = get_format(member)
    if format == "png":
        return member.read_prefix(32)[PNG_PIXEL_FORMAT_SLICE] == DEPTH_PIXEL_FORMAT
    has_other_role = member.path.parent.name in (*METADATA_DIRECTORIES, *LABEL_DIRECTORIES)
    return format in READERS_BY_FORMAT and not (format in AMBIGUOUS_FORMATS and has_other_role)


def has_json_key(member: ArchiveMember, key: str) -> bool:
    """Return whether `member` is a JSON file that contains `key` at any depth, without parsing."""
    data = member.read_prefix(MAX_JSON_SCAN_BYTES) if get_format(member) == "json" else b""
    return f'"{key}"' in data.decode(json.detect_encoding(data), "replace")


def has_scan_content(member: ArchiveMember) -> bool:
    """Return whether `member`, a candidate in one of AMBIGUOUS_FORMATS, contains points."""
    format = get_format(member)
    with suppress(ProblemError):
        if format not in ("png", "json"):
            read_scan(member.read_prefix(SNIFF_BYTE_COUNT).rpartition(b"\n")[0], format, "")
        return format != "json" or has_json_key(member, "points")
    return False


def resembles_labels(member: ArchiveMember) -> bool:
    """Return whether `member` is a JSON, XML or text file that may describe boxes."""
    format = get_format(member)
    if (
        format not in ("json", "xml", "txt")
        or member.path.name.lower() in (DATASET_FILE, SETTINGS_FILE)
        or not set(METADATA_DIRECTORIES).isdisjoint(member.path.parts)
    ):
        return False
    data = member.read_prefix(SNIFF_BYTE_COUNT)
    text = data.decode(json.detect_encoding(data), "replace")
    if format == "txt":
        return any(map(_is_box_row, text.splitlines()))
    return bool(LABEL_WORD_PATTERN.search(text))


def _is_box_row(line: str) -> bool:
    """Return whether `line` has a box's center and size, and is not a calibration matrix."""
    tokens = re.split(r"[\s,;]+", line)
    return (
        ":" not in line and sum(bool(re.fullmatch(NUMBER_PATTERN, token)) for token in tokens) >= 6
    )


def describe_kitti_by_product(
    directory: PurePosixPath, directories: Collection[PurePosixPath]
) -> str | None:
    """Return why the scans of `directory` are not samples, given the dataset's `directories`."""
    if directory.name.endswith("gt_database"):
        return "they are objects cut from other scans"
    if directory.name == "velodyne_reduced" and directory.with_name("velodyne") in directories:
        return "they are cropped copies of the scans in velodyne"
    for parent in directory.parents[:2]:  # the tracking benchmark adds a sequence directory
        label_directories = [parent / "label_2", parent / "label_02"]
        if parent.name == "testing" and not any(path in directories for path in label_directories):
            training_directory = parent.with_name("training")
            if any(training_directory / path.name in directories for path in label_directories):
                return "KITTI's test split has no labels"
    return None
