"""Reader for Xtreme1: lidar_point_cloud_0/NAME.pcd and result/NAME.json."""

import json
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.rotations import xyz_angles_to_matrix
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import (
    DatasetEntry,
    DatasetIndex,
    MembersByPath,
    ParsedLabels,
    check_box_count,
    has_json_string,
    make_rotated_box,
    parse_xyz,
    wrap_parse_errors,
)
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.limits import MAX_LABEL_BYTES
from coteach3d.core.io.scans.load import READERS_BY_FORMAT, infer_format

LABELS_DIRECTORY = "result"
SCAN_DIRECTORIES = ("lidar_point_cloud_0", "point_cloud")
GROUND_TRUTH_SOURCE = "Ground Truth"


def _parse_box(instance: dict[str, Any]) -> Box:
    """Build the box of a 3D_BOX `instance`. A model's prediction has only a `modelClass`."""
    if not (class_name := instance.get("className") or instance.get("modelClass")):
        raise ValueError("a 3D_BOX object has no `className`")
    if not (contour := instance["contour"]):
        raise ValueError(f"a box of class {class_name!r} has no `contour`")
    rotation = xyz_angles_to_matrix(*parse_xyz(contour["rotation3D"]))
    return make_rotated_box(
        class_name, parse_xyz(contour["center3D"]), parse_xyz(contour["size3D"]), rotation
    )


def _load_labels(label_file: ArchiveMember) -> ParsedLabels:
    """Read the only result of `label_file`, or else its ground truth. The others are model runs."""
    with wrap_parse_errors(label_file.path):
        document = json.loads(label_file.read(MAX_LABEL_BYTES))
        results = document if isinstance(document, list) else [document]
        if len(results) > 1:
            source_names = [result.get("sourceName") for result in results]
            if GROUND_TRUTH_SOURCE not in source_names:
                raise BadInputError(
                    f"the file has {len(results)} results, from {str(source_names)[:200]}, "
                    f"and none is from {GROUND_TRUTH_SOURCE!r}",
                    file=str(label_file.path),
                    remedy="Export the results of one source.",
                )
            results = [results[source_names.index(GROUND_TRUTH_SOURCE)]]
        boxes = [
            _parse_box(instance)
            for result in results
            for instance in check_box_count(result["objects"] or [])
            if instance["type"].upper() == "3D_BOX"
        ]
        return ParsedLabels("xtreme1", boxes)


def add_entries(index: DatasetIndex, members_by_path: MembersByPath) -> set[PurePosixPath]:
    """Add to `index` the scans of each Xtreme1 scene, and return the scenes' directories."""
    label_files = {
        (path.parent.parent, path.stem): file
        for path, file in members_by_path.items()
        if path.parent.name == LABELS_DIRECTORY and infer_format(path.name) == "json"
    }
    root_directories = set()
    for (root_directory, _), file in label_files.items():
        if root_directory not in root_directories and has_json_string(file, "dataId", "center3D"):
            root_directories.add(root_directory)
    for path, scan_file in members_by_path.items():
        root_directory = path.parent.parent
        if (
            path.parent.name in SCAN_DIRECTORIES
            and root_directory in root_directories
            and infer_format(path.name) in READERS_BY_FORMAT
        ):
            if label_file := label_files.pop((root_directory, path.stem), None):
                load_labels = partial(_load_labels, label_file)
                index.entries.append(DatasetEntry(str(label_file.path), scan_file, load_labels))
            else:
                index.add_problem(
                    path,
                    f"the scan has no label file {LABELS_DIRECTORY}/{path.stem}.json",
                    "Xtreme1 exports none for a scan without boxes. Add one that contains [] if "
                    "the scan has no objects, or else remove the scan.",
                )
    for (root_directory, scan_name), file in label_files.items():
        if root_directory in root_directories:
            index.add_problem(
                file.path,
                f"the Xtreme1 result has no scan {SCAN_DIRECTORIES[0]}/{scan_name}.pcd",
                f"Xtreme1 does not export scans. Copy the {SCAN_DIRECTORIES[0]} directory that "
                f"you uploaded beside {LABELS_DIRECTORY}.",
            )
    return root_directories
