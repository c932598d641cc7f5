"""Workloads with published baselines: `paper` networks on 20,000 points."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.model import Model
from timing.clock import print_table
from timing.detection import BULK_BATCH_SIZES, measure_bulk_ms, measure_detection_ms, resample_scans
from timing.detectors import create_timed_model
from timing.peers import PEER_NAMES, compare_with_peer
from timing.training import measure_step_ms

TRAINING_SCAN_COUNT = 32


def time_headline_workloads(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    """Time networks with random weights and ten classes. On a CPU, use the `small` preset."""
    device = next(iter(models.values())).device
    preset = "paper" if device.type == "cuda" else "small"
    arrays = resample_scans(scans, 20_000)
    train_scans = scans[:: -(-len(scans) // TRAINING_SCAN_COUNT)]

    def generate_rows() -> Iterator[list[object]]:
        votenet = create_timed_model("votenet", preset, device, scans[0])
        yield [
            "One scan, VoteNet, ms",
            *compare_with_peer(device, partial(measure_detection_ms, votenet, arrays)),
        ]
        *times_ms, ratio = compare_with_peer(device, partial(measure_bulk_ms, votenet, arrays))
        rates = (time_ms and 1000 / time_ms for time_ms in times_ms)
        yield [f"Batches of {BULK_BATCH_SIZES[device.type]}, VoteNet, scans/s", *rates, ratio]
        for method in ("base", "sdcot++", "branch"):
            measure_step = partial(measure_step_ms, votenet, train_scans, method)
            yield [
                f"One {method} step of 8 scans, VoteNet, ms",
                *compare_with_peer(device, measure_step),
            ]
        for detector_name in ("3detr", "cagroup3d"):
            model = create_timed_model(detector_name, preset, device, scans[0])
            measure_scan = partial(measure_detection_ms, model, arrays)
            yield [f"One scan, {detector_name}, ms", *compare_with_peer(device, measure_scan)]

    columns = ["Work", PEER_NAMES[device.type], "Ours", "Ratio"]
    print_table(f"Preset {preset}, scans of 20,000 points", columns, generate_rows())
