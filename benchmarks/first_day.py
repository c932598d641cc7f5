"""End-to-end training with default settings: an empty data directory and 40 out-of-domain scans.

    python benchmarks/first_day.py

The scans are from a simulated LiDAR; the starter was trained on depth cameras. It has the class
chair, but not plant or kettle (under 20 cm). The exit code is 1 if the version is not promoted,
or /detect misses a class.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import typer

from coteach3d.cli.local_service import run_local_service
from coteach3d.client import Client
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.ops.devices import choose_device
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.furniture import CLASSES
from coteach3d.core.simulation.scanner import simulate_scans
from timing.clock import print_table
from timing.hardware import describe_hardware

TARGET_CLASSES = ["kettle", "chair", "plant"]
TRAIN_SCAN_COUNT = 40
TEST_SCAN_COUNT = 60


def main(seed: int = 1) -> None:
    with (
        tempfile.TemporaryDirectory() as directory_name,
        run_local_service(Path(directory_name)) as service,
    ):
        directory = Path(directory_name)
        client = Client(service.url)
        test_scans = list(
            simulate_scans(TEST_SCAN_COUNT, seed + 100, CLASSES, TARGET_CLASSES, "lidar")
        )
        train_set_path = write_dataset(
            directory / "train.zip",
            simulate_scans(TRAIN_SCAN_COUNT, seed, CLASSES, TARGET_CLASSES, "lidar"),
        )
        start_time = time.monotonic()
        job = client.train(train_set_path, TARGET_CLASSES).wait()
        minutes = (time.monotonic() - start_time) / 60
        detected_classes = set()
        for sample in test_scans:
            detected_classes |= {
                box.label
                for box in client.detect(sample.scan.xyz).boxes
                for gt_box in sample.boxes
                if box.label == gt_box.label
                and np.linalg.norm(np.subtract(box.center, gt_box.center)) < min(gt_box.size) / 2
            }
        evaluation_job = client.evaluate(
            write_dataset(directory / "test.zip", test_scans), job.version
        )
        scores = evaluation_job.wait().scores.classes
    print(describe_hardware(choose_device(Settings().device)))
    print(f"{minutes:.1f} minutes; {job.reason}")
    columns = ("boxes", "ap25", "found", "false")
    rows = (
        [class_name, *(getattr(scores[class_name], column) for column in columns)]
        for class_name in TARGET_CLASSES
    )
    print_table(
        f"On {TEST_SCAN_COUNT} other scans", ["Class", "Boxes", "AP@0.25", "Found", "False"], rows
    )
    print(f"/detect found {', '.join(sorted(detected_classes)) or 'nothing'}")
    sys.exit(not job.promoted or detected_classes != set(TARGET_CLASSES))


if __name__ == "__main__":
    typer.run(main)
