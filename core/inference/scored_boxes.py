"""Conversion of box arrays to the `ScoredBox` objects of responses and label files."""

from collections.abc import Sequence

from numpy import ndarray

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.labels.schema import ScoredBox


def array_to_scored_boxes(
    boxes: ndarray,  # [M, 7] centre and size in the axes and unit of `frame`, yaw in radians
    labels: ndarray,  # [M] indices into `class_names`
    scores: ndarray,  # [M]
    class_names: Sequence[str],
    frame: Frame,
) -> list[ScoredBox]:
    """Return `boxes` as objects, each with a `rotation` if `frame` has a pose."""
    return [
        ScoredBox(
            label=class_names[label],
            center=box[:3],
            size=box[3:6],
            yaw=box[6],
            rotation=frame.yaw_to_rotation(box[6]).round(9) if frame.pose else None,
            score=score,
        )
        for box, label, score in zip(boxes.tolist(), labels.tolist(), scores.tolist(), strict=True)
    ]
