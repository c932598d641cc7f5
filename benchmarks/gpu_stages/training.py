"""Verify and briefly train one detector: a base from scratch, then an increment by each method."""

import traceback
from collections.abc import Sequence
from statistics import fmean
from typing import get_args

import torch
import typer

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.inference.engine import Engine
from coteach3d.core.model.factory import create_untrained_model
from coteach3d.core.model.model import Model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.schemas.choices import DetectorName, Preset, TrainingMethod
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import Trainer
from coteach3d.core.verification.detection import verify_detection
from coteach3d.core.verification.report import VerificationReport
from coteach3d.core.verification.training import verify_training

BASE_CLASSES = ["bed", "table"]
NEW_CLASSES = ["plant"]
SCAN_COUNT = 8
BASE_STEP_COUNT_BY_DEVICE = {"cuda": 100, "cpu": 40}
INCREMENT_STEP_COUNT = 4
MAX_FINAL_LOSS_RATIO = 0.9  # base training: mean loss of the last 5 steps / the first 5
# A term that is supervised from the first step. CAGroup3D's total rises at first, since its box
# terms start only once voxels join groups.
MONITORED_LOSS_BY_DETECTOR = {
    "votenet": "vote",
    "3detr": "class",
    "3detr-m": "class",
    "cagroup3d": "semantic",
}


def require_passed_report(report: VerificationReport) -> str:
    """Raise if `report` has a failure. Otherwise describe the checks nearest their tolerances."""
    if failure := report.describe_failures():
        raise AssertionError(failure)
    operator_name, worst_check = max(
        report.operators.items(), key=lambda item: item[1].error / max(item[1].tolerance, 1e-9)
    )
    replay_summary = f"; replay {report.replay.format_result()}" if report.replay else ""
    return f"{operator_name} {worst_check.format_result()}{replay_summary}"


def verify_and_train(parent: Model, class_names: Sequence[str], config: TrainingConfig) -> Model:
    scans = simulate_scans(SCAN_COUNT, 1, [*BASE_CLASSES, *NEW_CLASSES], class_names)
    train_set, summary = load_scenes(scans, class_names, parent.preprocessing)
    print(f"  training: {require_passed_report(verify_training(parent, summary.classes, config))}")
    trainer = Trainer(parent, summary.classes, train_set, config)
    loss_name = MONITORED_LOSS_BY_DETECTOR[parent.detector.get_architecture()["detector"]]
    losses = [report.losses[loss_name] for report in trainer.run_steps()]
    print(f"  detection: {require_passed_report(verify_detection(Engine(trainer.model)))}")
    first_loss, last_loss = fmean(losses[:5]), fmean(losses[-5:])
    if not parent.classes:
        train_map = evaluate_model(trainer.model, train_set).map25
        print(
            f"  {loss_name} loss {first_loss:.1f} -> {last_loss:.1f}; training mAP {train_map:.0f}"
        )
        if last_loss > MAX_FINAL_LOSS_RATIO * first_loss:
            raise AssertionError(
                f"the final loss {last_loss:.2f} exceeds {MAX_FINAL_LOSS_RATIO} times "
                f"the initial loss {first_loss:.2f}"
            )
    return trainer.model


def main(detector_name: DetectorName, preset: Preset) -> None:
    settings = Settings()
    device = choose_device(settings.device)
    if (kernels := configure_device(device, settings.kernels)).fallback_reason:
        raise AssertionError(f"expected no kernel fallback, got {kernels}")
    torch.manual_seed(0)
    config = TrainingConfig(
        steps=BASE_STEP_COUNT_BY_DEVICE[device.type], batch_size=2, rehearsal_share=0
    )
    untrained_model = create_untrained_model(detector_name, preset)
    untrained_model.detector.to(device)
    print("base")
    base_model = verify_and_train(untrained_model, BASE_CLASSES, config)
    failure_count = 0
    for method in get_args(TrainingMethod) if preset == "small" else ("branch", "sdcot++"):
        print(method)
        overrides = {"method": method, "steps": INCREMENT_STEP_COUNT}
        try:
            verify_and_train(base_model, NEW_CLASSES, config.model_copy(update=overrides))
        except Exception:
            traceback.print_exc()
            failure_count += 1
    raise typer.Exit(1 if failure_count else 0)


if __name__ == "__main__":
    typer.run(main)
