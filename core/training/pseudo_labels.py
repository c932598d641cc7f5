"""Pseudo labels: teacher predictions for old classes that a training scan has no labels for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coteach3d.core import ops
from coteach3d.core.detectors.protocol import ClassInfo, Proposals
from coteach3d.core.geometry.boxes import LabelledBoxes
from coteach3d.core.inference.postprocessing import MIN_POINTS_IN_BOX
from coteach3d.core.training.config import CalibrationMode, PseudoLabelConfig

CALIBRATION_SIGNS: dict[CalibrationMode, int] = {"paper": 1, "inverse": -1, "off": 0}


def compute_calibration_shift(classes: Sequence[ClassInfo], calibration: CalibrationMode) -> Tensor:
    """Return Eq. 2 as a [C] logit shift, from the box counts of `classes`."""
    box_counts = torch.tensor([class_info.count for class_info in classes])
    return CALIBRATION_SIGNS[calibration] * box_counts.log()


def select_pseudo_labels(
    teacher_proposals: Sequence[Proposals],
    points: Tensor,
    unlabelled_class_mask: Tensor,
    config: PseudoLabelConfig,
) -> LabelledBoxes:
    """Threshold each teacher's proposals, then run NMS over their union (inner part of Eq. 1).

    `points` is [B, N, 3] in metres. `unlabelled_class_mask` [B, C] marks the classes that need
    pseudo labels in each cloud.
    """
    confident_boxes = [
        LabelledBoxes(proposals.boxes, proposals.label).apply_mask(
            (proposals.objectness > config.objectness)
            & (proposals.class_probability.amax(-1) > config.class_probability)
            & unlabelled_class_mask.gather(1, proposals.label)
        )
        for proposals in teacher_proposals
    ]
    candidates = LabelledBoxes.concatenate(confident_boxes)
    nonempty_mask = ops.has_min_points(points, candidates.boxes, MIN_POINTS_IN_BOX)
    teacher_scores = [
        proposals.objectness * proposals.class_probability.amax(-1)
        for proposals in teacher_proposals
    ]
    scores = torch.cat(teacher_scores, 1)
    overlap_mask = ops.box_iou(candidates.boxes, candidates.boxes) > config.nms_iou
    keep_mask = ops.nms(overlap_mask, scores, candidates.valid_mask & nonempty_mask)
    return candidates.apply_mask(keep_mask)


def suppress_by_ground_truth(
    pseudo_boxes: LabelledBoxes, gt_boxes: LabelledBoxes, iou_threshold: float
) -> LabelledBoxes:
    """Mask `pseudo_boxes` that overlap `gt_boxes` above `iou_threshold` (outer part of Eq. 1).

    Unlike NMS over both sets, this never removes a ground-truth box.
    """
    iou = ops.box_iou(pseudo_boxes.boxes, gt_boxes.boxes)
    overlap_mask = (iou > iou_threshold) & gt_boxes.valid_mask[:, None]
    return pseudo_boxes.apply_mask(~overlap_mask.any(-1))
