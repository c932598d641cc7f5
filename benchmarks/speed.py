"""Speed benchmarks, each compared with its baseline, in one run.

    pip install '.[benchmarks]'
    python benchmarks/speed.py --scans ROOMS/val --model paper=FILE --model small=FILE

Without `--scans`, it uses simulated ones. Without `--model`, it times the starter, and the paper's
network with random weights.
"""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.model.factory import create_untrained_model
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter import read_starter_file
from timing import detection, detectors, headline, over_http, training
from timing.hardware import describe_hardware

IN_PROCESS_PARTS = {
    "headline": headline.time_headline_workloads,
    "scan": detection.time_single_scan,
    "stages": detection.time_stages,
    "bulk": detection.time_bulk,
    "branches": detection.time_branches,
    "detectors": detectors.time_detectors,
    "steps": training.time_steps,
    "disk": training.time_cold_dataset,
    "precision": detection.compare_precision_map,
}
Part = StrEnum("Part", [*IN_PROCESS_PARTS, "http"])


def create_default_models(device: torch.device) -> dict[str, Model]:
    starter_model = load_model(read_starter_file(), device)
    paper_model = create_untrained_model("votenet", "paper")
    paper_model.detector.add_classes(starter_model.classes)
    paper_model.detector.to(device).train(False)
    return {"paper": replace(paper_model, classes=starter_model.classes), "small": starter_model}


def main(
    scans_directory: Annotated[
        Path | None, typer.Option("--scans", help="A labelled dataset's directory.")
    ] = None,
    model_assignments: Annotated[
        list[str] | None, typer.Option("--model", help="NAME=FILE; may be repeated.")
    ] = None,
    part: Annotated[list[Part] | None, typer.Option(help="By default, all.")] = None,
) -> None:
    settings = Settings()
    device = choose_device(settings.device)
    print(f"{describe_hardware(device)}; kernels: {configure_device(device, settings.kernels)}")
    model_paths = dict(assignment.split("=", 1) for assignment in model_assignments or ())
    models = {
        model_name: load_model(Path(path).read_bytes(), device)
        for model_name, path in model_paths.items()
    }
    models = models or create_default_models(device)
    samples = list(
        read_dataset(list_directory_members(scans_directory))
        if scans_directory
        else simulate_scans(64, 11)
    )
    for part_name in part or Part:
        if part_name in IN_PROCESS_PARTS:
            IN_PROCESS_PARTS[part_name](models, samples)
        else:
            for model_name, served_model in models.items():
                over_http.time_service(model_name, served_model, samples)


if __name__ == "__main__":
    typer.run(main)
