"""The trainer, the sampler and the data mixture, on a few simulated scans."""

from itertools import islice

import pytest
import torch

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.errors import DivergedError
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import predict_clouds
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.data_mixture import build_data_mixture, build_rehearsal_set
from coteach3d.core.training.sampler import Batch, DataSource, Sampler
from coteach3d.core.training.score_calibration import apply_prior_correction
from coteach3d.core.training.trainer import Trainer
from support.models import has_same_weights, load_starter_model, make_class_infos


def make_trainer(parent, new_class="plant", **overrides):
    scans = simulate_scans(8, 0, parent.class_names, [new_class])
    train_set, summary = load_scenes(scans, [new_class], parent.preprocessing)
    config = TrainingConfig(**{"steps": 4, "batch_size": 4, **overrides})
    return Trainer(parent, summary.classes, train_set, config)


@pytest.mark.parametrize(
    ("method", "has_teachers"),
    [("sdcot++", True), ("sdcot", True), ("finetune", False), ("freeze", False)],
)
def test_trainer_reports_method_losses_and_preserves_parent(method, has_teachers):
    parent = load_starter_model()
    reports = list(make_trainer(parent, method=method).run_steps())
    assert has_same_weights(parent.detector, load_starter_model().detector)
    assert ({"distillation", "consistency"} <= reports[-1].losses.keys()) == has_teachers
    assert any(report.pseudo_labels_per_scan for report in reports) == has_teachers
    assert reports[-1].losses["class"] > 0, "a softmax over only the new class would give 0"


@pytest.mark.parametrize("method", ["branch", "freeze", "finetune"])
def test_branch_and_freeze_update_only_added_weights(method):
    parent = load_starter_model()
    trainer = make_trainer(parent, method=method)
    detector = trainer.model.detector
    initial_state = {
        weight_name: tensor.clone() for weight_name, tensor in detector.state_dict().items()
    }
    list(trainer.run_steps())
    changed_keys = {
        weight_name
        for weight_name, tensor in detector.state_dict().items()
        if not torch.equal(tensor, initial_state[weight_name])
    }
    added_keys = initial_state.keys() - parent.detector.state_dict().keys()
    assert changed_keys > added_keys if method == "finetune" else changed_keys == added_keys


@pytest.mark.parametrize("method", ["branch", "sdcot++"])
def test_trainer_resumes_to_identical_weights(method):
    reference_trainer, interrupted_trainer, resumed_trainer = (
        make_trainer(load_starter_model(), method=method) for _ in range(3)
    )
    list(reference_trainer.run_steps())
    list(islice(interrupted_trainer.run_steps(), 2))
    resumed_trainer.load_checkpoint(interrupted_trainer.dump_checkpoint())
    assert len(list(resumed_trainer.run_steps())) == 2
    assert has_same_weights(resumed_trainer.model.detector, reference_trainer.model.detector)


def test_trainer_supports_sequential_increments():
    first_trainer = make_trainer(load_starter_model())
    list(first_trainer.run_steps())
    distillation = {"targets": {"class": 1, "votes": 2}}
    trainer = make_trainer(
        first_trainer.model, "piano", method="sdcot++", distillation=distillation
    )
    assert list(trainer.run_steps())[-1].losses["distillation"] > 0
    assert trainer.model.class_names == [*load_starter_model().class_names, "plant", "piano"]


@pytest.mark.parametrize(
    ("overrides", "completed_steps"),
    [({"supervised_weight": 1e39}, 0), ({"learning_rate": 1e30, "steps": 1}, 1)],
)
def test_trainer_raises_on_non_finite_loss_including_last_step(overrides, completed_steps):
    with pytest.raises(DivergedError, match=f"not finite after {completed_steps} steps"):
        list(make_trainer(load_starter_model(), **overrides).run_steps())


def test_retrained_class_keeps_index_and_accumulates_box_count():
    parent = load_starter_model()
    trainer = make_trainer(parent, "bed")
    list(trainer.run_steps())
    bed_index = parent.class_names.index("bed")
    assert trainer.model.class_names == parent.class_names
    assert trainer.model.classes[bed_index].count >= parent.classes[bed_index].count + 8


