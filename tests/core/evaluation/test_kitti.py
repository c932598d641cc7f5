import numpy as np
import pytest

from coteach3d.core.evaluation.kitti import DIFFICULTY_LEVELS, ScanComparison, compute_kitti_ap
from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets import kitti
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.io.labels.schema import Box, ScoredBox

IMAGE_FROM_SCAN = kitti.PROJECTION[:, :3] @ kitti.CAMERA_FROM_SCAN
EASY_INFO = kitti.KittiDifficultyInfo(0, 0, (0, 0, 50, 60))


def make_box(label="Car", x=15.0, y=0.0, score=None):
    fields = {"label": label, "center": (x, y, -1), "size": (4, 2, 1.5), "yaw": 0}
    return Box(**fields) if score is None else ScoredBox(**fields, score=score)


def make_scan(gt_boxes=(), detections=(), difficulty_info=EASY_INFO):
    difficulty_infos = [difficulty_info] * len(gt_boxes)
    return ScanComparison.from_boxes(gt_boxes, difficulty_infos, detections, IMAGE_FROM_SCAN)


def make_perfect_scans(scan_count=80, label="Car"):
    return [
        make_scan([make_box(label)], [make_box(label, score=0.2 + index / 1000)])
        for index in range(scan_count)
    ]


def compute_ap(scans, class_name="Car", level="easy"):
    return compute_kitti_ap(scans, class_name, DIFFICULTY_LEVELS[level])


@pytest.mark.parametrize(
    ("scan_count", "expected"), [(1, 0), (11, 25), (40, 97.5), (41, 100), (333, 100)]
)
def test_kitti_ap_reaches_100_only_above_40_boxes(scan_count, expected):
    assert compute_ap(make_perfect_scans(scan_count)) == pytest.approx(expected)


def test_kitti_ap_penalises_false_negatives_and_false_positives():
    perfect_scans = make_perfect_scans()
    false_negatives = [make_scan([make_box()])] * 80
    high_score_false_positives = [make_scan([], [make_box(score=0.9)])] * 80
    low_score_false_positives = [make_scan([], [make_box(score=0.1)])] * 80
    duplicates = [make_scan([make_box()], [make_box(score=0.9), make_box(score=0.9)])] * 80
    assert compute_ap(perfect_scans + false_negatives) == pytest.approx(50)
    assert compute_ap(perfect_scans + high_score_false_positives) == pytest.approx(50)
    assert compute_ap(perfect_scans + low_score_false_positives) == pytest.approx(100)
    assert compute_ap(duplicates) == pytest.approx(50)


def test_kitti_ap_is_none_without_ground_truth_and_zero_without_detections():
    assert compute_ap([make_scan([], [make_box(score=1)]), make_scan()]) is None
    assert compute_ap([make_scan([make_box()])]) == 0


@pytest.mark.parametrize(("class_name", "expected"), [("Car", 0), ("Truck", 0), ("Cyclist", 100)])
def test_kitti_ap_uses_per_class_iou_threshold(class_name, expected):
    scan = make_scan([make_box(class_name)], [make_box(class_name, x=16, score=1)])  # IoU 0.6
    assert compute_ap([scan] * 80, class_name) == expected


@pytest.mark.parametrize(
    ("predicted_class", "gt_class", "expected"),
    [("Car", "Van", 100), ("Van", "Car", 50), ("Pedestrian", "Person_sitting", 100)],
)
def test_kitti_ap_ignores_similar_classes_asymmetrically(predicted_class, gt_class, expected):
    misclassified_scan = make_scan([make_box(gt_class)], [make_box(predicted_class, score=0.9)])
    scans = make_perfect_scans(label=predicted_class) + [misclassified_scan] * 80
    assert compute_ap(scans, predicted_class) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("difficulty_info", "first_counted_level"),
    [
        (EASY_INFO._replace(xyxy=(0, 0, 50, 40)), "moderate"),
        (EASY_INFO._replace(occlusion=1), "moderate"),
        (EASY_INFO._replace(truncation=0.31), "hard"),
        (EASY_INFO._replace(occlusion=2), "hard"),
        (EASY_INFO._replace(occlusion=3), None),
    ],
)
def test_kitti_ap_ignores_boxes_above_difficulty_level(difficulty_info, first_counted_level):
    perfect_scans = make_perfect_scans()
    undetected_scans = [make_scan([make_box()], [], difficulty_info)] * 80
    detected_scans = [make_scan([make_box()], [make_box(score=0.9)], difficulty_info)] * 80
    is_counted = False
    for level in DIFFICULTY_LEVELS:
        is_counted |= level == first_counted_level
        expected = 50 if is_counted else 100
        assert compute_ap(perfect_scans + undetected_scans, level=level) == pytest.approx(expected)
        assert compute_ap(perfect_scans + detected_scans, level=level) == pytest.approx(100)


def test_kitti_ap_ignores_detections_below_min_height():
    distant_scan = make_scan([], [make_box(x=35, score=0.9)])  # about 32 pixels high
    scans = make_perfect_scans() + [distant_scan] * 80
    ap_by_level = [compute_ap(scans, level=level) for level in DIFFICULTY_LEVELS]
    assert ap_by_level == pytest.approx([100, 50, 50])


def test_projected_heights_match_kitti_2d_boxes(real_data_directory):
    members = list_directory_members(real_data_directory / "kitti")
    members_by_path = {str(member.path): member for member in members}
    height_ratios = []
    for scan in read_dataset(members):
        difficulty_infos = kitti.read_difficulty_info(members_by_path[scan.name])
        calibration_member = members_by_path[scan.name.replace("label_2", "calib")]
        projection = kitti.read_projection_matrix(calibration_member)
        detections = [ScoredBox(**gt_box.model_dump(), score=1) for gt_box in scan.boxes]
        comparison = ScanComparison.from_boxes(scan.boxes, difficulty_infos, detections, projection)
        height_ratios += [
            height / (info.xyxy[3] - info.xyxy[1])
            for height, info in zip(comparison.heights, difficulty_infos, strict=True)
        ]
    assert len(height_ratios) == 27
    np.testing.assert_allclose(height_ratios, 1, atol=0.06)
