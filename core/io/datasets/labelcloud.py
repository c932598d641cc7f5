"""Reader and writer for labelCloud projects: pointclouds/NAME.ply and labels/NAME.json."""

import colorsys
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.rotations import matrix_to_zyx_angles, wrap_angle, zyx_angles_to_matrix
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import (
    ParsedLabels,
    check_box_count,
    make_rotated_box,
    parse_xyz,
    to_xyz_dict,
    wrap_parse_errors,
)
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.limits import MAX_LABEL_BYTES

SETTINGS_FILE = "_classes.json"
SCANS_DIRECTORY = "pointclouds"
DIMENSION_KEYS = ("length", "width", "height")
RADIANS_PER_UNIT = {"centroid_abs": math.pi / 180, "centroid_rel": 1.0}  # by label format


def read_label_format(settings_file: ArchiveMember | None) -> str | None:
    if settings_file is None:
        return None
    with wrap_parse_errors(settings_file.path):
        return json.loads(settings_file.read(MAX_LABEL_BYTES)).get("format")


def infer_angle_unit(
    settings_file: ArchiveMember | None, label_files: Iterable[ArchiveMember]
) -> float | None:
    """Return the radians per stored angle unit, or None if the unit is ambiguous.

    Use `settings_file`, else the angles in `label_files`: degrees span 0 to 360, radians -π to π.
    """
    if (format := read_label_format(settings_file)) in RADIANS_PER_UNIT:
        return RADIANS_PER_UNIT[format]
    for label_file in label_files:
        try:
            annotations = json.loads(label_file.read(MAX_LABEL_BYTES))["objects"]
            angles = [
                angle for annotation in annotations for angle in parse_xyz(annotation["rotations"])
            ]
        except (ValueError, LookupError, TypeError, RecursionError):
            continue  # the error is reported when this file's labels are loaded
        if max(map(abs, angles), default=0) > math.tau:
            return RADIANS_PER_UNIT["centroid_abs"]
        if min(angles, default=0) < 0:
            return RADIANS_PER_UNIT["centroid_rel"]
    return None


def _parse_box(
    annotation: dict[str, Any], file_name: str, get_angle_unit: Callable[[], float | None]
) -> Box:
    if "vertices" in annotation:
        corners = np.array(annotation["vertices"], np.float64).reshape(8, 3)
        edges = corners[[3, 1, 4]] - corners[0]
        edge_lengths = np.linalg.norm(edges, axis=1)
        return make_rotated_box(
            annotation["name"], corners.mean(0), edge_lengths, edges.T / edge_lengths
        )
    angles = np.array(parse_xyz(annotation["rotations"]))
    if angles.any():
        if (radians_per_unit := get_angle_unit()) is None:
            raise BadInputError(
                f"`rotations` {angles.tolist()} may be in degrees or radians",
                file=file_name,
                remedy=f"Add labelCloud's {SETTINGS_FILE} to the label directory.",
            )
        angles *= radians_per_unit
    size = parse_xyz(annotation["dimensions"], DIMENSION_KEYS)
    return make_rotated_box(
        annotation["name"], parse_xyz(annotation["centroid"]), size, zyx_angles_to_matrix(*angles)
    )


def read_labels(
    document: dict[str, Any], file_name: str, get_angle_unit: Callable[[], float | None]
) -> ParsedLabels:
    """Read the boxes of `document`. `get_angle_unit` is called only for non-zero rotations."""
    boxes = [
        _parse_box(annotation, file_name, get_angle_unit)
        for annotation in check_box_count(document["objects"])
    ]
    return ParsedLabels("labelcloud", boxes)


def correct_kitti_yaws(labels: ParsedLabels, rotations_y: Sequence[float]) -> ParsedLabels:
    """Give `labels` the yaws that labelCloud displays for their `rotations_y`, in radians.

    labelCloud writes rotation_y = π/2 - yaw whatever the calibration. KITTI's convention is
    -π/2 - yaw, and labelCloud's yaw is not a facing direction.
    """
    yaws = wrap_angle(math.pi / 2 - np.array(rotations_y)).tolist()
    boxes = [
        box.model_copy(update={"yaw": yaw}) for box, yaw in zip(labels.boxes, yaws, strict=True)
    ]
    return replace(labels, boxes=boxes, yaw_is_facing=False)


def build_label_document(stem: str, boxes: Sequence[Box]) -> dict[str, Any]:
    """Serialise `boxes` of the scan `stem`.ply in the centroid_abs format (degrees)."""
    annotations = [
        {
            "name": box.label,
            "centroid": to_xyz_dict(box.center),
            "dimensions": dict(zip(DIMENSION_KEYS, box.size, strict=True)),
            "rotations": to_xyz_dict(
                np.degrees(matrix_to_zyx_angles(box.get_axes(Frame()))).round(8) % 360
            ),
        }
        for box in boxes
    ]
    scan_name = f"{stem}.ply"
    return {
        "folder": SCANS_DIRECTORY,
        "filename": scan_name,
        "path": f"{SCANS_DIRECTORY}/{scan_name}",
        "objects": annotations,
    }


def build_settings_document(class_names: Sequence[str]) -> dict[str, Any]:
    """Return the content of SETTINGS_FILE, with a distinct hue for each of `class_names`."""
    classes = []
    for class_index, class_name in enumerate(class_names or ["unassigned"]):
        rgb = colorsys.hsv_to_rgb(class_index * 0.382 % 1, 0.7, 255)
        classes.append(
            {"name": class_name, "id": class_index, "color": f"#{bytes(map(int, rgb)).hex()}"}
        )
    return {"classes": classes, "default": 0, "type": "object_detection", "format": "centroid_abs"}
