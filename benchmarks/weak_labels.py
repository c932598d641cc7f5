"""The tables of docs/results/weak-labels.md.

    python benchmarks/weak_labels.py ROOMS

ROOMS contains the datasets train/, weak/ and val/. Finished runs are cached under --work, shared
with the accuracy study: its 5+5 base is the parent model, and its increment is the baseline.
"""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import torch
import typer
from accuracy import PRETRAINING_STEPS, create_scene_loader

from coteach3d.core import ops
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.projection import compute_iou_2d, get_box_corners, project_to_2d_box
from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.settings import Settings
from coteach3d.core.starter.build import train_starter
from study.plan import BASE_CLASSES, NEW_CLASSES, build_run_chain
from study.runner import Result
from study.weak_runner import BASE_RUN, WeakLabelRunner

MIN_MATCH_IOU = 0.25  # IoU of a 2D box with a projected ground-truth box
FEATURES_MODE = {"image_model": "for_features"}
NAMES_MODE = {"image_model": "for_boxes"}
SDCOT_SETTINGS = {"method": "sdcot++", "steps": 400}
SETTINGS_BY_RUN: dict[str, dict[str, Any] | None] = {
    "boxes": {},
    "names": {"weak": NAMES_MODE},
    "3D boxes, every scan": None,
    "boxes, no refinement": {"weak": {"refine": False}},
    "boxes, with transfer": {"weak": FEATURES_MODE},
    "boxes, no presence": {"weak": {"presence": 0}},
    "names, no transfer": {"weak": NAMES_MODE | {"transfer": 0}},
    "boxes, sdcot++": SDCOT_SETTINGS,
    "boxes, sdcot++, even distillation": SDCOT_SETTINGS
    | {"distillation": {"targets": {"class": 1, "features": 1}}},
}


def _unpack_boxes(packed_boxes: np.ndarray) -> Boxes:
    return Boxes.unpack(torch.from_numpy(packed_boxes).float())


def print_refinement(runner: WeakLabelRunner, split: str) -> None:
    """Print the IoU before and after refinement. Matching is in 2D, so neither 3D box biases it."""
    lifted_labels = runner.get_lifted_labels(split, "where_needed")
    iou_pairs_by_class = {class_name: [] for class_name in NEW_CLASSES}
    for sample in read_dataset(list_directory_members(runner.dataset_directory / split)):
        scan_labels = lifted_labels.scans[sample.name]
        for box_index, class_index in enumerate(scan_labels.label):
            packed_boxes = boxes_to_array(
                [box for box in sample.boxes if box.label == NEW_CLASSES[class_index]]
            )
            gt_boxes = _unpack_boxes(sample.frame.boxes_to_canonical(packed_boxes))
            projected_gt_boxes = project_to_2d_box(
                get_box_corners(gt_boxes),
                torch.tensor(scan_labels.cameras[scan_labels.view[box_index]]).float(),
            )
            projected_iou = compute_iou_2d(
                projected_gt_boxes, torch.from_numpy(scan_labels.xyxy[box_index])
            )
            if (projected_iou > MIN_MATCH_IOU).any():
                predicted_boxes = _unpack_boxes(
                    np.stack([scan_labels.coarse[box_index], scan_labels.box[box_index]])
                )
                iou = ops.box_iou(predicted_boxes[None], gt_boxes[None])[
                    0, :, projected_iou.argmax()
                ]
                iou_pairs_by_class[NEW_CLASSES[class_index]].append(100 * iou.numpy())
    print(f"\n| {split} | Boxes | Coarse IoU | Refined | Gain |\n|---|---|---|---|---|")
    iou_pairs_by_class["all"] = [
        pair for class_name in NEW_CLASSES for pair in iou_pairs_by_class[class_name]
    ]
    for class_name, ious in iou_pairs_by_class.items():
        coarse_iou, refined_iou = np.mean(ious, axis=0)
        print(
            f"| {class_name} | {len(ious)} | {coarse_iou:.1f} | {refined_iou:.1f} "
            f"| {refined_iou - coarse_iou:+.1f} |"
        )


def _compute_mean_ap(result: Result, class_names: tuple[str, ...], metric: str = "ap25") -> float:
    return fmean(result["classes"][class_name][metric] for class_name in class_names)


def _format_row(run_name: str, result: Result, base_map: float, supervised_map: float) -> str:
    old_map = _compute_mean_ap(result, BASE_CLASSES)
    new_map = _compute_mean_ap(result, NEW_CLASSES)
    per_class_ap = " / ".join(
        f"{result['classes'][class_name]['ap25']:.0f}" for class_name in NEW_CLASSES
    )
    cells = (
        f"{old_map:.1f} ({old_map / base_map:.0%})",
        f"{new_map:.1f} ({new_map / supervised_map:.0%})",
        per_class_ap,
        f"{_compute_mean_ap(result, NEW_CLASSES, 'ap50'):.1f}",
        "" if result["gate"] is None else "; ".join(result["gate"]) or "passed",
        f"{result['steps']:,}",
        f"{result['minutes']:.1f}",
    )
    return f"| {run_name} | {' | '.join(cells)} |"


def main(
    rooms_directory: Annotated[Path, typer.Argument(metavar="ROOMS")],
    work_directory: Annotated[Path, typer.Option("--work")] = Path("runs/accuracy"),
    run: Annotated[list[str] | None, typer.Option(help="By default, all.")] = None,
    tune: Annotated[bool, typer.Option(help="Score on a third of train, not on val.")] = False,
    train: Annotated[bool, typer.Option(help="With --no-train, print cached results only.")] = True,
) -> None:
    device = choose_device(Settings().device)
    pretrained_path = work_directory / "pretrained.safetensors"
    configure_device(device, Settings().kernels)

    def load_pretrained() -> Model:
        for _ in (
            ()
            if pretrained_path.exists()
            else train_starter(pretrained_path, device, PRETRAINING_STEPS, NEW_CLASSES)
        ):
            pass
        return load_model(pretrained_path.read_bytes(), device)

    runner = WeakLabelRunner(
        work_directory,
        rooms_directory,
        create_scene_loader(rooms_directory, tune),
        load_pretrained,
        device,
        tune,
    )
    results = {"3D boxes": runner.get_result(build_run_chain((5, 5)))}
    results |= {
        run_name: runner.get_weak_result(run_name, SETTINGS_BY_RUN[run_name], train)
        for run_name in run or SETTINGS_BY_RUN
    }
    base_map = _compute_mean_ap(runner.get_result(BASE_RUN), BASE_CLASSES)
    supervised_map = _compute_mean_ap(results["3D boxes"], NEW_CLASSES)
    print("| From | Old (kept) | New (of 3D) | By class | IoU 0.5 | Gate | Steps | Minutes |")
    print("|---" * 8 + "|")
    for run_name, result in results.items():
        print(
            _format_row(run_name, result, base_map, supervised_map)
            if result
            else f"| {run_name} | not measured |"
        )
    for split in () if run else ("train",) if tune else ("train", "val"):
        print_refinement(runner, split)


if __name__ == "__main__":
    typer.run(main)
