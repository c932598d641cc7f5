"""Previews: a subsampled scan and its boxes in the canonical frame, for display."""

import numpy as np
from pydantic import BaseModel, Field

from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.preprocessing.floor import estimate_floor
from coteach3d.core.preprocessing.measurements import compute_canonical_boxes, sample_indices
from coteach3d.core.preprocessing.voxelize import voxelize_scan

FLOOR_VOXEL_MM = 30


class PreviewBox(Box):
    points: int = Field(description="The number of points of the full scan inside the box")
    score: float | None = Field(None, exclude_if=lambda score: score is None)


class Preview(BaseModel):
    """In metres with z up, centred, with the floor near z = 0."""

    name: str
    total: int = Field(description="The number of points before subsampling")
    points: list[list[float]]
    colours: list[list[int]] | None
    boxes: list[PreviewBox]
    view_from_scan: list[list[float]] = Field(description="4x4, from the caller's coordinates")


def build_preview(sample: LabelledScan, max_points: int = 20_000) -> Preview:
    """Return a preview with every box of `sample`, and at most `max_points` of its points."""
    scan = sample.scan
    indices = sample_indices(len(scan.xyz), max_points)
    xyz = sample.frame.points_to_canonical(scan.xyz[indices])
    voxels = voxelize_scan(scan.xyz[indices], sample.frame, FLOOR_VOXEL_MM)
    floor_height = voxels.origin[2] + estimate_floor(voxels.points, voxels.weights)
    origin = np.r_[np.median(xyz[:, :2], axis=0), floor_height]
    canonical_boxes, _, point_counts = compute_canonical_boxes(sample)
    preview_boxes = [
        PreviewBox.model_construct(
            label=box.label,
            center=tuple((canonical_box[:3] - origin).round(4).tolist()),
            size=tuple(canonical_box[3:6].tolist()),
            yaw=float(canonical_box[6]),
            points=point_count,
            score=getattr(box, "score", None),
        )
        for box, canonical_box, point_count in zip(
            sample.boxes, canonical_boxes, point_counts.tolist(), strict=True
        )
    ]
    return Preview(
        name=sample.name,
        total=len(scan.xyz),
        points=(xyz - origin).round(3).tolist(),
        colours=None if scan.colour is None else scan.colour[indices].tolist(),
        boxes=preview_boxes,
        view_from_scan=np.vstack(
            [np.c_[sample.frame.get_canonical_transform(), -origin], [0, 0, 0, 1]]
        ).tolist(),
    )
