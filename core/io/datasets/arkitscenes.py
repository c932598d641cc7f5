"""Reader for ARKitScenes: ID_3dod_mesh.ply and ID_3dod_annotation.json."""

import json
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import (
    SPLIT_BY_NAME,
    DatasetEntry,
    DatasetIndex,
    MembersByPath,
    ParsedLabels,
    check_box_count,
    collect_problems,
    make_rotated_box,
    wrap_parse_errors,
)
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.limits import MAX_LABEL_BYTES

LABELS_SUFFIX = "_3dod_annotation.json"
MESH_SUFFIX = "_3dod_mesh.ply"


def _parse_box(instance: dict[str, Any]) -> Box:
    """Build the box of `instance` from `obbAligned`, which is in the mesh's frame; `obb` is not."""
    box = instance["segments"]["obbAligned"]
    rotation = np.array(box["normalizedAxes"], np.float64).reshape(3, 3).T  # stored as rows
    if np.linalg.det(rotation) < 0:
        rotation[:, 1] *= -1  # the same box, with right-handed axes
    return make_rotated_box(instance["label"], box["centroid"], box["axesLengths"], rotation)


def _load_labels(label_file: ArchiveMember) -> ParsedLabels:
    with wrap_parse_errors(label_file.path):
        instances = check_box_count(json.loads(label_file.read(MAX_LABEL_BYTES))["data"])
        return ParsedLabels("arkitscenes", list(map(_parse_box, instances)), unit="m", up="z")


def _add_scene(
    index: DatasetIndex, label_file: ArchiveMember, members_by_path: MembersByPath
) -> None:
    path = label_file.path
    if json.loads(label_file.read(MAX_LABEL_BYTES)).get("skipped") is True:
        index.warnings.append(f"{path} is marked `skipped`, so its scene is not read")
        return
    mesh_path = path.with_name(path.name.removesuffix(LABELS_SUFFIX) + MESH_SUFFIX)
    if mesh_file := members_by_path.get(mesh_path):
        split = SPLIT_BY_NAME.get(path.parent.parent.name.lower())
        load_labels = partial(_load_labels, label_file)
        index.entries.append(DatasetEntry(str(path), mesh_file, load_labels, split))
    else:
        cause = f"the scene has no mesh {mesh_path.name}"
        index.add_problem(path, cause, "Download the scene's `mesh` asset into this directory.")


def add_entries(index: DatasetIndex, members_by_path: MembersByPath) -> set[PurePosixPath]:
    """Add to `index` the mesh of each ARKitScenes scene, and return the scenes' directories."""
    label_files = [
        file for path, file in members_by_path.items() if path.name.endswith(LABELS_SUFFIX)
    ]
    for file in label_files:
        with collect_problems(index.problems), wrap_parse_errors(file.path):
            _add_scene(index, file, members_by_path)
    return {file.path.parent for file in label_files}
