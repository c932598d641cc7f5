"""Accuracy on scans with outliers, a tilt or another unit, sent with no options.

python benchmarks/robustness.py ROOMS/val [--url URL] [--only NAME ...] [--repeats N]

The scans must be single frames in metres, with z up. A refused scan counts as one with no boxes.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from perturbations import PERTURBATIONS, Perturbation, PerturbedScan

from coteach3d.client import Client
from coteach3d.core.data.scenes import Scene, map_class_indices
from coteach3d.core.errors import BadInputError
from coteach3d.core.evaluation.average_precision import APAccumulator
from coteach3d.core.geometry.frames import METRES_PER_UNIT, Frame
from coteach3d.core.inference.tile_merging import RawDetections
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.local import Detector
from coteach3d.core.preprocessing.clouds import PreprocessedCloud
from coteach3d.core.schemas.detection import DEFAULT_MIN_SCORE
from timing.clock import print_table

MIN_SCORE = 0.005
MAX_GRAVITY_ERROR = math.radians(10)  # for a frame to count as read right
COLUMNS = [
    "Scans",
    "mAP@0.25",
    "Precision",
    "Recall",
    "Rejected, %",
    "Wrong frame, %",
    "Count changed, %",
]


def _convert_to_clean_frame(
    response: Any, scan: PerturbedScan, class_names: Sequence[str]
) -> tuple[RawDetections, bool]:
    """Return the boxes of `response` in the clean scan's frame, and whether its frame is right."""
    frame = Frame(response.unit, response.up, response.pose)
    scale = np.linalg.norm(scan.clean_from_scan[0])
    boxes = np.zeros((len(response.boxes), 7), np.float32)
    scores = np.zeros((len(boxes), len(class_names)), np.float32)
    for index, box in enumerate(response.boxes):
        x, y, _ = scan.clean_from_scan @ frame.yaw_to_rotation(box.yaw)[:, 0]
        center = scan.clean_from_scan @ box.center
        boxes[index] = (*center, *np.multiply(box.size, scale), math.atan2(y, x))
        scores[index] = [box.score * (box.label == class_name) for class_name in class_names]
    boxes[:, 2] -= scan.get_height_offset(boxes[:, :3])
    up_cosine = (scan.clean_from_scan @ frame.get_gravity_alignment()[2])[2] / scale
    is_unit_correct = math.isclose(METRES_PER_UNIT[frame.unit], scale, rel_tol=1e-6)
    return RawDetections(boxes, scores), is_unit_correct and up_cosine > math.cos(MAX_GRAVITY_ERROR)


def _score_perturbation(
    detect: Callable[..., Any], samples: Sequence[LabelledScan], perturb: Perturbation, seed: int
) -> tuple[list[float], list[Counter[int]]]:
    """Return the metrics of COLUMNS, but for the last, and each scan's box counts by class."""
    class_names = sorted({box.label for sample in samples for box in sample.boxes})
    accumulator = APAccumulator(class_names)
    cloud = PreprocessedCloud(np.zeros((1, 3), np.float32), np.zeros(3), Frame())
    rejected_count = wrong_frame_count = 0
    box_counts = []
    for sample_index, sample in enumerate(samples):
        xyz = sample.scan.xyz
        if seed:  # dropping 2% of the points makes the network sample others
            xyz = xyz[np.random.default_rng([seed, sample_index]).random(len(xyz)) < 0.98]
        scan = perturb(xyz, np.random.default_rng([seed, sample_index, 1]))
        try:
            response = detect(scan.xyz.astype(np.float32), min_score=MIN_SCORE)
            detections, is_frame_correct = _convert_to_clean_frame(response, scan, class_names)
            wrong_frame_count += not is_frame_correct
        except BadInputError:
            detections = RawDetections(
                np.zeros((0, 7), np.float32), np.zeros((0, len(class_names)))
            )
            rejected_count += 1
        labels = map_class_indices([box.label for box in sample.boxes], class_names)
        scene = Scene(sample.name, cloud, boxes_to_array(sample.boxes).astype(np.float32), labels)
        accumulator.add_scene(detections, np.arange(len(class_names)), scene)
        box_counts.append(Counter(np.nonzero(detections.scores >= DEFAULT_MIN_SCORE)[1].tolist()))
    report = accumulator.compute_report()
    true_count, false_count, gt_count = np.sum(
        [(score.found, score.false, score.boxes) for score in report.classes.values()], axis=0
    )
    fractions = [
        true_count / max(true_count + false_count, 1),
        true_count / gt_count,
        rejected_count / len(samples),
        wrong_frame_count / len(samples),
    ]
    return [report.map25, *(100 * fraction for fraction in fractions)], box_counts


def generate_rows(
    detect: Callable[..., Any], samples: Sequence[LabelledScan], names: Sequence[str], repeats: int
) -> Iterator[list[Any]]:
    """Yield the means over `repeats`. The last column compares box counts by class."""
    clean_counts: list[Counter[int]] = []
    for name in dict.fromkeys(["clean", *names]):
        results = [
            _score_perturbation(detect, samples, PERTURBATIONS[name], seed)
            for seed in range(repeats)
        ]
        box_counts = [counts for _, scan_counts in results for counts in scan_counts]
        clean_counts = clean_counts or box_counts
        changed_percent = 100 * np.mean(np.not_equal(box_counts, clean_counts))
        yield [
            name,
            *np.mean([metrics for metrics, _ in results], axis=0).tolist(),
            changed_percent,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--url", help="a running service; by default, the starter in this process")
    parser.add_argument("--only", nargs="+", choices=PERTURBATIONS, default=list(PERTURBATIONS))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    with open_dataset(arguments.scans) as members:
        samples = list(read_dataset(members, DatasetOptions(unit="m", up="z")))
    detect = Client(arguments.url).detect if arguments.url else Detector().detect
    rows = generate_rows(detect, samples, arguments.only, arguments.repeats)
    print_table(f"{len(samples)} scans, with no options", COLUMNS, rows)


if __name__ == "__main__":
    main()
