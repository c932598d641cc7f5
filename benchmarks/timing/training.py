"""Training-step latency, including data loading and pseudo labels."""

import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import psutil

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.scenes import SceneSet, memory_map_scenes
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.model import Model
from coteach3d.core.training.base_config import configure_base_model
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import Trainer
from timing.clock import measure_median_ms, print_table
from timing.peers import PEER_NAMES, compare_with_peer

MADV_PAGEOUT = 21  # from Linux's mman.h
COLD_SCAN_COUNT = 2000


def _create_trainer(
    model: Model, scans: Sequence[LabelledScan], method: str, copy_count: int = 0
) -> tuple[Trainer, SceneSet]:
    """Create a trainer on `scans`, with the classes renamed so that they are new to `model`."""
    class_names = sorted({box.label for sample in scans for box in sample.boxes})
    train_set, summary = load_scenes(scans, class_names, model.preprocessing)
    target_classes = [
        replace(class_info, name=f"new {class_info.name}") for class_info in summary.classes
    ]
    scenes = (
        memory_map_scenes(islice(cycle(train_set.scenes), copy_count))
        if copy_count
        else train_set.scenes
    )
    train_set = SceneSet([class_info.name for class_info in target_classes], scenes)
    if method == "base":
        model = replace(
            configure_base_model(target_classes, model), preprocessing=model.preprocessing
        )
    config = TrainingConfig.model_validate(
        {"steps": 100_000} | ({} if method == "base" else {"method": method})
    )
    return Trainer(model, target_classes, train_set, config), train_set


def measure_step_ms(model: Model, scans: Sequence[LabelledScan], method: str) -> float:
    return measure_median_ms(next, [_create_trainer(model, scans, method)[0].run_steps()])


def time_steps(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    device = next(iter(models.values())).device
    train_scans = scans[:: -(-len(scans) // 32)]

    def generate_rows() -> Iterator[list[object]]:
        for model_name, model in models.items():
            preprocessing = model.preprocessing
            for point_count in (preprocessing.points, 40_000)[
                : 1 + (preprocessing.points == 20_000 and device.type == "cuda")
            ]:
                resized_model = replace(
                    model, preprocessing=preprocessing.model_copy(update={"points": point_count})
                )
                for method in ("base", "sdcot++", "branch"):
                    yield [
                        model_name,
                        point_count,
                        method,
                        *compare_with_peer(
                            device, partial(measure_step_ms, resized_model, train_scans, method)
                        ),
                    ]

    columns = ["Model", "Points", "Step", PEER_NAMES[device.type], "Ours", "Ratio"]
    print_table("One step of 8 scans, ms", columns, generate_rows())


def _page_out_scenes(train_set: SceneSet) -> None:
    memory_map = train_set.scenes[0].cloud.points
    while not isinstance(memory_map, mmap.mmap):
        memory_map = memory_map.base
    memory_map.flush()
    memory_map[:: mmap.PAGESIZE]  # only pages that are mapped can be paged out
    memory_map.madvise(MADV_PAGEOUT)


def get_private_memory_mb(pid: int) -> float:
    """Return the RSS of `pid` without file-backed pages, which the kernel can reclaim."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / 1e6


def time_cold_dataset(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    """Time steps with the scans paged out, as for a dataset that is larger than memory."""

    def build_row(model_name: str, model: Model) -> list[object]:
        trainer, train_set = _create_trainer(model, scans[:32], "base", COLD_SCAN_COUNT)
        step_reports = trainer.run_steps()
        warm_ms = measure_median_ms(next, [step_reports])
        initial_memory_mb = get_private_memory_mb(os.getpid())
        _page_out_scenes(train_set)
        return [
            model_name,
            warm_ms,
            measure_median_ms(next, [step_reports]),
            get_private_memory_mb(os.getpid()) - initial_memory_mb,
        ]

    columns = ["Model", "From memory, ms", "From disk, ms", "Memory gained, MB"]
    print_table(
        f"A base step on {COLD_SCAN_COUNT:,} scans",
        columns,
        map(build_row, models, models.values()),
    )
