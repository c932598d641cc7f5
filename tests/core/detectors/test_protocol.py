"""Tests that every detector satisfies the Detector protocol."""

import math
from copy import deepcopy
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.detectors.protocol import ClassInfo, DistanceForm
from coteach3d.core.detectors.resolution import Resolution
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.geometry.boxes import Boxes, LabelledBoxes
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import predict_clouds
from coteach3d.core.io.types import Scan
from coteach3d.core.model.factory import (
    DETECTOR_CLASSES_BY_NAME,
    PRESETS,
    create_untrained_model,
    matches_preset,
    reset_classes,
)
from coteach3d.core.model.serialization import dump_model, load_model
from coteach3d.core.model.validation import validate_model_file
from coteach3d.core.schemas.choices import TrainingMethod
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.training.base_config import configure_base_model
from coteach3d.core.training.config import WEAK_DISTILLATION, TrainingConfig
from coteach3d.core.training.sampler import Batch, DataSource, Sampler
from coteach3d.core.training.trainer import Trainer
from support.boxes import swap_box_axes
from support.models import has_same_weights, load_starter_model, make_class_infos

CLASS_NAMES = ["bed", "sofa"]


def make_preset_param(detector_name, preset):
    is_slow = preset == "paper" and detector_name != "votenet"
    return pytest.param((detector_name, preset), marks=[pytest.mark.slow] * is_slow)


@pytest.fixture(params=[make_preset_param(*preset_key) for preset_key in PRESETS], ids="-".join)
def model(request):
    untrained_model = create_untrained_model(*request.param)
    classes = make_class_infos(*CLASS_NAMES)
    untrained_model.detector.add_classes(classes)
    untrained_model.detector.train(False)
    return replace(untrained_model, classes=tuple(classes))


def simulate_scenes(model, scene_count=2):
    return load_scenes(
        simulate_scans(scene_count, 0, CLASS_NAMES), CLASS_NAMES, model.preprocessing
    )


@pytest.fixture
def batch(model):
    shape = (1, model.preprocessing.points)
    config = TrainingConfig(batch_size=2)
    sampler = Sampler(
        [DataSource([simulate_scenes(model)[0]], 1, 1)], CLASS_NAMES, config, shape, model.device
    )
    sampled_batch = Batch.from_tensors(*sampler.sample_batch(0))
    return sampled_batch.teacher_points, sampled_batch.gt_boxes


def compute_losses(detector, output, gt):
    return detector.compute_losses(output, gt, background_weight=torch.ones(2))


def test_add_head_preserves_proposals_and_retire_classes_removes_it(model, batch):
    detector = deepcopy(model.detector).requires_grad_(False)
    points, gt = batch
    original_proposals = model.detector.decode(model.detector(points))
    head = detector.add_head(make_class_infos("c"), existing_classes=[1]).train().requires_grad_()
    output = detector(points)
    sum(compute_losses(detector, output, gt).values()).backward()
    assert all(parameter.grad is not None for parameter in head.parameters())
    extended_proposals = detector.decode(output)
    original_count = original_proposals.score.shape[1]
    torch.testing.assert_close(
        extended_proposals.boxes.pack()[:, :original_count],
        original_proposals.boxes.pack(),
        atol=1e-4,
        rtol=0,
    )
    torch.testing.assert_close(
        extended_proposals.score[:, :original_count], original_proposals.score
    )
    assert set(extended_proposals.label[:, original_count:].unique().tolist()) <= {1, 2}
    detector.retire_classes([1, 2])
    remaining_probability = detector.decode(detector(points)).class_probability
    torch.testing.assert_close(remaining_probability, original_proposals.class_probability[..., :1])


def test_losses_ignore_background_when_its_weight_is_zero(model, batch):
    points, gt = batch
    empty_gt = gt.apply_mask(torch.zeros_like(gt.valid_mask))
    output = model.detector(points)
    background_weight = torch.zeros(2)
    assert sum(model.detector.compute_losses(output, empty_gt, background_weight).values()) == 0
    assert sum(compute_losses(model.detector, output, empty_gt).values()) > 0


@torch.no_grad()
def test_add_classes_preserves_existing_outputs(model, batch):
    extended_detector = deepcopy(model.detector)
    added_parameters = extended_detector.add_classes(make_class_infos("c", "d", "e"))
    assert len(list(extended_detector.parameters())) == len(
        list(model.detector.parameters())
    ) + len(added_parameters)
    output = extended_detector(batch[0])
    assert extended_detector.decode(output).class_probability.shape[-1] == 5
    original_output = model.detector(batch[0], aligned_with=output)
    for target_name in extended_detector.distillation_targets:
        assert (
            extended_detector.compute_distillation_loss(target_name, "mse", output, original_output)
            == 0
        )


# Each detector's weight-dependent sampling. Only these getters read detector internals.
SAMPLING_GETTERS_BY_DETECTOR = {
    "votenet": lambda head: head.vote_clusters.center_indices,
    "3detr": lambda head: head.queries,
    "3detr-m": lambda head: head.queries,
    "cagroup3d": lambda head: head.cells.xyz,
}


