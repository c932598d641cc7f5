"""Large scans.

    python benchmarks/floors.py hall ROOMS --model FILE     mAP of halls and of the separate rooms
    python benchmarks/floors.py size                        time and memory by point count

ROOMS is a dataset of single rooms, in metres with z up. The model is by default the starter.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets.reader import read_dataset, write_dataset
from coteach3d.core.io.scans.load import load_scan
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.halls import merge_room_scans
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter import read_starter_file
from timing.hardware import describe_hardware

POINT_COUNTS = (200_000, 2_000_000, 20_000_000)

RoomsArgument = Annotated[Path, typer.Argument(metavar="ROOMS")]
ModelOption = Annotated[Path | None, typer.Option("--model")]

app = typer.Typer(pretty_exceptions_enable=False)


def _load_model(path: Path | None = None) -> Model:
    device = choose_device(Settings().device)
    configure_device(device, Settings().kernels)
    return load_model(path.read_bytes() if path else read_starter_file(), device)


@app.command("hall")
def evaluate_halls(
    rooms_directory: RoomsArgument, model_path: ModelOption = None, rooms_per_hall: int = 25
) -> None:
    loaded_model = _load_model(model_path)
    scans = list(read_dataset(list_directory_members(rooms_directory)))
    scans = scans[: len(scans) // rooms_per_hall * rooms_per_hall]
    halls = [
        merge_room_scans(scans[index : index + rooms_per_hall])
        for index in range(0, len(scans), rooms_per_hall)
    ]
    print("| Taken as | mAP@0.25 | mAP@0.5 | Found | False |\n|---|---|---|---|---|")
    for row_title, samples in ((f"{len(scans)} rooms", scans), (f"{len(halls)} halls", halls)):
        report = evaluate_model(
            loaded_model,
            load_scenes(samples, loaded_model.class_names, loaded_model.preprocessing, False)[0],
        )
        true_positives, false_positives = np.sum(
            [(score.found, score.false) for score in report.classes.values()], axis=0
        )
        print(
            f"| {row_title} | {report.map25:.1f} | {report.map50:.1f} "
            f"| {true_positives} | {false_positives} |"
        )


def _measure_floor(directory: Path) -> str:
    """Measure the scan in `directory`. Needs a new process, so that peak RSS is this scan's."""
    engine = Engine(model := _load_model()).warm_up()
    detect_objects(engine, merge_room_scans(list(simulate_scans(12, 0))).scan)
    idle_peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_cpu_time = time.process_time()
    boxes = detect_objects(engine, load_scan(directory / "hall.npy")).boxes
    detection_end_time = time.process_time()
    peak_memory_gib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle_peak_kib) / 2**20
    scans = read_dataset(list_directory_members(directory))
    tiles = load_scenes(scans, ["chair"], model.preprocessing)[0].scenes
    loading_seconds = time.process_time() - detection_end_time
    cost_cells = (
        f"{detection_end_time - start_cpu_time:.1f} | {peak_memory_gib:.2f} | {loading_seconds:.1f}"
    )
    return f"{len(boxes):,} | {cost_cells} | {len(tiles):,}"


def _write_floor(directory: Path, point_count: int) -> str:
    """Write a floor of simulated rooms at constant density, with at least `point_count` points."""
    rooms = list(simulate_scans(60, 1))
    selected_rooms = []
    while sum(len(room.scan.xyz) for room in selected_rooms) < point_count:
        selected_rooms.append(rooms[len(selected_rooms) % len(rooms)])
    floor = merge_room_scans(selected_rooms)
    write_dataset(directory, [floor])
    length, width, _ = np.ptp(floor.scan.xyz, axis=0)
    return f"{len(floor.scan.xyz):,} | {length:.0f} x {width:.0f}"


@app.command("size")
def measure_scaling() -> None:
    print(describe_hardware(_load_model().device))
    print(
        "| Points | Metres | Boxes | Detect (CPU s) | Peak (GiB) | For training (CPU s) | Tiles |"
    )
    print("|---" * 7 + "|")
    spawn_context = multiprocessing.get_context("spawn")
    for point_count in POINT_COUNTS:
        with (
            tempfile.TemporaryDirectory() as directory_name,
            ProcessPoolExecutor(1, spawn_context, max_tasks_per_child=1) as pool,
        ):
            floor_cells = pool.submit(_write_floor, Path(directory_name), point_count).result()
            print(
                f"| {floor_cells} | {pool.submit(_measure_floor, Path(directory_name)).result()} |",
                flush=True,
            )


if __name__ == "__main__":
    app()
