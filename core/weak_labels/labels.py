"""Weak labels (2D boxes and the 3D boxes lifted from them), and their safetensors file format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy import ndarray
from pydantic import BaseModel

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.scored_boxes import array_to_scored_boxes
from coteach3d.core.io.frames import remove_estimates
from coteach3d.core.io.types import LabelledScan

PROVIDED_BOX_SCORE = np.inf  # the score of a 2D box from the dataset


@dataclass(frozen=True, slots=True)
class LiftedBoxes:
    """One scan's S 2D boxes that contain a cluster, over V views. Field names are stored keys.

    3D values are in metres, in the canonical frame (z up), and not centred.
    """

    cameras: ndarray  # [V, 14]
    view: ndarray  # [S] view indices
    xyxy: ndarray  # [S, 4] pixels
    label: ndarray  # [S]
    score: ndarray  # [S] from the image model, or PROVIDED_BOX_SCORE
    features: ndarray  # [S, F] float16; zeros, or F = 0, where the image model did not run
    coarse: ndarray  # [S, 7] boxes before refinement
    box: ndarray  # [S, 7] refined boxes
    presence: ndarray  # [S] the refiner's probability of an object
    kept: ndarray  # [S] bool: whether the box is used as a label

    def __getitem__(self, index: Any) -> "LiftedBoxes":
        return replace(
            self, **{field_name: getattr(self, field_name)[index] for field_name in _PER_BOX_FIELDS}
        )


_PER_BOX_FIELDS = [box_field.name for box_field in fields(LiftedBoxes)][1:]


@dataclass(frozen=True, slots=True)
class WeakLabels:
    class_names: Sequence[str]
    scans: Mapping[str, LiftedBoxes]  # by label file name
    finished: bool  # if False, later scans are missing and no box is `kept`
    # By label file name: the frame in which the scan was lifted. Without one, it was the declared.
    frames: Mapping[str, Frame] = field(default_factory=dict)

    def apply_to_scan(self, labelled_scan: LabelledScan) -> LabelledScan:
        """Return `labelled_scan` with the kept boxes as its labels, scored by presence."""
        frame = self.frames.get(labelled_scan.name) or remove_estimates(labelled_scan)
        lifted_boxes = self.scans[labelled_scan.name]
        kept_boxes = lifted_boxes[lifted_boxes.kept]
        boxes = array_to_scored_boxes(
            frame.boxes_from_canonical(kept_boxes.box),
            kept_boxes.label,
            kept_boxes.presence,
            self.class_names,
            frame,
        )
        return replace(labelled_scan, boxes=boxes, frame=frame, yaw_is_facing=False)

    def count_boxes_per_class(self) -> dict[str, dict[str, int]]:
        """Return, by class name, the counts of provided 2D, detected 2D and kept 3D boxes."""
        labels, scores, keep_mask = (
            np.concatenate(
                [getattr(lifted_boxes, field_name) for lifted_boxes in self.scans.values()]
            )
            for field_name in ("label", "score", "kept")
        )
        masks = {
            "given_2d": scores == PROVIDED_BOX_SCORE,
            "found_2d": scores != PROVIDED_BOX_SCORE,
            "boxes_3d": keep_mask,
        }
        return {
            class_name: {
                count_name: int((mask & (labels == label)).sum())
                for count_name, mask in masks.items()
            }
            for label, class_name in enumerate(self.class_names)
        }


class _Manifest(BaseModel):
    format: Literal[1] = 1
    classes: list[str]
    scans: list[tuple[str, int, int]]  # (scan name, view count, box count)
    finished: bool
    frames: dict[str, Frame] = {}


def dump_weak_labels(weak_labels: WeakLabels) -> bytes:
    scans = weak_labels.scans
    manifest = _Manifest(
        classes=list(weak_labels.class_names),
        scans=[
            (scan_name, len(boxes.cameras), len(boxes.view)) for scan_name, boxes in scans.items()
        ],
        finished=weak_labels.finished,
        frames=dict(weak_labels.frames),
    )
    feature_width = max(boxes.features.shape[1] for boxes in scans.values())
    padded_scans = []
    for boxes in scans.values():
        padding = ((0, 0), (0, feature_width - boxes.features.shape[1]))
        padded_scans.append(replace(boxes, features=np.pad(boxes.features, padding)))
    arrays = {
        field_name: np.concatenate([getattr(boxes, field_name) for boxes in padded_scans])
        for field_name in ("cameras", *_PER_BOX_FIELDS)
    }
    arrays["index"] = np.frombuffer(manifest.model_dump_json().encode(), np.uint8)
    return safetensors.numpy.save(
        {tensor_name: np.ascontiguousarray(array) for tensor_name, array in arrays.items()}
    )


def load_weak_labels(file_bytes: bytes) -> WeakLabels:
    arrays = safetensors.numpy.load(file_bytes)
    manifest = _Manifest.model_validate_json(arrays.pop("index").tobytes())
    all_boxes = LiftedBoxes(**arrays)
    scans = {}
    view_offset = 0
    box_offset = 0
    for scan_name, view_count, box_count in manifest.scans:
        cameras = all_boxes.cameras[view_offset : view_offset + view_count]
        scans[scan_name] = replace(all_boxes[box_offset : box_offset + box_count], cameras=cameras)
        view_offset += view_count
        box_offset += box_count
    return WeakLabels(manifest.classes, scans, manifest.finished, manifest.frames)