@torch.no_grad()
def test_aligned_teacher_reuses_student_sampling(model, batch):
    student = deepcopy(model.detector)
    teacher = model.detector
    points = batch[0]
    for parameter in student.parameters():
        parameter += torch.randn_like(parameter) * 0.05
    output = student(points)
    get_sampling = SAMPLING_GETTERS_BY_DETECTOR[teacher.get_architecture()["detector"]]
    aligned_output = teacher(points, aligned_with=output)
    unaligned_output = teacher(points)
    assert torch.equal(get_sampling(aligned_output.heads[0]), get_sampling(output.heads[0]))
    assert not torch.equal(get_sampling(unaligned_output.heads[0]), get_sampling(output.heads[0]))
    assert student.compute_distillation_loss("center", "l2", output, aligned_output) > 0
    shifted_output = teacher(points.flip(1) + 0.37, aligned_with=output)
    assert teacher.compute_distillation_loss("center", "l2", aligned_output, shifted_output) == 0


@torch.no_grad()
def test_consistency_loss_is_zero_only_for_identical_proposals(model, batch):
    model.detector.train()
    output = model.detector(batch[0])
    proposals = model.detector.decode(output)
    assert sum(model.detector.compute_consistency_losses(output, proposals).values()) < 1e-5
    perturbed_proposals = replace(
        proposals,
        boxes=Boxes(proposals.boxes.center + 0.05, proposals.boxes.size * 1.1, proposals.boxes.yaw),
    )
    losses = model.detector.compute_consistency_losses(output, perturbed_proposals)
    assert losses["center"] > 0 and losses["size"] > 0


@pytest.mark.parametrize("extent", [0, 1e-3, 1e4])
def test_predict_is_finite_for_degenerate_clouds(model, extent):
    """Cover a single repeated point and scans in the wrong unit."""
    cloud = model.preprocess_scan(Scan(np.random.default_rng(0).random((500, 3)) * extent), Frame())
    detections = predict_clouds(Engine(model), [cloud])[0].merge_tiles()
    assert np.isfinite(detections.boxes).all() and np.isfinite(detections.scores).all()


@pytest.mark.parametrize("form", get_args(DistanceForm))
def test_distillation_gradient_is_finite_at_zero_distance(model, batch, form):
    detector = model.detector
    output = detector(batch[0][:1])
    with torch.no_grad():
        teacher = detector(batch[0][:1], aligned_with=output)
    sum(
        detector.compute_distillation_loss(target_name, form, output, teacher)
        for target_name in detector.distillation_targets
    ).backward()
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())


@torch.no_grad()
def test_losses_are_invariant_to_padding_and_box_parameterisation(model, batch):
    points, gt = batch
    output = model.detector(points)
    expected = compute_losses(model.detector, output, gt)
    empty_gt = gt.apply_mask(torch.zeros_like(gt.valid_mask))
    padding_at_proposals = LabelledBoxes(
        model.detector.decode(output).boxes[:, : gt.label.shape[1]], empty_gt.label
    )
    rotated_boxes = Boxes(gt.boxes.center, gt.boxes.size, gt.boxes.yaw + math.pi)
    for equivalent_gt in (
        LabelledBoxes.concatenate([padding_at_proposals, gt]),
        LabelledBoxes(swap_box_axes(gt.boxes), gt.label),
        LabelledBoxes(rotated_boxes, gt.label),
    ):
        torch.testing.assert_close(compute_losses(model.detector, output, equivalent_gt), expected)
    assert all(
        loss.isfinite() for loss in compute_losses(model.detector, output, empty_gt).values()
    )


@torch.no_grad()
def test_losses_penalise_reversed_yaw_of_facing_class(model, batch):
    model.detector.drop_classes()
    model.detector.add_classes(
        [replace(class_info, yaw_is_facing=True) for class_info in model.classes]
    )
    output = model.detector(batch[0])
    boxes = model.detector.decode(output).boxes[:, :1]
    losses = [
        sum(
            compute_losses(
                model.detector, output, LabelledBoxes(gt_boxes, torch.zeros(2, 1).long())
            ).values()
        )
        for gt_boxes in (boxes, Boxes(boxes.center, boxes.size, boxes.yaw + math.pi))
    ]
    assert losses[0] < losses[1]


@torch.no_grad()
def test_serialization_round_trip_preserves_outputs(model, batch):
    model.detector.add_classes(make_class_infos("c"))
    model.detector.add_head(make_class_infos("d"), existing_classes=[0]).train(False)
    model.detector.set_prior_correction(3)
    model = replace(model, classes=(*model.classes, *make_class_infos("c", "d")))
    validate_model_file(model_file := dump_model(model, {}, {}), "model")
    loaded_model = load_model(model_file, torch.device("cpu"))
    assert (loaded_model.classes, loaded_model.preprocessing) == (
        model.classes,
        model.preprocessing,
    )
    original_proposals, loaded_proposals = (
        variant.detector.decode(variant.detector(batch[0])) for variant in (model, loaded_model)
    )
    assert torch.equal(original_proposals.boxes.pack(), loaded_proposals.boxes.pack())
    assert torch.equal(original_proposals.score, loaded_proposals.score)


