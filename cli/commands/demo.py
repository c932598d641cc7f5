"""The demo: detect, learn a class, evaluate and roll back, on a temporary service."""

import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from coteach3d.cli.local_service import run_local_service
from coteach3d.client import Client, Detection
from coteach3d.core.errors import ProblemError
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.io.labels.schema import ScoredBox
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES as OLD_CLASSES
from coteach3d.core.visualization.plot import DEFAULT_COLOUR, HIGHLIGHT_COLOUR, draw_scan

NEW_CLASS = "plant"
CLASSES = [*OLD_CLASSES, NEW_CLASS]
TRAIN_SCAN_COUNT = 40
TEST_SCAN_COUNT = 150
SAMPLE_SEED = 6

APByClass = dict[str, float]  # AP@0.25 by class


def _summarize_detection(detection: Detection) -> str:
    box_counts = Counter(box.label for box in detection.boxes)
    summary = ", ".join(f"{box_count} {label}" for label, box_count in box_counts.items())
    return f"Version {detection.version} finds {summary or 'nothing'}."


def _evaluate_version(client: Client, version: int | None, test_set_path: Path) -> APByClass:
    scores = client.evaluate(test_set_path, version).wait().scores
    return {class_name: score.ap25 for class_name, score in scores.classes.items()}


def _build_score_table(parent_ap: APByClass, candidate_ap: APByClass) -> Table:
    table = Table("AP@0.25 on unseen rooms", "Before", "After")
    mean_aps = (fmean(scores[name] for name in OLD_CLASSES) for scores in (parent_ap, candidate_ap))
    table.add_row(f"{len(OLD_CLASSES)} old classes, mean", *(f"{mean:.1f}" for mean in mean_aps))
    table.add_row(f"{NEW_CLASS} (new)", "unknown", f"{candidate_ap[NEW_CLASS]:.1f}")
    return table


def _save_comparison_figure(
    output_path: Path,
    xyz: np.ndarray,
    detections: list[Detection],
    parent_ap: APByClass,
    candidate_ap: APByClass,
) -> None:
    """Plot the two versions' `detections` on `xyz` [N, 3], next to a bar chart of their AP."""
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    *scan_axes, chart_axes = figure.subplots(1, 3, width_ratios=(5, 5, 3))
    titles = ("Before", f"After learning {NEW_CLASS}")
    for axes, detection, title in zip(scan_axes, detections, titles, strict=True):
        boxes = [ScoredBox(**box.as_json()) for box in detection.boxes]
        draw_scan(axes, xyz, boxes, highlighted_class=NEW_CLASS)
        axes.set_title(f"{title}: version {detection.version}")
    y_positions = np.arange(len(CLASSES))
    colours = [DEFAULT_COLOUR] * len(OLD_CLASSES) + [HIGHLIGHT_COLOUR]
    parent_values = [parent_ap.get(name, 0) for name in CLASSES]
    candidate_values = [candidate_ap[name] for name in CLASSES]
    chart_axes.barh(y_positions - 0.2, parent_values, 0.4, color="#b8c2cc", label="before")
    chart_axes.barh(y_positions + 0.2, candidate_values, 0.4, color=colours, label="after")
    chart_axes.set(
        yticks=y_positions, yticklabels=CLASSES, xlim=(0, 100), title="AP@0.25 on unseen rooms"
    )
    chart_axes.invert_yaxis()
    chart_axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=2, frameon=False)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=110)


def run_demo(output_path: Path) -> None:
    start_time = time.monotonic()
    console = Console(highlight=False, markup=False)
    console.print("Starting the service on an empty data directory, and simulating rooms.")
    with tempfile.TemporaryDirectory() as directory, run_local_service(Path(directory)) as service:
        client = Client(service.url, key="")
        train_set_path = write_dataset(
            Path(directory, "train.zip"), simulate_scans(TRAIN_SCAN_COUNT, 1, CLASSES, [NEW_CLASS])
        )
        test_set_path = write_dataset(
            Path(directory, "test.zip"), simulate_scans(TEST_SCAN_COUNT, 2, CLASSES)
        )
        xyz = next(simulate_scans(1, SAMPLE_SEED, CLASSES, [NEW_CLASS])).scan.xyz

        parent_detection = client.detect(xyz)
        console.print(
            f"POST /detect. {_summarize_detection(parent_detection)} "
            f"It has never seen a {NEW_CLASS}."
        )
        parent_ap = _evaluate_version(client, parent_detection.version, test_set_path)

        console.print(
            f"POST /classes with {TRAIN_SCAN_COUNT} scans. Only their {NEW_CLASS} boxes are read."
        )
        job = client.learn(train_set_path, [NEW_CLASS]).wait()
        console.print(f"The promotion gate: version {job.version} is {job.reason}.")
        candidate_detection = client.detect(xyz)
        console.print(f"POST /detect. {_summarize_detection(candidate_detection)}")
        candidate_ap = _evaluate_version(client, job.version, test_set_path)
        console.print(_build_score_table(parent_ap, candidate_ap))
        _save_comparison_figure(
            output_path, xyz, [parent_detection, candidate_detection], parent_ap, candidate_ap
        )

        restored_version = client.rollback(expected_active=job.version)
        if client.detect(xyz) != parent_detection:
            raise ProblemError(
                f"the detections of version {restored_version} differ after the rollback"
            )
        console.print(
            f"POST /rollback. Version {restored_version} is back, and replies exactly as before."
        )
    console.print(f"Done in {time.monotonic() - start_time:.0f} s. The picture is {output_path}")
