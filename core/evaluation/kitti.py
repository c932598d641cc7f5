"""KITTI 3D average precision (R40): three difficulty levels and per-class IoU thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray

from coteach3d.core import ops
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.projection import project_boxes_to_2d
from coteach3d.core.io.datasets.kitti import IMAGE_SIZE, KittiDifficultyInfo
from coteach3d.core.io.labels.schema import Box, ScoredBox, boxes_to_array, get_class_key

RECALL_POSITION_COUNT = 40
CLASS_IOU_THRESHOLDS = {"car": 0.7, "van": 0.7, "truck": 0.7, "pedestrian": 0.5, "cyclist": 0.5}
# A detection of the key's class on an object of the value's class is not a false positive.
IGNORED_SIMILAR_CLASSES = {"car": "van", "pedestrian": "person_sitting"}


@dataclass(frozen=True, slots=True)
class DifficultyLevel:
    min_height: float  # pixels
    max_occlusion: int
    max_truncation: float

    def includes_box(self, difficulty_info: KittiDifficultyInfo) -> bool:
        return (
            difficulty_info.xyxy[3] - difficulty_info.xyxy[1] > self.min_height
            and difficulty_info.occlusion <= self.max_occlusion
            and difficulty_info.truncation <= self.max_truncation
        )


DIFFICULTY_LEVELS = {
    "easy": DifficultyLevel(40, 0, 0.15),
    "moderate": DifficultyLevel(25, 1, 0.3),
    "hard": DifficultyLevel(25, 2, 0.5),
}


def _get_class_keys(boxes: Sequence[Box]) -> ndarray:
    return np.array([get_class_key(box.label) for box in boxes], object)


@dataclass(frozen=True, slots=True)
class ScanComparison:
    """One scan's M ground-truth boxes and K detections."""

    gt_class_keys: ndarray  # [M] class keys
    difficulty_infos: Sequence[KittiDifficultyInfo]  # [M]
    detection_class_keys: ndarray  # [K] class keys
    scores: ndarray  # [K]
    heights: ndarray  # [K] pixels
    iou: ndarray  # [M, K]

    @classmethod
    def from_boxes(
        cls,
        gt_boxes: Sequence[Box],
        difficulty_infos: Sequence[KittiDifficultyInfo],
        detections: Sequence[ScoredBox],
        image_from_scan: ndarray,
    ) -> "ScanComparison":
        """Compare `detections` with `gt_boxes`. `image_from_scan` is the [3, 4] projection."""
        detection_array = boxes_to_array(detections)
        iou = ops.box_iou(
            Boxes.unpack(torch.from_numpy(boxes_to_array(gt_boxes))[None]),
            Boxes.unpack(torch.from_numpy(detection_array)[None]),
        )
        _, top, _, bottom = project_boxes_to_2d(detection_array, image_from_scan, IMAGE_SIZE).T
        return cls(
            gt_class_keys=_get_class_keys(gt_boxes),
            difficulty_infos=difficulty_infos,
            detection_class_keys=_get_class_keys(detections),
            scores=np.array([box.score for box in detections]),
            heights=bottom - top,
            iou=iou[0].numpy(),
        )


class _ScanMatcher:
    """Match one scan for one class and level. Ignored boxes are matched but not counted."""

    def __init__(self, scan: ScanComparison, class_key: str, level: DifficultyLevel) -> None:
        class_mask = scan.gt_class_keys == class_key
        level_mask = np.array([level.includes_box(info) for info in scan.difficulty_infos], bool)
        min_height_mask = scan.heights >= level.min_height
        gt_mask = class_mask | (scan.gt_class_keys == IGNORED_SIMILAR_CLASSES.get(class_key))
        detection_mask = (scan.detection_class_keys == class_key) | ~min_height_mask
        self.counted_gt_mask = (class_mask & level_mask)[gt_mask]
        self._counted_detection_mask = min_height_mask[detection_mask]
        self._scores = scan.scores[detection_mask]
        iou = scan.iou[gt_mask][:, detection_mask]
        self._iou = iou * (iou > CLASS_IOU_THRESHOLDS[class_key])

    def _match_greedily(self, priorities: ndarray, unmatched_mask: ndarray) -> list[ndarray]:
        """Match ground-truth boxes in order by `priorities` [M, K], for T score thresholds.

        Updates `unmatched_mask` [T, K] in place. For each box that overlaps a detection, returns
        [T] scores of its true positive, or NaN.
        """
        matched_scores = []
        threshold_indices = np.arange(len(unmatched_mask))
        for is_counted, iou, priority in zip(
            self.counted_gt_mask, self._iou, priorities, strict=True
        ):
            if iou.any():
                candidate_mask = unmatched_mask & (iou > 0)
                best_indices = np.where(candidate_mask, priority, -np.inf).argmax(1)
                has_match = candidate_mask.any(1)
                unmatched_mask[threshold_indices, best_indices] &= ~has_match
                is_true_positive = (
                    has_match & is_counted & self._counted_detection_mask[best_indices]
                )
                matched_scores.append(
                    np.where(is_true_positive, self._scores[best_indices], np.nan)
                )
        return matched_scores

    def get_true_positive_scores(self) -> list[float]:
        priorities = np.broadcast_to(self._scores, self._iou.shape)
        matched_scores = self._match_greedily(priorities, np.ones((1, len(self._scores)), bool))
        return [float(score) for (score,) in matched_scores if not np.isnan(score)]

    def count_positives(self, thresholds: ndarray) -> ndarray:
        """Return [2, T]: the true and false positive counts at the score `thresholds` [T]."""
        unmatched_mask = self._scores >= thresholds[:, None]
        priorities = self._iou * self._counted_detection_mask
        matched_scores = self._match_greedily(priorities, unmatched_mask)
        true_positives = np.isfinite([np.full(len(thresholds), np.nan), *matched_scores]).sum(0)
        false_positives = (unmatched_mask & self._counted_detection_mask).sum(1)
        return np.stack([true_positives, false_positives])


def _select_score_thresholds(true_positive_scores: Sequence[float], gt_count: int) -> ndarray:
    """Return the scores at which recall is nearest to each recall position."""
    thresholds: list[float] = []
    for match_count, score in enumerate(sorted(true_positive_scores, reverse=True), 1):
        target_recall = len(thresholds) / RECALL_POSITION_COUNT
        if (
            match_count == len(true_positive_scores)
            or (match_count + 1) / gt_count - target_recall
            >= target_recall - match_count / gt_count
        ):
            thresholds.append(score)
    return np.array(thresholds)


def compute_kitti_ap(
    scans: Sequence[ScanComparison], class_name: str, level: DifficultyLevel
) -> float | None:
    """Return the AP of `class_name` in percent, or None if `level` has no ground-truth box.

    With n <= 40 ground-truth boxes, the maximum is 100 (n - 1) / 40.
    """
    matchers = [_ScanMatcher(scan, get_class_key(class_name), level) for scan in scans]
    if not (gt_count := sum(int(matcher.counted_gt_mask.sum()) for matcher in matchers)):
        return None
    scores = [score for matcher in matchers for score in matcher.get_true_positive_scores()]
    thresholds = _select_score_thresholds(scores, gt_count)
    true_positives, false_positives = np.sum(
        [matcher.count_positives(thresholds) for matcher in matchers], axis=0
    )
    precision = true_positives / (true_positives + false_positives).clip(1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(100 * envelope[1 : 1 + RECALL_POSITION_COUNT].sum() / RECALL_POSITION_COUNT)
