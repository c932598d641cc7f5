"""Class-incremental learning end to end: new-class AP and forgetting, on unseen scans."""

import pytest

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import Trainer
from support.models import load_starter_model


@pytest.mark.slow
def test_sdcot_plus_plus_learns_new_class_and_retains_classes_that_finetune_forgets():
    parent = load_starter_model()  # none of its training rooms contains a piano
    old_names = parent.class_names
    all_names = [*old_names, "piano"]
    # The training rooms contain objects of the old classes, but only pianos are labelled.
    train_scans = simulate_scans(48, seed=0, classes=old_names, target_classes=["piano"])
    train_set, summary = load_scenes(train_scans, ["piano"], parent.preprocessing)
    test_scans = simulate_scans(
        60, seed=1, classes=all_names, target_classes=old_names + ["piano"] * 3
    )
    test_set, _ = load_scenes(test_scans, all_names, parent.preprocessing, training=False)

    def train_model(method):
        # Four times the default learning rate, so that forgetting is large within 100 steps.
        config = TrainingConfig(method=method, steps=100, batch_size=4, learning_rate=2e-3)
        trainer = Trainer(parent, summary.classes, train_set, config)
        list(trainer.run_steps())
        return trainer.model

    def compute_map25(model, class_names):
        return evaluate_model(model, test_set.select_classes(class_names)).map25

    parent_map25 = compute_map25(parent, old_names)
    co_teaching_model = train_model("sdcot++")
    assert compute_map25(co_teaching_model, ["piano"]) > 40
    assert compute_map25(co_teaching_model, old_names) > 0.7 * parent_map25
    assert compute_map25(train_model("finetune"), old_names) < 0.5 * parent_map25
