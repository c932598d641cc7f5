"""Reader and writer for SUSTechPOINTS labels: lidar/NAME.pcd and label/NAME.json."""

from collections.abc import Sequence
from typing import Any

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.rotations import matrix_to_xyz_angles, xyz_angles_to_matrix
from coteach3d.core.io.datasets.index import (
    ParsedLabels,
    check_box_count,
    make_rotated_box,
    parse_xyz,
    to_xyz_dict,
)
from coteach3d.core.io.labels.schema import Box


def read_labels(annotations: list[dict[str, Any]]) -> ParsedLabels:
    """Read `annotations`: a whole label file, or the `objs` of one from the `fusion` branch."""
    boxes = [
        make_rotated_box(
            annotation["obj_type"],
            parse_xyz(annotation["psr"]["position"]),
            parse_xyz(annotation["psr"]["scale"]),
            xyz_angles_to_matrix(*parse_xyz(annotation["psr"]["rotation"])),
        )
        for annotation in check_box_count(annotations)
    ]
    return ParsedLabels("sustechpoints", boxes)


def build_label_document(boxes: Sequence[Box]) -> list[dict[str, Any]]:
    """Serialise `boxes`. `obj_id` is empty, because equal ids link boxes across scans."""
    return [
        {
            "obj_id": "",
            "obj_type": box.label,
            "psr": {
                "position": to_xyz_dict(box.center),
                "scale": to_xyz_dict(box.size),
                "rotation": to_xyz_dict(matrix_to_xyz_angles(box.get_axes(Frame()))),
            },
        }
        for box in boxes
    ]
