"""The paper's splits of SUN RGB-D or ScanNet.

    python benchmarks/paper_splits.py FOLDER

FOLDER contains both splits as VoteNet, SDCoT or mmdetection3d prepares them. Finished runs are
cached under --work, and not run again.
"""

from functools import cache, reduce
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.io.datasets.research import CLASSES_BY_DATASET
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.model.factory import PRESETS
from coteach3d.core.model.model import Model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.schemas.choices import Preset, TrainingMethod
from coteach3d.core.settings import Settings
from study.runner import ExperimentRunner, Run

SPLITS_BY_DATASET = {
    "sunrgbd": ["10", "5+5", "7+3", "9+1", "5+3+2"],
    "scannet": ["18", "9+9", "14+4", "17+1", "14+2+2"],
}


def reject_pretrained() -> Model:
    raise AssertionError(
        "pretrained must be False: the starter was trained on some of these classes"
    )


def main(
    dataset_directory: Annotated[Path, typer.Argument(metavar="FOLDER")],
    split: Annotated[list[str] | None, typer.Option(help="Such as 5+5; by default, all.")] = None,
    method: TrainingMethod = "branch",
    preset: Preset = "paper",
    steps: Annotated[int | None, typer.Option(help="Training steps per stage.")] = None,
    work_directory: Annotated[Path, typer.Option("--work")] = Path("runs/paper"),
) -> None:
    device = choose_device(Settings().device)
    configure_device(device, Settings().kernels)
    with open_dataset(dataset_directory) as members:
        dataset_format = next(read_dataset(members, DatasetOptions(split="val"))).format
        if dataset_format not in CLASSES_BY_DATASET:
            raise typer.BadParameter(
                f"the dataset format is {dataset_format}; expected sunrgbd or scannet",
                param_hint="FOLDER",
            )
        class_names = sorted(CLASSES_BY_DATASET[dataset_format])

        def load_split(split_name: str) -> SceneSet:
            scans = read_dataset(members, DatasetOptions(split=split_name))
            return load_scenes(
                scans, class_names, PRESETS["votenet", preset][1], split_name == "train"
            )[0]

        scene_loader = cache(lambda *_: (load_split("train"), load_split("val")))
        runner = ExperimentRunner(work_directory, scene_loader, reject_pretrained, device, "")
        steps_tag = f"{steps} steps" if steps else ""
        increment_fields = {
            "variant": f"{method} {steps_tag}".strip(),
            "settings": {"method": method, "steps": steps},
        }
        print("| Split | Base classes | New classes | All (mAP@0.25) |\n|---|---|---|---|")
        for stage_sizes in split or SPLITS_BY_DATASET[dataset_format]:
            stage_boundaries = [0, *accumulate(map(int, stage_sizes.split("+")))]
            base_classes, *stages = (
                tuple(class_names[start:end]) for start, end in pairwise(stage_boundaries)
            )
            base_fields = {"variant": steps_tag, "settings": {"steps": steps}, "pretrained": False}
            base_run = Run(base_classes, preset=preset, dataset=dataset_format, **base_fields)
            run = reduce(
                lambda parent, classes: parent.add_increment(classes, **increment_fields),
                stages,
                base_run,
            )
            ap_by_class = {
                class_name: class_score["ap25"]
                for class_name, class_score in runner.get_result(run)["classes"].items()
            }
            groups = (
                [ap for class_name, ap in ap_by_class.items() if class_name in group]
                for group in (base_classes, class_names[len(base_classes) :], class_names)
            )
            print(
                "|", stage_sizes, *(f"| {fmean(aps):.1f}" if aps else "| -" for aps in groups), "|"
            )


if __name__ == "__main__":
    typer.run(main)