@pytest.mark.parametrize("method", get_args(TrainingMethod))
@pytest.mark.parametrize("detector_name", DETECTOR_CLASSES_BY_NAME)
def test_trainer_resumes_from_checkpoint_for_every_method(detector_name, method):
    parent_model = replace(
        create_untrained_model(detector_name, "small"), classes=tuple(make_class_infos("old"))
    )
    parent_model.detector.add_classes(parent_model.classes)
    scenes, summary = simulate_scenes(parent_model)
    config = TrainingConfig(
        method=method, steps=2, batch_size=2, rehearsal_share=0, distillation=WEAK_DISTILLATION
    )
    trainer, resumed_trainer = (
        Trainer(parent_model, summary.classes, scenes, config) for _ in range(2)
    )
    steps = trainer.run_steps()
    next(steps)
    resumed_trainer.load_checkpoint(trainer.dump_checkpoint())
    assert list(steps) == list(resumed_trainer.run_steps())
    assert has_same_weights(trainer.model.detector, resumed_trainer.model.detector)


def test_trainable_proposals_have_declared_feature_width(model, batch):
    boxes, features = model.detector.get_trainable_proposals(model.detector(batch[0]))
    assert features.shape == (*boxes.yaw.shape, model.detector.feature_width)
    assert features.requires_grad


@pytest.mark.slow
@pytest.mark.parametrize("detector_name", DETECTOR_CLASSES_BY_NAME)
def test_detector_overfits_two_scans(detector_name):
    untrained_model = create_untrained_model(detector_name, "small")
    scenes, summary = simulate_scenes(untrained_model)
    no_augmentation = {"mirror": False, "rotation_degrees": 0, "scale": 0, "stretch": 0}
    trainer = Trainer(
        untrained_model,
        summary.classes,
        scenes,
        TrainingConfig(steps=500, batch_size=2, augmentation=no_augmentation),
    )
    list(trainer.run_steps())
    assert evaluate_model(trainer.model, scenes).map50 > 90


@pytest.mark.parametrize("detector_name", DETECTOR_CLASSES_BY_NAME)
def test_reset_classes_keeps_weights_at_another_resolution(detector_name):
    source_model = create_untrained_model(detector_name, "small")
    untrained_model = reset_classes(
        source_model, Resolution(voxel_scale=2, point_count_scale=2.25, radius_scale=3)
    )
    assert untrained_model.detector.get_architecture() != source_model.detector.get_architecture()
    assert has_same_weights(untrained_model.detector, source_model.detector)
    assert untrained_model.preset == "small"
    assert matches_preset(untrained_model.detector.get_architecture(), "small")
    assert not matches_preset(untrained_model.detector.get_architecture(), "paper")


def count_parameters(detector_name, class_count):
    with torch.device("meta"):
        network = create_untrained_model(detector_name, "paper").detector
        network.typed_heads[0].add_rows(range(class_count))
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("detector_name", "published_count"), [("3detr", 7_309_289), ("3detr-m", 7_442_153)]
)
def test_3detr_paper_preset_matches_published_parameter_count(detector_name, published_count):
    removed_box_parameter_count = (30 - 12) * 257
    class_bias_count = 10
    height_weight_count = 64
    assert (
        count_parameters(detector_name, 10)
        == published_count - removed_box_parameter_count - class_bias_count + height_weight_count
    )


def test_cagroup3d_paper_preset_matches_published_parameter_count():
    assert count_parameters("cagroup3d", 18) == pytest.approx(126.5e6, rel=0.002)
    assert count_parameters("cagroup3d", 2) - count_parameters("cagroup3d", 1) == pytest.approx(
        3.62e6, rel=0.002
    )


def test_votenet_paper_preset_matches_published_parameter_count():
    detector = create_untrained_model("votenet", "paper").detector
    detector.add_classes(make_class_infos(*"abcdefghij"))
    split_head_parameter_count = 946_723
    removed_box_parameter_count = (32 - 13) * 129
    removed_bias_count = 2 * (256 + 128)
    added_output_parameter_count = 129 + 257
    expected = (
        split_head_parameter_count
        - removed_box_parameter_count
        - removed_bias_count
        + added_output_parameter_count
    )
    assert sum(parameter.numel() for parameter in detector.parameters()) == expected


@pytest.mark.parametrize(
    ("size", "point_count", "max_radius"), [(0.6, 4096, 1.2), (0.1, 16384, 1.2), (3.5, 4096, 2.4)]
)
def test_configure_base_model_scales_resolution_to_class_sizes(size, point_count, max_radius):
    source_model = load_starter_model()
    base_model = configure_base_model(
        [*make_class_infos("a"), ClassInfo("b", 1, (size, size, size))], source_model
    )
    assert (base_model.classes, base_model.preprocessing.points) == ((), point_count)
    assert base_model.detector.get_architecture()["config"]["levels"][-1]["radius"] == max_radius
    assert has_same_weights(base_model.detector.backbone, source_model.detector.backbone)