def make_train_set(class_names, scan_count):
    scans = simulate_scans(scan_count, 0, ["bed", "sofa", "table"], class_names[:1])
    return load_scenes(scans, class_names, load_starter_model().preprocessing)[0]


def sample_first_batch(train_set, replay_sets=(), **overrides):
    sampler = Sampler(
        [DataSource([train_set], 1, 1), DataSource(replay_sets, 0.375, 0)],
        ["table", "sofa", "bed"],
        TrainingConfig(**overrides),
        (2, 4096),
        torch.device("cpu"),
    )
    return Batch.from_tensors(*sampler.sample_batch(0))


def test_sampler_draws_different_points_for_student_and_teachers():
    batch = sample_first_batch(make_train_set(["bed"], 2))
    aligned_teacher_points = batch.augmentation.transform_points(batch.teacher_points)
    distances = torch.cdist(batch.student_points[0], aligned_teacher_points[0]).amin(1)
    assert 0.001 < distances.mean() < 0.1


def test_sampler_fills_replay_fraction_with_per_set_labels():
    batch = sample_first_batch(make_train_set(["bed"], 3), [make_train_set(["sofa", "table"], 2)])
    expected_mask = [[True, True, False]] * 5 + [[False, False, True]] * 3
    assert batch.unlabelled_class_mask.tolist() == expected_mask
    assert batch.background_weight.tolist() == [1] * 5 + [0] * 3
    assert set(batch.gt_boxes.label[:5].unique().tolist()) <= {-1, 2}
    assert set(batch.gt_boxes.label[5:].unique().tolist()) <= {-1, 0, 1}


def test_sampler_oversamples_rare_classes():
    bed_scenes = make_train_set(["bed"], 9).relabel_scenes(["bed", "sofa"])
    sofa_scenes = make_train_set(["sofa"], 1).relabel_scenes(["bed", "sofa"])
    batch = sample_first_batch(SceneSet(["bed", "sofa"], bed_scenes + sofa_scenes), batch_size=12)
    assert (batch.gt_boxes.label == 1).any(-1).sum() == 3


@pytest.mark.parametrize(("prior_odds_ratio", "is_applied"), [(1.5, True), (1e9, False)])
def test_prior_correction_applies_only_if_train_recall_is_preserved(prior_odds_ratio, is_applied):
    model = load_starter_model()
    train_set = make_train_set(["bed"], 4)
    clouds = [train_set.scenes[0].cloud]
    initial_score = predict_clouds(Engine(model), clouds)[0].merge_tiles().scores.max()
    apply_prior_correction(model, train_set, prior_odds_ratio)
    corrected_score = predict_clouds(Engine(model), clouds)[0].merge_tiles().scores.max()
    assert (corrected_score < initial_score) == is_applied


def test_rehearsal_set_excludes_target_and_unknown_classes():
    parent = load_starter_model().copy_without_classes(["sofa"])
    *simulated_names, target_name = build_rehearsal_set(
        parent, make_class_infos("Bed"), 1
    ).class_names
    assert set(load_starter_model().class_names) - set(simulated_names) == {"sofa", "bed"}
    assert target_name == "Bed"


@pytest.mark.parametrize(
    ("empty_scene_count", "expected_ratio", "expected_source_count"), [(0, 5, 3), (8, 1, 2)]
)
def test_data_mixture_adds_rehearsal_for_overrepresented_class(
    empty_scene_count, expected_ratio, expected_source_count
):
    bed_scenes = make_train_set(["bed"], 2).scenes
    empty_scenes = [bed_scenes[0].filter_boxes([])] * empty_scene_count
    train_set = SceneSet(["bed"], [*bed_scenes, *empty_scenes])
    sources, prior_odds_ratio = build_data_mixture(
        load_starter_model(),
        train_set.compute_class_infos(),
        train_set,
        [],
        TrainingConfig(steps=1),
    )
    assert len(sources) == expected_source_count
    assert prior_odds_ratio == pytest.approx(expected_ratio)
