"""Reader for Datumaro 3D: annotations/SUBSET.json and point_clouds/SUBSET/NAME.pcd."""

import json
import unicodedata
from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from coteach3d.core.geometry.rotations import xyz_angles_to_matrix
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import (
    SPLIT_BY_NAME,
    DatasetEntry,
    DatasetIndex,
    MembersByPath,
    ParsedLabels,
    check_box_count,
    collect_problems,
    has_json_string,
    make_rotated_box,
    wrap_parse_errors,
)
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.limits import MAX_DATASET_FILES, MAX_DATASET_LABEL_BYTES
from coteach3d.core.io.scans.load import infer_format

LABELS_DIRECTORY = "annotations"
SCANS_DIRECTORY = "point_clouds"


def _parse_box(cuboid: dict[str, Any], class_names: Mapping[int, str]) -> Box:
    if (class_id := cuboid["label_id"]) not in class_names:
        raise ValueError(
            f"a `label_id` is {class_id!r}; expected an integer below {len(class_names)}"
        )
    rotation = xyz_angles_to_matrix(*map(float, cuboid["rotation"]))
    return make_rotated_box(class_names[class_id], cuboid["position"], cuboid["scale"], rotation)


def _load_labels(
    subset_file: ArchiveMember, item: dict[str, Any], class_names: Mapping[int, str]
) -> ParsedLabels:
    """Parse the cuboids of `item`, except those that mark the end of a CVAT track."""
    with wrap_parse_errors(f"{subset_file.path}, item {item['id']}"):
        boxes = [
            _parse_box(annotation, class_names)
            for annotation in check_box_count(item.get("annotations", []))
            if annotation["type"] == "cuboid_3d"
            and annotation.get("attributes", {}).get("outside") is not True
        ]
        return ParsedLabels("datumaro", boxes)


def _list_scan_names(item: dict[str, Any]) -> list[str]:
    """Return the possible paths of the scan of `item`, relative to its subset's directory.

    An export without media stores the path that the scan had on the exporting machine.
    """
    stored_path = PureWindowsPath(item.get("point_cloud", {}).get("path") or "")
    names = [stored_path.as_posix(), f"{item['id']}.pcd", stored_path.name]
    return [unicodedata.normalize(form, name) for name in names for form in ("NFC", "NFD")]


def _add_subset(
    index: DatasetIndex, subset_file: ArchiveMember, members_by_path: MembersByPath
) -> None:
    """Add to `index` an entry for each item of `subset_file`."""
    document = json.loads(subset_file.read(MAX_DATASET_LABEL_BYTES))
    categories = document["categories"].get("label", {}).get("labels", [])
    class_names = dict(enumerate(category["name"] for category in categories))
    subset_name = subset_file.path.stem
    split = SPLIT_BY_NAME.get(subset_name.lower())
    scan_directory = subset_file.path.parent.parent / SCANS_DIRECTORY / subset_name
    if len(items := document["items"]) > MAX_DATASET_FILES:
        raise ValueError(f"it has {len(items):,} items; the limit is {MAX_DATASET_FILES:,}")
    for item in items:
        paths = [scan_directory / name for name in _list_scan_names(item)]
        if scan_file := next(filter(None, map(members_by_path.get, paths)), None):
            load_labels = partial(_load_labels, subset_file, item, class_names)
            index.entries.append(DatasetEntry(str(scan_file.path), scan_file, load_labels, split))
        else:
            index.add_problem(
                subset_file.path,
                f"item {item['id']!r} has no scan in {scan_directory}",
                "Export the dataset again with its point clouds (in CVAT, Save images).",
            )


def add_entries(index: DatasetIndex, members_by_path: MembersByPath) -> set[PurePosixPath]:
    """Add to `index` the scans of each Datumaro export, and return the exports' directories."""
    root_directories = set()
    for path, file in members_by_path.items():
        if (
            path.parent.name == LABELS_DIRECTORY
            and infer_format(path.name) == "json"
            and has_json_string(file, "items")
            and has_json_string(file, "point_cloud", "cuboid_3d")
        ):
            root_directories.add(path.parent.parent)
            with collect_problems(index.problems), wrap_parse_errors(path):
                _add_subset(index, file, members_by_path)
    return root_directories
