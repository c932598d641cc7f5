"""Detection and training-step latency of every detector and preset, with ten classes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from coteach3d.core.detectors.cagroup3d.model import CAGroup
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.factory import PRESETS, create_untrained_model
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.schemas.choices import DetectorName, Preset
from coteach3d.core.starter import read_starter_file
from timing.clock import print_table
from timing.detection import measure_detection_ms, resample_scans
from timing.peers import PEER_NAMES, compare_with_peer
from timing.training import measure_step_ms

FOREGROUND_FRACTION = 0.08  # of voxels per class, as in a CAGroup3D trained on real rooms


@torch.no_grad()
def _calibrate_semantic_bias(model: Model, sample: LabelledScan) -> None:
    """Bias the semantic scores as if trained: untrained scores select no voxel to process."""
    assert isinstance(model.detector, CAGroup)
    points = torch.empty(1, model.preprocessing.points, 3)
    model.preprocess_scan(sample.scan, sample.frame).sample_points_into(points[0].numpy())
    logits = model.detector(points.to(model.device)).heads[0].class_logits
    threshold = torch.tensor(model.detector.get_architecture()["config"]["threshold"]).logit()
    model.detector.typed_heads[0].classifier[0][:, -1] += threshold - logits.quantile(
        1 - FOREGROUND_FRACTION, 0
    )


def create_timed_model(
    detector_name: DetectorName, preset: Preset, device: torch.device, scan: LabelledScan
) -> Model:
    torch.manual_seed(0)
    model = replace(
        create_untrained_model(detector_name, preset),
        classes=load_model(read_starter_file(), device).classes[:10],
    )
    model.detector.add_classes(model.classes)
    model.detector.to(device).train(False)
    if detector_name == "cagroup3d":
        _calibrate_semantic_bias(model, scan)
    return model


def time_detectors(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    """Time each detector with random weights. On a CPU, only the `small` preset is trained."""
    device = next(iter(models.values())).device
    arrays = resample_scans(scans, 20_000)

    def generate_rows() -> Iterator[list[object]]:
        for detector_name, preset in PRESETS:
            model = create_timed_model(detector_name, preset, device, scans[0])
            parameter_count = sum(parameter.numel() for parameter in model.detector.parameters())
            should_time_training = preset == "small" or device.type == "cuda"
            yield [
                detector_name,
                preset,
                parameter_count,
                *compare_with_peer(device, partial(measure_detection_ms, model, arrays)),
                measure_step_ms(model, scans[:32], "finetune") if should_time_training else None,
            ]

    columns = [
        "Detector",
        "Preset",
        "Parameters",
        PEER_NAMES[device.type],
        "Ours",
        "Ratio",
        "A step",
    ]
    print_table(
        "One scan of 20,000 points, final boxes out; and a step of 8 scans; ms",
        columns,
        generate_rows(),
    )
