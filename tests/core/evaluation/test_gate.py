"""The hold-out split and the promotion gate."""

from dataclasses import replace

import numpy as np
import pytest

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.data.serialization import dump_scenes, load_scene_file
from coteach3d.core.data.split import split_scenes
from coteach3d.core.evaluation.gate import Ancestor, run_gate
from coteach3d.core.evaluation.gate_rules import evaluate_gate
from coteach3d.core.schemas.evaluation import ClassScore
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.simulation.solids import make_rotation_matrix
from support.models import load_starter_model

CLASS_NAMES = ["bed", "sofa", "toilet"]
MODEL = load_starter_model()
SCENE_SET, _ = load_scenes(simulate_scans(24, 5, CLASS_NAMES), CLASS_NAMES, MODEL.preprocessing)


def make_near_duplicate(scene, rng):
    """Return `scene` with its points shuffled, in a rotated and translated frame."""
    rotation = make_rotation_matrix(rng.uniform(0, 6)).T
    boxes = scene.boxes.copy()
    boxes[:, :3] = boxes[:, :3] @ rotation + (1, 2, 0)
    points = rng.permutation(scene.cloud.points @ rotation + (1, 2, 0)).astype(np.float32)
    return replace(scene, boxes=boxes, cloud=replace(scene.cloud, points=points))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("scan_count", [6, 24])
def test_split_covers_every_class_and_groups_near_duplicates(seed, scan_count):
    rng = np.random.default_rng(seed)
    scenes = [
        make_near_duplicate(scene, rng)
        for scene in SCENE_SET.scenes[:scan_count]
        for _ in range(1 + seed % 3)
    ]
    split = split_scenes(SceneSet(CLASS_NAMES, scenes), CLASS_NAMES, seed)
    assert min(split.check_set.count_boxes_per_class().values()) > 0
    assert min(split.train_set.count_boxes_per_class().values()) > 0
    assert not {scene.name for scene in split.train_set.scenes} & set(split.excluded_scan_names)
    assert len(split.train_set.scenes) + len(split.excluded_scan_names) == len(scenes)
    assert len(split.train_set.scenes) >= len(scenes) / 2


def test_split_separates_fixed_sensor_scans_with_moved_objects():
    scene = SCENE_SET.scenes[0].filter_boxes([0])
    scenes = [
        replace(scene, boxes=scene.boxes + np.float32([x, 0, 0, 0, 0, x / 100, 0]))
        for x in range(12)
    ]
    assert len(split_scenes(SceneSet(CLASS_NAMES, scenes), CLASS_NAMES, 0).check_set.scenes) == 3


def test_split_keeps_single_scan_class_in_train_set():
    split = split_scenes(SceneSet(CLASS_NAMES, SCENE_SET.scenes[:1]), CLASS_NAMES, 0)
    assert (len(split.train_set.scenes), split.check_set.scenes) == (1, [])


def test_gate_report_is_unchanged_by_check_set_serialization():
    stored_set = load_scene_file(dump_scenes(SCENE_SET, MODEL.preprocessing.points))
    model = MODEL.copy_without_classes(set(MODEL.class_names) - set(CLASS_NAMES))
    report = run_gate(model, SCENE_SET, [stored_set], [])
    assert report.passed
    assert report == run_gate(model, SCENE_SET, [SCENE_SET], [])


def test_gate_uses_check_set_only_for_its_labelled_classes():
    model = MODEL.copy_without_classes(set(MODEL.class_names) - set(CLASS_NAMES))
    parent = Ancestor(4, model.class_names, lambda: model, [SCENE_SET.select_classes(["bed"])])
    sofa_set = SceneSet(CLASS_NAMES, SCENE_SET.scenes[:2]).select_classes(["sofa"])
    report = run_gate(model, SCENE_SET, [sofa_set], [parent])
    outcomes = {name: result.outcome for name, result in report.classes.items()}
    assert outcomes == {"bed": "held", "sofa": "held", "toilet": "no evidence"}
    assert report.classes["sofa"].candidate.false == 0, "the parent's set has unlabelled sofas"
    assert not report.passed


def make_score(gt_count, ap, true_positives=None, false_positives=0):
    if true_positives is None:
        true_positives = round(gt_count * ap / 100)
    return ClassScore(
        boxes=gt_count,
        ap25=ap,
        ap50=0,
        found=true_positives,
        false=false_positives,
        precision=None,
        recall=100 * true_positives / gt_count,
    )


@pytest.mark.parametrize(
    ("baselines", "candidate_score", "expected_reason"),
    [
        ({1: make_score(4, 75)}, make_score(4, 62, 3), None),
        ({1: make_score(400, 75)}, make_score(400, 62), "AP fell from 75 to 62"),
        ({1: make_score(40, 80)}, make_score(40, 80, 15), "recall fell from 80 to 38"),
        (
            {1: make_score(40, 80)},
            make_score(40, 80, false_positives=32),
            "precision fell from 100 to 50",
        ),
        ({1: make_score(100, 80), 5: make_score(100, 68)}, make_score(100, 66), "since version 1"),
        ({}, make_score(3, 40, 0), None),
        ({}, make_score(3, 8, 0), "its AP is 8"),
        ({}, make_score(30, 60, 1), "finds 1 of 30"),
        ({}, make_score(10, 50, 5, 40), "40 false boxes"),
        ({}, None, "no evidence"),
    ],
)
def test_gate_thresholds_scale_with_box_count(baselines, candidate_score, expected_reason):
    train_scores = {} if baselines else {"a": make_score(9, 100)}
    report = evaluate_gate({"a": candidate_score}, {"a": baselines}, train_scores)
    assert report.passed == (expected_reason is None)
    assert expected_reason is None or expected_reason in " ".join(report.reasons)


def test_gate_rejects_new_class_with_zero_train_recall():
    report = evaluate_gate({"a": make_score(1, 100, 0)}, {}, {"a": make_score(9, 100, 0)})
    assert report.reasons == ["a: not learnt (it finds 0 of 9 boxes even in its training scans)"]


@pytest.mark.parametrize(("gt_count", "should_pass"), [(4, True), (40, False)])
def test_gate_rejects_low_ap_class_only_with_enough_boxes(gt_count, should_pass):
    scores = {"low_ap": make_score(gt_count, 5, gt_count // 4), "high_ap": make_score(4, 75)}
    train_scores = dict.fromkeys(scores, make_score(9, 100))
    assert evaluate_gate(scores, {}, train_scores).passed == should_pass


def test_gate_pools_small_regressions_across_classes():
    class_names = "abcdefghij"
    baseline_scores = {name: {1: make_score(10, 70)} for name in class_names}
    report = evaluate_gate(dict.fromkeys(class_names, make_score(10, 60)), baseline_scores, {})
    assert {result.outcome for result in report.classes.values()} == {"held"}
    assert report.reasons == ["the old classes together: AP fell from 70 to 60 since the parent"]
