"""Reader for Supervisely point cloud annotations, which CVAT exports as Sly Point Cloud."""

from typing import Any

from coteach3d.core.geometry.rotations import xyz_angles_to_matrix
from coteach3d.core.io.datasets.index import (
    ParsedLabels,
    check_box_count,
    make_rotated_box,
    parse_xyz,
)


def read_supervisely(document: dict[str, Any]) -> ParsedLabels:
    """Read the 3D cuboids of a Supervisely annotation `document`."""
    class_name_by_key = {
        instance["key"]: instance["classTitle"] for instance in document["objects"]
    }
    boxes = [
        make_rotated_box(
            class_name_by_key[figure["objectKey"]],
            parse_xyz(figure["geometry"]["position"]),
            parse_xyz(figure["geometry"]["dimensions"]),
            xyz_angles_to_matrix(*parse_xyz(figure["geometry"]["rotation"])),
        )
        for figure in check_box_count(document["figures"])
        if figure["geometryType"] == "cuboid_3d"
    ]
    return ParsedLabels("supervisely", boxes)
