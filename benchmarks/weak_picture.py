"""The picture in docs/guides/weak-labels.md: `python benchmarks/weak_picture.py OUT.png`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import torch
import typer
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from coteach3d.core.geometry.rotations import make_axis_rotation
from coteach3d.core.io.archives import list_directory_members, write_files
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.model.serialization import load_model
from coteach3d.core.simulation.rgbd_frames import generate_rgbd_files, simulate_rgbd_frame
from coteach3d.core.starter import build, read_starter_file
from coteach3d.core.starter.refiner import load_refiner
from coteach3d.core.training.config import WeakSupervisionConfig
from coteach3d.core.visualization.plot import HIGHLIGHT_COLOUR, draw_scan
from coteach3d.core.weak_labels.detector_2d import Teacher2D
from coteach3d.core.weak_labels.filtering import filter_pseudo_labels
from coteach3d.core.weak_labels.labels import WeakLabels
from coteach3d.core.weak_labels.lifting import lift_boxes_to_3d


def main(
    output_path: Annotated[Path, typer.Argument(metavar="OUT")],
    target_class: Annotated[str, typer.Option("--subject")] = "table",
    seed: int = 0,
) -> None:
    rgbd_frame = simulate_rgbd_frame(target_class, build.STARTER_CLASSES, seed, 0)
    starter = load_model(read_starter_file(), torch.device("cpu"))
    with TemporaryDirectory() as directory_name:
        directory = write_files(Path(directory_name), generate_rgbd_files([rgbd_frame]))
        (scan,) = read_dataset(list_directory_members(directory), with_views=True)
    teacher = Teacher2D([target_class], [], WeakSupervisionConfig(), image_model=None)
    lifted_scans = {
        scan.name: lift_boxes_to_3d(scan, teacher, load_refiner(starter), starter.preprocessing)
    }

    figure = Figure((13, 3.8), layout="tight")
    image_axes, *scan_axes = figure.subplots(1, 3)
    image_axes.imshow(rgbd_frame.image, interpolation="lanczos")
    image_axes.set(title="Image and 2D box", xticks=[], yticks=[])
    for left, top, right, bottom in lifted_scans[scan.name].xyxy:
        box_size = (right - left, bottom - top)
        image_axes.add_patch(
            Rectangle((left, top), *box_size, fill=False, color=HIGHLIGHT_COLOUR, linewidth=2)
        )
    gt_boxes = [box for box in rgbd_frame.labelled_scan.boxes if box.label == target_class]
    x, y, _ = gt_boxes[0].center - rgbd_frame.camera.position
    rotation = make_axis_rotation(2, angle := 1 - np.arctan2(y, x))  # view from beside the camera
    near_mask = np.linalg.norm(scan.scan.xyz - gt_boxes[0].center, axis=1) < 1.8

    def rotate_box(box: Box, label: str) -> Box:
        return Box(
            label=label, center=tuple(rotation @ box.center), size=box.size, yaw=box.yaw + angle
        )

    for axes, stage in zip(scan_axes, ("coarse", "refined"), strict=True):
        weak_config = WeakSupervisionConfig(refine=stage == "refined")
        pseudo_labelled_scan = filter_pseudo_labels(
            WeakLabels([target_class], lifted_scans, False), weak_config
        ).apply_to_scan(scan)
        boxes = [rotate_box(box, "true") for box in gt_boxes] + [
            rotate_box(box, stage) for box in pseudo_labelled_scan.boxes
        ]
        draw_scan(axes, scan.scan.xyz[near_mask] @ rotation.T, boxes, highlighted_class=stage)
        for text in list(axes.texts):
            text.remove()
        axes.set_title(f"The {stage} box (red), and the true one (blue)")
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    typer.run(main)
