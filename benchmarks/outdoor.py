"""Base training and an increment on outdoor LiDAR, with no settings but the classes.

    python benchmarks/outdoor.py                 # simulated streets
    python benchmarks/outdoor.py KITTI           # has training/ and ImageSets/{train,val}.txt
    python benchmarks/outdoor.py DATASET_DIRECTORY --old Car --new Truck    # has train/ and val/

The default classes are the paper's split. Finished runs are cached under --work, and not run again.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from coteach3d.core.data.scene_builder import compute_class_infos, load_scenes
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.evaluation import kitti as protocol
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.archives import ArchiveMember, list_directory_members, write_files
from coteach3d.core.io.datasets import kitti
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.io.labels.schema import ScoredBox
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.schemas.choices import DetectorName, Preset
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.streets import generate_street_files
from coteach3d.core.starter import read_starter_file
from coteach3d.core.training.base_config import configure_base_model
from study.runner import ExperimentRunner, Run
from timing.clock import measure_median_ms, print_table

SIMULATED_SCAN_COUNTS = {"train": 400, "val": 300}


def list_split_members(directory: Path, split: str) -> list[ArchiveMember]:
    image_set_path = directory / "ImageSets" / f"{split}.txt"
    if not image_set_path.exists():
        return list_directory_members(directory / split)
    stems = set(image_set_path.read_text().split())
    return [
        member
        for member in list_directory_members(directory / "training")
        if member.path.stem in stems
    ]


def detect_sample(engine: Engine, sample: LabelledScan, min_score: float) -> list[ScoredBox]:
    """Run the detection pipeline on `sample.scan`, in the frame that its dataset specifies."""
    options = ReadingOptions(unit=sample.frame.unit, up=sample.frame.up, pose=sample.frame.pose)
    return detect_objects(engine, sample.scan, options, min_score).boxes


class OutdoorRunner(ExperimentRunner):
    """A runner that preprocesses scans as each base model is configured, as a job does."""

    def __init__(
        self,
        work_directory: Path,
        dataset_directory: Path,
        class_names: Sequence[str],
        device: torch.device,
    ) -> None:
        self._members = {
            split: list_split_members(dataset_directory, split) for split in SIMULATED_SCAN_COUNTS
        }

        @cache
        def load_scene_sets(
            _: str, preprocessing: PreprocessingConfig
        ) -> tuple[SceneSet, SceneSet]:
            train_set, validation_set = (
                load_scenes(self.read_scans(split), class_names, preprocessing, split == "train")[0]
                for split in SIMULATED_SCAN_COUNTS
            )
            return train_set, validation_set

        super().__init__(
            work_directory,
            load_scene_sets,
            lambda: load_model(read_starter_file(), device),
            device,
            "",
        )
        self._get_initial_model = cache(self._configure_initial_model)

    def read_scans(self, split: str) -> Iterator[LabelledScan]:
        return read_dataset(self._members[split])

    def _configure_initial_model(self, base_run: Run) -> Model:
        start_model = self._load_initial_weights(base_run)
        class_infos = compute_class_infos(
            self.read_scans("train"), base_run.classes, start_model.preprocessing
        )
        return configure_base_model(class_infos, start_model, self.read_scans("train"))

    def _get_preprocessing(self, run: Run) -> PreprocessingConfig:
        return self._get_initial_model(run.lineage[-1]).preprocessing

    def _load_start_model(self, run: Run, train_set: SceneSet) -> Model:
        return self.get_model(run.parent) if run.parent else self._get_initial_model(run)

    def build_kitti_comparisons(self, run: Run) -> list[protocol.ScanComparison]:
        """Pair the validation detections with their labels. Empty unless the format is KITTI."""
        members_by_key = {
            (member.path.parent.name, member.path.stem): member for member in self._members["val"]
        }
        engine = Engine(self.get_model(run))
        comparisons = []
        for sample in self.read_scans("val"):
            stem = Path(sample.name).stem
            if sample.format != "kitti":
                break
            difficulty_info = kitti.read_difficulty_info(members_by_key["label_2", stem])
            projection = kitti.read_projection_matrix(members_by_key["calib", stem])
            detections = detect_sample(engine, sample, min_score=0)
            comparisons.append(
                protocol.ScanComparison.from_boxes(
                    sample.boxes, difficulty_info, detections, projection
                )
            )
        return comparisons


def generate_rows(
    runner: OutdoorRunner, run: Run, all_classes: Sequence[str]
) -> Iterator[list[object]]:
    result = runner.get_result(run)
    comparisons = runner.build_kitti_comparisons(run)
    model_classes = runner.get_model(run).class_names
    metrics = {
        f"AP@{iou}": [
            result["classes"].get(class_name, {}).get(metric_key) for class_name in model_classes
        ]
        for iou, metric_key in ((0.25, "ap25"), (0.5, "ap50"))
    }
    for difficulty_name, level in protocol.DIFFICULTY_LEVELS.items() if comparisons else ():
        metrics[f"R40 {difficulty_name}"] = [
            protocol.compute_kitti_ap(comparisons, class_name, level)
            for class_name in model_classes
        ]
    for metric_name, values in metrics.items():
        mean_ap = fmean([value for value in values if value is not None] or [0])
        yield [
            run.variant or "base",
            metric_name,
            *values,
            *[None] * (len(all_classes) - len(model_classes)),
            mean_ap,
        ]


def main(
    dataset_directory: Annotated[
        Path | None,
        typer.Argument(metavar="DATASET_DIRECTORY", help="By default, simulated streets."),
    ] = None,
    base_classes_csv: Annotated[str, typer.Option("--old")] = "Car,Pedestrian,Cyclist",
    new_classes_csv: Annotated[str, typer.Option("--new")] = "Van,Truck",
    detector: DetectorName = "votenet",
    preset: Preset = "small",
    method: Annotated[list[str] | None, typer.Option(help="By default, branch.")] = None,
    steps: Annotated[int | None, typer.Option(help="Training steps per stage.")] = None,
    work_directory: Annotated[Path, typer.Option("--work")] = Path("runs/outdoor"),
) -> None:
    device = choose_device(Settings().device)
    configure_device(device, Settings().kernels)
    if not dataset_directory:
        dataset_directory = work_directory / "streets"
        for seed, (split, scan_count) in enumerate(SIMULATED_SCAN_COUNTS.items()):
            if not (dataset_directory / split).exists():
                dataset_directory.mkdir(parents=True, exist_ok=True)
                write_files(dataset_directory / split, generate_street_files(scan_count, seed))
    base_classes = base_classes_csv.split(",")
    new_classes = new_classes_csv.split(",")
    runner = OutdoorRunner(
        work_directory / f"{dataset_directory.name}-{steps or 'default'}-steps",
        dataset_directory,
        base_classes + new_classes,
        device,
    )
    has_starter = (detector, preset) == ("votenet", "small")
    network_fields = {"detector": detector, "preset": preset, "pretrained": has_starter}
    base_run = Run(
        tuple(base_classes), dataset="outdoor", settings={"steps": steps}, **network_fields
    )
    runs = [base_run] + [
        base_run.add_increment(
            new_classes, variant=method_name, settings={"method": method_name, "steps": steps}
        )
        for method_name in method or ["branch"]
    ]
    rows = [row for run in runs for row in generate_rows(runner, run, base_classes + new_classes)]
    print_table(
        f"{detector}, {preset}", ["Run", "Figure", *base_classes, *new_classes, "Mean"], rows
    )
    engine = Engine(runner.get_model(runs[-1]))
    samples = [next(scans) for scans in [runner.read_scans("val")] * 8]
    latency_ms = measure_median_ms(
        lambda sample: detect_sample(engine, sample, min_score=0.5), samples
    )
    print(f"{engine.model.preprocessing!r}; one scan in {latency_ms:.0f} ms")
    cost_keys = ("scans", "steps", "core_minutes")
    cost_rows = (
        [run.variant or "base", *map(runner.get_result(run).get, cost_keys)] for run in runs
    )
    print_table("Training", ["Run", "Scans", "Steps", "Core-minutes"], cost_rows)


if __name__ == "__main__":
    typer.run(main)
