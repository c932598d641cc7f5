"""Verification of a training step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from coteach3d.core.data.scene_builder import SceneBuilder
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.model.model import Model
from coteach3d.core.ops.backends import get_backend, use_backend
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import Trainer
from coteach3d.core.verification.operators import ComparingBackend, compare_safely, compute_error
from coteach3d.core.verification.report import SAMPLE_CLASS, VerificationReport, simulate_sample

BATCH_SIZE = 2
LOSS_TOLERANCE = 0.02  # relative L2 error of the loss terms
# Muon and Adam normalise gradients, which magnifies the rounding noise of atomic additions. A
# missing update has a relative L2 error of 1, and an unrelated one of 1.4.
UPDATE_TOLERANCE = 0.5


def _make_train_set(parent: Model, classes: Sequence[ClassInfo]) -> SceneSet:
    """Return the sample scan, with its SAMPLE_CLASS boxes labelled as the first of `classes`."""
    scene_builder = SceneBuilder([SAMPLE_CLASS], parent.preprocessing, training=False)
    scene = scene_builder.build_scene(simulate_sample())
    scene = replace(scene, cloud=replace(scene.cloud, tiles=()))
    return SceneSet([class_info.name for class_info in classes], [scene])


def _flatten_weights(trainer: Trainer) -> Tensor:
    return torch.cat([weight.flatten() for weight in trainer.model.detector.parameters()])


def _run_step(trainer: Trainer) -> tuple[Tensor, Tensor]:
    """Run one step. Return its loss terms, and the change of the dynamic teacher's weights."""
    weights_before = _flatten_weights(trainer)
    torch.manual_seed(0)  # for dropout
    losses = next(trainer.run_steps()).losses
    return torch.tensor(list(losses.values())), _flatten_weights(trainer) - weights_before


def verify_training(
    parent: Model, classes: Sequence[ClassInfo], config: TrainingConfig
) -> VerificationReport:
    """Compare the operators of one step, and their gradients, with the reference, and a replayed
    step with an eager one. The arguments are those of `Trainer`; `parent` is not changed."""
    overrides = {
        "steps": 10,
        "batch_size": min(config.batch_size, BATCH_SIZE),
        "learning_rate": None,  # divergence at a custom rate is not a fast-path fault
        "rehearsal_share": 0,
    }
    train_set = _make_train_set(parent, classes)
    create_trainer = partial(
        Trainer, parent, classes, train_set, config.model_copy(update=overrides)
    )

    def measure_replay_error() -> float:
        """Return the larger of the loss's and the update's errors, relative to its tolerance."""
        replaying_trainer = create_trainer()
        _run_step(replaying_trainer)  # runs eagerly, and captures the graph
        eager_trainer = create_trainer(use_graphs=False)
        eager_trainer.load_checkpoint(replaying_trainer.dump_checkpoint())
        losses, update = _run_step(replaying_trainer)
        expected_losses, expected_update = _run_step(eager_trainer)
        return max(
            compute_error(losses, expected_losses) / LOSS_TOLERANCE,
            compute_error(update, expected_update, min_rms=1e-12) / UPDATE_TOLERANCE,
        )

    device = parent.device
    comparing_backend = ComparingBackend(get_backend(device.type))
    replay_comparison = None
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        with use_backend(comparing_backend):
            _run_step(create_trainer())
        if comparing_backend.passed and parent.detector.has_fixed_shapes:
            replay_comparison = compare_safely(measure_replay_error, tolerance=1)
    return VerificationReport(comparing_backend.comparisons, replay_comparison)
