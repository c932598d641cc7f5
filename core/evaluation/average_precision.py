"""Average precision (AP) by VoteNet's protocol, and precision and recall at /detect's defaults."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from coteach3d.core import ops
from coteach3d.core.data.scenes import Scene
from coteach3d.core.evaluation.matching_2d import compute_iou_per_view
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.class_labels import NO_CLASS
from coteach3d.core.inference.tile_merging import RawDetections
from coteach3d.core.schemas.detection import DEFAULT_MIN_SCORE
from coteach3d.core.schemas.evaluation import ClassScore, EvaluationReport

IOU_THRESHOLDS = (0.25, 0.5)
MIN_EVALUATED_SCORE = 1e-4


class _MatchResults(NamedTuple):
    """E (box, class) pairs, matched to ground truth at T IoU thresholds."""

    label: ndarray  # [E]
    score: ndarray  # [E]
    is_true_positive: ndarray  # [E, T] bool
    is_reported: ndarray  # [E] bool: whether /detect returns the pair
    is_reported_true_positive: ndarray  # [E] bool, when only reported pairs are matched


def compute_average_precision(is_true_positive: ndarray, gt_count: int) -> float:
    """Return AP in percent. `is_true_positive` has one flag per detection, by descending score."""
    precision = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(100 * envelope[is_true_positive].sum() / gt_count)


def _mark_first_matches(gt_indices: ndarray, match_mask: ndarray) -> ndarray:
    """Return an [E] mask of the first entry in `match_mask` for each value of `gt_indices`."""
    first_match_mask = np.zeros(len(match_mask), bool)
    match_indices = np.flatnonzero(match_mask)
    _, first_indices = np.unique(gt_indices[match_indices], return_index=True)
    first_match_mask[match_indices[first_indices]] = True
    return first_match_mask


def _compute_gt_overlaps(
    detections: RawDetections, scene: Scene
) -> Iterable[tuple[RawDetections, ndarray, ndarray]]:
    """Return (detections, [K, M] IoU, [M] labels): once for 3D boxes, or per view for 2D boxes."""
    if scene.cameras is not None:
        return compute_iou_per_view(detections, scene)
    boxes = Boxes.unpack(torch.from_numpy(detections.boxes)[None])
    gt_boxes = Boxes.unpack(torch.from_numpy(scene.boxes)[None])
    return [(detections, ops.box_iou(boxes, gt_boxes)[0].numpy(), scene.labels)]


def _match_detections(
    class_indices: ndarray, detections: RawDetections, iou: ndarray, gt_labels: ndarray
) -> _MatchResults:
    """Match every (box, class) pair to ground truth, by descending score. `iou` is [K, M].

    A pair matches only the box of its class with the highest IoU, even if that is already matched.
    """
    box_indices, columns = np.nonzero(
        (detections.scores > MIN_EVALUATED_SCORE) & (class_indices != NO_CLASS)
    )
    order = np.argsort(-detections.scores[box_indices, columns], kind="stable")
    box_indices = box_indices[order]
    columns = columns[order]
    labels = class_indices[columns]
    scores = detections.scores[box_indices, columns]
    # The column of zeros keeps max and argmax defined for a scene without ground truth.
    class_iou = np.c_[np.zeros(len(labels)), iou[box_indices] * (labels[:, None] == gt_labels)]
    best_iou = class_iou.max(1)
    gt_indices = class_iou.argmax(1)
    is_true_positive = np.stack(
        [_mark_first_matches(gt_indices, best_iou > threshold) for threshold in IOU_THRESHOLDS],
        axis=1,
    )
    is_top_class = detections.scores.argmax(1)[box_indices] == columns
    is_reported = (scores >= DEFAULT_MIN_SCORE) & is_top_class
    is_reported_true_positive = _mark_first_matches(
        gt_indices, is_reported & (best_iou > IOU_THRESHOLDS[0])
    )
    return _MatchResults(labels, scores, is_true_positive, is_reported, is_reported_true_positive)


class APAccumulator:
    """Accumulate match results scene by scene, without keeping boxes or points."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = class_names
        self._gt_counts = np.zeros(len(class_names), np.int64)
        self._results: list[_MatchResults] = []

    def add_scene(self, detections: RawDetections, class_indices: ndarray, scene: Scene) -> None:
        """`class_indices` maps each score column to one of `class_names`, or NO_CLASS to skip."""
        self._gt_counts += np.bincount(scene.labels, minlength=len(self._class_names))
        self._results += [
            _match_detections(class_indices, *overlaps)
            for overlaps in _compute_gt_overlaps(detections, scene)
        ]

    def compute_report(self) -> EvaluationReport:
        if not self._results:
            return EvaluationReport(
                scans=0, classes={}, map25=0, map50=0, not_scored=list(self._class_names)
            )
        columns = [np.concatenate(column) for column in zip(*self._results, strict=True)]
        order = np.argsort(-_MatchResults(*columns).score, kind="stable")
        results = _MatchResults(*(column[order] for column in columns))
        class_scores = {}
        for label in np.flatnonzero(self._gt_counts).tolist():
            gt_count = int(self._gt_counts[label])
            class_mask = results.label == label
            ap25, ap50 = (
                compute_average_precision(flags, gt_count)
                for flags in results.is_true_positive[class_mask].T
            )
            true_positive_count = int(results.is_reported_true_positive[class_mask].sum())
            reported_count = int(results.is_reported[class_mask].sum())
            class_scores[self._class_names[label]] = ClassScore(
                boxes=gt_count,
                ap25=ap25,
                ap50=ap50,
                found=true_positive_count,
                false=reported_count - true_positive_count,
                precision=100 * true_positive_count / reported_count if reported_count else None,
                recall=100 * true_positive_count / gt_count,
            )
        return EvaluationReport(
            scans=len(self._results),
            classes=class_scores,
            map25=sum(score.ap25 for score in class_scores.values()) / max(1, len(class_scores)),
            map50=sum(score.ap50 for score in class_scores.values()) / max(1, len(class_scores)),
            not_scored=[name for name in self._class_names if name not in class_scores],
        )
