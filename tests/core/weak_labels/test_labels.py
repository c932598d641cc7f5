"""Lifting 2D boxes to 3D labels, storing those labels, and training on them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from coteach3d.core import ops
from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.serialization import dump_scenes, load_scene_file
from coteach3d.core.errors import BadInputError, UnavailableError
from coteach3d.core.evaluation.average_precision import APAccumulator
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.tile_merging import RawDetections
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.io.labels.views import Box2D, View
from coteach3d.core.io.types import Scan
from coteach3d.core.starter.refiner import load_refiner
from coteach3d.core.training.config import WEAK_DISTILLATION, TrainingConfig, WeakSupervisionConfig
from coteach3d.core.training.trainer import Trainer
from coteach3d.core.weak_labels import train_set
from coteach3d.core.weak_labels.coarse_boxes import NOISE_LABEL, fit_box, run_dbscan
from coteach3d.core.weak_labels.detector_2d import Teacher2D
from coteach3d.core.weak_labels.filtering import filter_pseudo_labels
from coteach3d.core.weak_labels.image_model import ImageModel
from coteach3d.core.weak_labels.labels import WeakLabels, dump_weak_labels, load_weak_labels
from coteach3d.core.weak_labels.lifting import lift_boxes_to_3d
from support.models import has_same_weights, load_starter_model
from support.rooms import make_rotation
from support.views import simulate_piano_views

CLASS_NAMES = ["piano"]
SCAN_COUNT = 10
get_parent = cache(load_starter_model)


def make_scan_with_view(rgbd_frame):
    view = View(None, rgbd_frame.camera, rgbd_frame.boxes_2d)
    return replace(rgbd_frame.labelled_scan, views=[view])


def generate_weak_labels(scans, class_names=CLASS_NAMES):
    config = WeakSupervisionConfig()
    teacher = Teacher2D(class_names, [], config, image_model=None)
    refiner = load_refiner(get_parent())
    boxes_by_scan = {
        scan.name: lift_boxes_to_3d(scan, teacher, refiner, get_parent().preprocessing)
        for scan in scans
    }
    return filter_pseudo_labels(WeakLabels(class_names, boxes_by_scan, finished=False), config)


def load_weak_train_set(weak_labels, scans):
    trainable_scans = train_set.filter_trainable_scans(weak_labels, scans)
    return load_scenes(trainable_scans, CLASS_NAMES, get_parent().preprocessing)


def compute_max_iou(*box_arrays):
    boxes = (Boxes.unpack(torch.tensor(array).float()[None]) for array in box_arrays)
    return ops.box_iou(*boxes)[0].numpy().max()


def get_gt_boxes(scan):
    return boxes_to_array([box for box in scan.boxes if box.label == "piano"])


@pytest.fixture(scope="module")
def scans():
    return [make_scan_with_view(rgbd_frame) for rgbd_frame in simulate_piano_views(SCAN_COUNT)]


@pytest.fixture(scope="module")
def weak_labels(scans):
    return generate_weak_labels(scans)


def test_dbscan_connects_neighbours_and_labels_outliers_as_noise():
    line = np.c_[np.arange(20) * 0.1, np.zeros((20, 2))]
    labels = run_dbscan(np.r_[line, line + 1, [[9, 9, 9]]], radius=0.25, min_neighbours=4)
    assert len(set(labels[:20])) == len(set(labels[20:40])) == 1
    assert NOISE_LABEL == labels[40] != labels[0] != labels[20] != NOISE_LABEL


def test_fit_box_aligns_with_principal_axes():
    grid = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, 6)] * 3), -1).reshape(-1, 3)
    xyz = (grid * (2, 1, 0.5)) @ Frame().yaw_to_rotation(0.4).T + (3, 2, 1)
    assert np.allclose(fit_box(xyz, 0.01), (3, 2, 1, 2, 1, 0.5, 0.4))


def test_refiner_improves_iou_on_unseen_class(scans, weak_labels):
    pairs = [(weak_labels.scans[scan.name], get_gt_boxes(scan)) for scan in scans]
    coarse_iou = np.mean([compute_max_iou(boxes.coarse, gt_boxes) for boxes, gt_boxes in pairs])
    refined_iou = np.mean([compute_max_iou(boxes.box, gt_boxes) for boxes, gt_boxes in pairs])
    assert coarse_iou > 0.2
    assert refined_iou > coarse_iou + 0.05


def test_lifting_is_equivariant_to_unit_up_axis_and_offset(scans, weak_labels):
    scan = scans[0]
    frame = Frame("mm", "y")
    offset = np.array([4e5, 5e6, 20])
    scan_from_canonical = np.linalg.inv(frame.get_canonical_transform())
    camera = scan.views[0].camera.shift_origin(-offset).apply_linear_transform(scan_from_canonical)
    transformed_scan = replace(
        scan,
        scan=Scan((scan.scan.xyz + offset) @ scan_from_canonical.T),
        frame=frame,
        views=[replace(scan.views[0], camera=camera)],
    )
    labelled_scan = generate_weak_labels([transformed_scan]).apply_to_scan(transformed_scan)
    boxes = frame.boxes_to_canonical(boxes_to_array(labelled_scan.boxes))
    expected_boxes = boxes_to_array(weak_labels.apply_to_scan(scan).boxes)
    assert compute_max_iou(boxes - np.r_[offset, np.zeros(4)], expected_boxes) > 0.95


def test_filtering_keeps_one_box_per_object_across_views(scans, weak_labels):
    scan = scans[0]
    (view,) = scan.views
    left, top, right, bottom = next(box.xyxy for box in view.boxes if box.label == "piano")
    partial_box = Box2D(label="piano", xyxy=(left, top, (left + 2 * right) / 3, bottom))
    multi_view_scan = replace(scan, views=[view, view, replace(view, boxes=[partial_box])])
    multi_view_boxes = generate_weak_labels([multi_view_scan]).scans[scan.name]
    single_view_boxes = weak_labels.scans[scan.name]
    assert len(multi_view_boxes.kept) == 2 * len(single_view_boxes.kept) + 1
    assert multi_view_boxes.kept.sum() == single_view_boxes.kept.sum()


def test_filtering_rejects_class_without_2d_boxes(scans):
    with pytest.raises(BadInputError, match="class 'harp' is never found"):
        generate_weak_labels(scans[:1], ["piano", "harp"])


def test_weak_labels_round_trip_through_serialization(weak_labels):
    loaded_labels = load_weak_labels(dump_weak_labels(weak_labels))
    assert loaded_labels.class_names == CLASS_NAMES
    assert loaded_labels.finished is True
    assert list(loaded_labels.scans) == list(weak_labels.scans)
    for scan_name, boxes in weak_labels.scans.items():
        for field_name in boxes.__slots__:
            assert np.array_equal(
                getattr(boxes, field_name), getattr(loaded_labels.scans[scan_name], field_name)
            )


def test_weak_labels_apply_in_the_stored_frame_instead_of_a_new_estimate(scans, weak_labels):
    scan = scans[0]
    stored_frame = Frame("mm", "y", tuple(map(tuple, make_rotation("x", 9).tolist())))
    stored_labels = replace(weak_labels, frames={scan.name: stored_frame})
    reread_scan = replace(scan, frame=Frame("ft", estimated=("unit", "up")))
    labelled_scan = load_weak_labels(dump_weak_labels(stored_labels)).apply_to_scan(reread_scan)
    assert labelled_scan.frame == stored_frame
    np.testing.assert_allclose(
        stored_frame.boxes_to_canonical(boxes_to_array(labelled_scan.boxes))[:, :6],
        boxes_to_array(weak_labels.apply_to_scan(scan).boxes)[:, :6],
        atol=1e-5,
    )


def test_stored_2d_check_set_scores_projected_boxes(scans, weak_labels):
    gt_set, _ = load_scenes(scans, CLASS_NAMES, get_parent().preprocessing)
    check_set = load_scene_file(
        dump_scenes(train_set.build_2d_check_set(weak_labels, gt_set), 4096)
    )

    def compute_ap50(scale):
        accumulator = APAccumulator(CLASS_NAMES)
        for check_scene, gt_scene in zip(check_set.scenes, gt_set.scenes, strict=True):
            boxes = gt_scene.boxes * np.float32([1, 1, 1, scale, scale, scale, 1])
            detections = RawDetections(boxes, np.ones((len(boxes), 1), np.float32))
            accumulator.add_scene(detections, np.array([0]), check_scene)
        return accumulator.compute_report().classes["piano"].ap50

    assert compute_ap50(1) > 80
    assert compute_ap50(0.5) < 20


@pytest.mark.parametrize("method", ["branch", "sdcot++"])
def test_feature_transfer_adds_loss_and_resumes_exactly(scans, weak_labels, method):
    rng = np.random.default_rng(0)
    scans_with_features = {
        scan_name: replace(boxes, features=rng.normal(size=(len(boxes.view), 40)))
        for scan_name, boxes in weak_labels.scans.items()
    }
    weak_labels = replace(weak_labels, scans=scans_with_features)
    scene_set, summary = load_weak_train_set(weak_labels, scans)
    config = TrainingConfig(
        method=method, steps=2, batch_size=2, prevalence=1, distillation=WEAK_DISTILLATION
    )
    region_table = train_set.build_region_table(weak_labels, scene_set, config.weak)
    trainer, resumed_trainer = (
        Trainer(get_parent(), summary.classes, scene_set, config, region_table=region_table)
        for _ in range(2)
    )
    reports = trainer.run_steps()
    assert next(reports).losses["transfer"] > 0
    resumed_trainer.load_checkpoint(trainer.dump_checkpoint())
    assert list(reports) == list(resumed_trainer.run_steps())
    assert has_same_weights(trainer.model.detector, resumed_trainer.model.detector)
    assert trainer.model.refiner is get_parent().refiner


@pytest.mark.slow
def test_image_model_load_error_names_setting(tmp_path):
    with pytest.raises(UnavailableError, match="COTEACH3D_IMAGE_MODEL"):
        ImageModel(str(tmp_path), torch.device("cpu"))


def test_trainer_raises_scores_when_weak_label_recall_is_low(scans, weak_labels):
    scene_set, summary = load_weak_train_set(weak_labels, scans)
    offset = np.float32([0, 0, 5, 0, 0, 0, 0])  # boxes 5 m above their objects give a recall of 0
    shifted_scenes = [replace(scene, boxes=scene.boxes + offset) for scene in scene_set.scenes]
    shifted_set = replace(scene_set, scenes=shifted_scenes[:2])
    config = TrainingConfig(steps=1, batch_size=1, prevalence=1)
    for has_weak_labels, expected_ratio in ((False, 1), (True, 1 / 4)):
        trainer = Trainer(
            get_parent(), summary.classes, shifted_set, config, has_weak_labels=has_weak_labels
        )
        list(trainer.run_steps())
        detector_config = trainer.model.detector.get_architecture()["config"]
        assert detector_config["excess_odds"] == [1, expected_ratio]
