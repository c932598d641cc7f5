"""The accuracy tables.

    python benchmarks/accuracy.py ROOMS

ROOMS contains the datasets train/ and val/. Finished runs are cached under --work.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import train_starter
from coteach3d.core.training.trainer import global_rng_lock
from study import plan, tables
from study.runner import ExperimentRunner, SceneLoader

TABLES = {
    "main": ("Real rooms, default settings", plan.MAIN_RUNS),
    "others": ("Real rooms, other settings", plan.OTHER_RUNS),
    "few": ("One class from a few scans, the mean of five classes", plan.FEW_SCAN_RUNS),
    "gate": ("", plan.GATE_RUNS),
    "ablations": ("Ablations of sdcot++, 5+5 on simulated rooms", plan.ABLATION_RUNS),
    "paper": ("The paper's network", plan.PAPER_PRESET_RUNS),
    **{
        detector_name: (f"5+5 from scratch: {detector_name}", run_table)
        for detector_name, run_table in plan.RUN_TABLES_BY_DETECTOR.items()
    },
}
Table = StrEnum("Table", list(TABLES))
PRETRAINING_STEPS = 12_000
SIMULATED_SCAN_COUNTS = (160, 300)  # train, test


def create_scene_loader(rooms_directory: Path, is_tuning: bool) -> SceneLoader:
    load_lock = threading.Lock()

    @cache
    def load_cached(
        dataset_name: str, preprocessing: PreprocessingConfig
    ) -> tuple[SceneSet, SceneSet]:
        if dataset_name == "real":
            sources = [
                read_dataset(list_directory_members(rooms_directory / split))
                for split in ("train", "val")
            ]
        else:
            sources = [
                simulate_scans(scan_count, seed, plan.ALL_CLASSES)
                for seed, scan_count in enumerate(SIMULATED_SCAN_COUNTS)
            ]
        train_set = load_scenes(sources[0], plan.ALL_CLASSES, preprocessing)[0]
        if not is_tuning:
            return train_set, load_scenes(
                sources[1], plan.ALL_CLASSES, preprocessing, training=False
            )[0]
        # Split in blocks of four, since neighbouring frames often show one room.
        split_scene_lists = (
            [
                scene
                for index, scene in enumerate(train_set.scenes)
                if (index // 4 % 3 == 0) == is_held_out
            ]
            for is_held_out in (False, True)
        )
        return SceneSet(plan.ALL_CLASSES, next(split_scene_lists)), SceneSet(
            plan.ALL_CLASSES, next(split_scene_lists)
        )

    def load_scene_sets(
        dataset_name: str, preprocessing: PreprocessingConfig
    ) -> tuple[SceneSet, SceneSet]:
        with load_lock:
            return load_cached(dataset_name, preprocessing)

    return load_scene_sets


def main(
    rooms_directory: Annotated[Path, typer.Argument(metavar="ROOMS")],
    work_directory: Annotated[Path, typer.Option("--work")] = Path("runs/accuracy"),
    table: Annotated[list[Table] | None, typer.Option(help="By default, all.")] = None,
    tune: Annotated[
        bool, typer.Option(help="Score on a third of train, and never read val.")
    ] = False,
    concurrent_run_count: Annotated[
        int, typer.Option("--together", help="Concurrent runs; up to 6 fit in GPU memory.")
    ] = 1,
    train: Annotated[bool, typer.Option(help="With --no-train, print cached results only.")] = True,
) -> None:
    device = choose_device(Settings().device)
    table_names = [str(table_name) for table_name in table or Table]
    configure_device(device, Settings().kernels)
    pretrained_path = work_directory / "pretrained.safetensors"

    def load_pretrained() -> Model:
        with global_rng_lock:
            return load_model(pretrained_path.read_bytes(), device)

    hardware_note = f"; {concurrent_run_count} runs at a time" if concurrent_run_count > 1 else ""
    runner = ExperimentRunner(
        work_directory / ("tuning" if tune else "val"),
        create_scene_loader(rooms_directory, tune),
        load_pretrained,
        device,
        hardware_note,
    )
    if train:
        runs = [
            run
            for table_name in table_names
            for row in TABLES[table_name][1].values()
            for run in row
        ]
        if not pretrained_path.exists() and any(run.lineage[-1].pretrained for run in runs):
            print("Pretraining with the starter's config, excluding the new classes.")
            for _ in train_starter(
                pretrained_path, device, PRETRAINING_STEPS, excluded_classes=plan.NEW_CLASSES
            ):
                pass
        with ThreadPoolExecutor(concurrent_run_count) as pool:
            list(pool.map(runner.get_result, runs))
    for table_name in table_names:
        if table_name == "gate":
            tables.print_gate(runner, plan.GATE_RUNS)
        else:
            tables.print_accuracy(
                runner, *TABLES[table_name], against_joint=table_name != "ablations"
            )


if __name__ == "__main__":
    typer.run(main)
