import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from coteach3d.core.evaluation.average_precision import APAccumulator
from coteach3d.core.geometry.boxes import LabelledBoxes
from coteach3d.core.inference.tile_merging import RawDetections
from support.boxes import (
    make_labelled_boxes,
    make_random_boxes,
    make_scene_from_boxes,
    make_unit_cubes,
    swap_box_axes,
)


def make_detections(boxes, labels, scores):
    return RawDetections(boxes.pack().numpy(), (one_hot(labels, 3) * scores[:, None]).numpy())


def make_cube_detections(*rows):
    """Build unit cube detections from `rows` of (x, label, score)."""
    xs, labels, scores = zip(*rows, strict=True) if rows else ((), (), ())
    return make_detections(
        make_unit_cubes(*xs), torch.tensor(labels, dtype=torch.int64), torch.tensor(scores)
    )


def compute_report(*scans):
    """Evaluate `scans` of (detections, ground-truth boxes)."""
    accumulator = APAccumulator(["a", "b", "c"])
    for detections, gt_boxes in scans:
        accumulator.add_scene(detections, np.arange(3), make_scene_from_boxes(gt_boxes))
    return accumulator.compute_report()


def test_ap_is_100_for_ground_truth_boxes():
    gt_by_scan = [LabelledBoxes(make_random_boxes(12), torch.randint(3, (12,))) for _ in range(20)]
    scans = [
        (make_detections(swap_box_axes(gt.boxes), gt.label, torch.rand(12)), gt)
        for gt in gt_by_scan
    ]
    report = compute_report(*scans)
    assert (report.map25, report.map50) == (100, 100)


def test_ap_is_area_under_precision_envelope():
    # By descending score: TP, FP, FP, TP, TP. The fourth ground-truth box is a false negative.
    first_scan = (
        make_cube_detections((0, 0, 0.9), (50, 0, 0.7), (10, 0, 0.5)),
        make_labelled_boxes(make_unit_cubes(0, 10), 0, 0),
    )
    second_scan = (
        make_cube_detections((50, 0, 0.8), (0, 0, 0.6)),
        make_labelled_boxes(make_unit_cubes(0, 20), 0, 0),
    )
    assert compute_report(first_scan, second_scan).map25 == pytest.approx(100 * (1 + 0.6 + 0.6) / 4)


def test_matching_uses_only_highest_iou_box():
    detections = make_cube_detections((0, 0, 0.9), (0.1, 0, 0.8))
    gt_boxes = make_labelled_boxes(make_unit_cubes(0, 0.3), 0, 0)
    assert compute_report((detections, gt_boxes)).map25 == 50


def test_ap_is_computed_per_threshold_and_class():
    detections = make_cube_detections((0.5, 0, 0.9), (5, 0, 0.1), (9, 2, 0.9))
    report = compute_report((detections, make_labelled_boxes(make_unit_cubes(0, 5), 0, 1)))
    assert (report.classes["a"].ap25, report.classes["a"].ap50) == (100, 0)
    assert (report.classes["b"].ap25, report.map25, report.not_scored) == (0, 50, ["c"])


def test_ap_includes_scans_without_boxes_or_detections():
    report = compute_report(
        (make_cube_detections((0, 0, 0.9)), make_labelled_boxes(make_unit_cubes())),
        (make_cube_detections(), make_labelled_boxes(make_unit_cubes(0), 0)),
        (make_cube_detections((0, 0, 0.5)), make_labelled_boxes(make_unit_cubes(0), 0)),
    )
    assert report.map25 == 25


def test_ap_uses_all_classes_and_recall_only_top_class():
    class_scores = np.array([[0.6, 0.55, 0]], np.float32)
    detections = RawDetections(make_unit_cubes(0).pack().numpy(), class_scores)
    scores = compute_report((detections, make_labelled_boxes(make_unit_cubes(0, 0), 0, 1))).classes
    assert [(scores[name].ap25, scores[name].found) for name in "ab"] == [(100, 1), (100, 0)]


def test_precision_and_recall_use_default_score_threshold():
    detections = make_cube_detections((0, 0, 0.9), (0.1, 0, 0.8), (50, 0, 0.6), (5, 0, 0.4))
    gt_boxes = make_labelled_boxes(make_unit_cubes(0, 5), 0, 0)
    score = compute_report((detections, gt_boxes)).classes["a"]
    assert (score.found, score.false, score.recall) == (1, 2, 50)
    assert score.precision == pytest.approx(100 / 3)
