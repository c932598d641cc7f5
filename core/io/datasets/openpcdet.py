"""Reader for OpenPCDet's custom layout: points/NAME.npy and labels/NAME.txt."""

import re
from collections.abc import Sequence

from coteach3d.core.io.datasets.index import ParsedLabels, check_box_count
from coteach3d.core.io.datasets.text_labels import NUMBER_PATTERN, parse_data_lines
from coteach3d.core.io.labels.schema import Box, LabelFile

# Center (3), size (3), heading, then a class name that does not start with an eighth number.
LABEL_LINE_PATTERN = re.compile(rf"((?:{NUMBER_PATTERN} ){{7}})(?!{NUMBER_PATTERN} )(.+)")


def _parse_box(text: str) -> Box:
    if not (match := LABEL_LINE_PATTERN.fullmatch(text)):
        raise ValueError(f"expected `x y z dx dy dz heading class`, got {text[:100]!r}")
    values = list(map(float, match[1].split()))
    box = {"label": match[2], "center": values[:3], "size": values[3:6], "yaw": values[6]}
    return LabelFile.model_validate({"boxes": [box]}).boxes[0]  # rejects a heading in degrees


def read_labels(lines: Sequence[str]) -> ParsedLabels:
    """Parse the `lines` of a label file, whose boxes are in the scan's frame."""
    boxes = list(parse_data_lines(check_box_count(lines), _parse_box))
    return ParsedLabels("openpcdet", boxes, unit="m", up="z")
