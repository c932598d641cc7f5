"""Filter a dataset's lifted boxes into labels, by 2D score, refiner presence and 3D NMS."""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from coteach3d.core import ops
from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.training.config import WeakSupervisionConfig
from coteach3d.core.weak_labels.labels import PROVIDED_BOX_SCORE, LiftedBoxes, WeakLabels

# A class's reference score is the mean of its top k scores, with k this fraction of the views.
TOP_SCORE_FRACTION = 0.03
MIN_CLASS_PEAK_SCORE = 0.06  # a class with a lower maximum score counts as not detected
SAME_OBJECT_OVERLAP = 0.35  # intersection over the smaller box's volume


def _compute_score_thresholds(weak_labels: WeakLabels, score_fraction: float) -> ndarray:
    """Return [C] thresholds: `score_fraction` times each class's reference score.

    They are per class because the image model's score range depends on the class name.
    """
    scans = weak_labels.scans.values()
    labels = np.concatenate([lifted_boxes.label for lifted_boxes in scans])
    scores = np.concatenate([lifted_boxes.score for lifted_boxes in scans])
    view_count = sum(len(lifted_boxes.cameras) for lifted_boxes in scans)
    top_k = max(1, round(TOP_SCORE_FRACTION * view_count))
    thresholds = np.full(len(weak_labels.class_names), PROVIDED_BOX_SCORE)
    for label in range(len(thresholds)):
        top_scores = np.sort(scores[(labels == label) & (scores != PROVIDED_BOX_SCORE)])[-top_k:]
        if len(top_scores) and top_scores[-1] >= MIN_CLASS_PEAK_SCORE:
            thresholds[label] = score_fraction * top_scores.mean()
    return thresholds


def _suppress_duplicates(
    lifted_boxes: LiftedBoxes, candidate_mask: ndarray, confidences: ndarray
) -> ndarray:
    """Return the [S] keep mask of per-class NMS over `candidate_mask`.

    Duplicates come from several views of an object, and from several 2D boxes on its parts.
    """
    if not candidate_mask.any():
        return candidate_mask
    # Centring preserves float32 precision for scans far from the origin.
    centred_boxes = lifted_boxes.box - np.r_[lifted_boxes.box[0, :3], np.zeros(4)]
    boxes = Boxes.unpack(torch.from_numpy(centred_boxes).float()[None])
    volumes = centred_boxes[:, 3:6].prod(1)
    iou = ops.box_iou(boxes, boxes)[0].numpy()
    intersections = iou / (1 + iou) * np.add.outer(volumes, volumes)
    overlaps = intersections / np.minimum.outer(volumes, volumes)
    same_class_mask = np.equal.outer(lifted_boxes.label, lifted_boxes.label)
    overlap_mask = (overlaps > SAME_OBJECT_OVERLAP) & same_class_mask
    priorities = (confidences * lifted_boxes.coarse[:, 3:6].prod(1) ** (1 / 6)).astype(np.float32)
    inputs = (torch.from_numpy(array)[None] for array in (overlap_mask, priorities, candidate_mask))
    return ops.nms(*inputs)[0].numpy()


def _filter_scan_boxes(
    lifted_boxes: LiftedBoxes, score_thresholds: ndarray, config: WeakSupervisionConfig
) -> LiftedBoxes:
    """Drop the boxes below `score_thresholds` [C], and set `kept` for the remainder."""
    boxes = lifted_boxes[lifted_boxes.score >= score_thresholds[lifted_boxes.label]]
    if not config.refine:
        boxes = replace(boxes, box=boxes.coarse, presence=np.ones_like(boxes.presence))
    confidences = boxes.presence * boxes.score.clip(max=1)
    keep_mask = _suppress_duplicates(boxes, boxes.presence >= config.presence, confidences)
    return replace(boxes, kept=keep_mask)


def filter_pseudo_labels(weak_labels: WeakLabels, config: WeakSupervisionConfig) -> WeakLabels:
    """Return `weak_labels`, filtered and finished. Raises BadInputError if a class has no box."""
    score_thresholds = _compute_score_thresholds(weak_labels, config.score)
    scans = {
        scan_name: _filter_scan_boxes(lifted_boxes, score_thresholds, config)
        for scan_name, lifted_boxes in weak_labels.scans.items()
    }
    filtered_labels = replace(weak_labels, scans=scans, finished=True)
    box_counts = filtered_labels.count_boxes_per_class()
    if classes_without_2d_boxes := [
        repr(class_name) for class_name, counts in box_counts.items() if not any(counts.values())
    ]:
        raise BadInputError(
            f"class {', '.join(classes_without_2d_boxes)} is never found: "
            "none of its 2D boxes, provided or detected by the image model, "
            "contains a cluster of points",
            remedy="Use the object's common English name, or provide `boxes_2d` in pixels; "
            "and check the calibration.",
        )
    if classes_without_3d_boxes := [
        repr(class_name) for class_name, counts in box_counts.items() if not counts["boxes_3d"]
    ]:
        raise BadInputError(
            f"no 3D box of class {', '.join(classes_without_3d_boxes)} reaches "
            f"the refiner's presence threshold, {config.presence}",
            remedy="Check the calibration, or lower `weak.presence` in `settings`.",
        )
    return filtered_labels
