"""In-process detection benchmarks: latency, stages, throughput, and mAP at reduced precision."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from numpy import ndarray

from coteach3d.core import ops
from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.detectors.votenet.backbone import SamplingHierarchy
from coteach3d.core.detectors.votenet.config import VoteNetConfig
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import (
    postprocess_prediction,
    predict_clouds,
)
from coteach3d.core.inference.preparation import PreparedScan, prepare_scan
from coteach3d.core.io.scans.load import DEFAULT_SCAN_OPTIONS, array_to_scan
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.model import Model
from coteach3d.core.ops.backends import load_backend
from coteach3d.core.ops.cuda_graphs import CudaGraphRunner
from timing.clock import measure_median_ms, print_table
from timing.peers import PEER_NAMES, compare_with_peer, is_peer_active, use_float32_backend
from timing.plain_voxels import preprocess_plainly

MAX_TIMED_SCANS = 32
BULK_BATCH_SIZES = {"cpu": 4, "cuda": 64}


def resample_scans(scans: Sequence[LabelledScan], point_count: int) -> list[ndarray]:
    """Resample `scans` to float32 [point_count, 3], in metres. Upsampling adds 5 mm of noise."""
    rng = np.random.default_rng(0)
    selected_scans = scans[:: -(-len(scans) // MAX_TIMED_SCANS)]
    arrays = []
    for xyz in (
        sample.scan.xyz for sample in selected_scans[: 4 if point_count > 100_000 else None]
    ):
        with_replacement = point_count > len(xyz)
        sampled_xyz = xyz[rng.choice(len(xyz), point_count, replace=with_replacement)]
        arrays.append(
            (sampled_xyz + with_replacement * rng.normal(0, 0.005, sampled_xyz.shape)).astype(
                np.float32
            )
        )
    return arrays


def _override_input_size(model: Model, point_count: int) -> Model:
    """Return `model`; a `paper` model takes all the points if `point_count` is 40,000."""
    if model.preprocessing.points < 20_000 or point_count != 40_000:
        return model
    return replace(
        model, preprocessing=model.preprocessing.model_copy(update={"points": point_count})
    )


def _preprocess_array(model: Model, xyz: ndarray) -> PreparedScan:
    return prepare_scan(
        array_to_scan(xyz, DEFAULT_SCAN_OPTIONS), DEFAULT_SCAN_OPTIONS, model.preprocessing
    )


def _select_preprocessing(model: Model) -> Callable[[ndarray], PreparedScan]:
    """Return the baseline's preprocessing if its operators are in use, and otherwise ours."""
    if is_peer_active(model.device):
        return lambda xyz: PreparedScan(preprocess_plainly(xyz, model.preprocessing), [])
    return partial(_preprocess_array, model)


def measure_detection_ms(model: Model, arrays: Sequence[ndarray]) -> float:
    preprocess_array = _select_preprocessing(model)
    engine = Engine(model)

    def detect_array(xyz: ndarray) -> object:
        prepared_scan = preprocess_array(xyz)
        return postprocess_prediction(prepared_scan, *predict_clouds(engine, [prepared_scan.cloud]))

    return measure_median_ms(detect_array, arrays)


def time_single_scan(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    device = next(iter(models.values())).device
    arrays_by_point_count = {
        point_count: resample_scans(scans, point_count)
        for point_count in (20_000, 40_000, 200_000, 2_000_000)
    }
    rows = (
        [
            model_name,
            point_count,
            *compare_with_peer(
                device,
                partial(measure_detection_ms, _override_input_size(model, point_count), arrays),
            ),
        ]
        for model_name, model in models.items()
        for point_count, arrays in arrays_by_point_count.items()
    )
    columns = ["Model", "Points", PEER_NAMES[device.type], "Ours", "Ratio"]
    print_table("One scan, host array in, final boxes out, ms", columns, rows)


@torch.no_grad()
def _measure_stages_ms(model: Model, arrays: Sequence[ndarray]) -> list[float]:
    """Return each stage's latency, as the difference between two partial forward passes."""
    levels = VoteNetConfig.model_validate(model.detector.get_architecture()["config"]).levels
    prepared_scans = [_preprocess_array(model, xyz) for xyz in arrays]
    samples = []
    for prepared_scan in prepared_scans:
        samples.append(torch.empty(1, model.preprocessing.points, 3))
        prepared_scan.cloud.sample_points_into(samples[-1][0].numpy())
    partial_forwards = (
        lambda xyz: ops.farthest_point_sample(xyz, levels[0].centers),
        lambda xyz: SamplingHierarchy.from_points(xyz, levels).seeds,
        lambda xyz: model.detector(xyz).heads[0].center,
    )
    engine = Engine(model)
    cumulative_ms = [
        measure_median_ms(CudaGraphRunner(partial_forward, model.device), samples)
        for partial_forward in partial_forwards
    ]
    cumulative_ms.append(
        measure_median_ms(
            lambda prepared_scan: postprocess_prediction(
                prepared_scan, predict_clouds(engine, [prepared_scan.cloud])[0], 0.5
            ),
            prepared_scans,
        )
    )
    preprocessing_ms = measure_median_ms(lambda xyz: _preprocess_array(model, xyz), arrays)
    return [preprocessing_ms, *np.diff(cumulative_ms, prepend=0).tolist()]


def time_stages(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    columns = ["Model", "Preprocessing", "Sampling", "Neighbours", "Network", "Boxes"]
    rows = (
        [model_name, *_measure_stages_ms(model, resample_scans(scans, 20_000))]
        for model_name, model in models.items()
    )
    print_table("Stages of one scan of 20,000 points, ms", columns, rows)


def measure_bulk_ms(model: Model, arrays: Sequence[ndarray]) -> float:
    """Return the time per scan when threads preprocess `arrays` and inference is batched."""
    batch_size = BULK_BATCH_SIZES[model.device.type]
    engine = Engine(model, batch_size).warm_up()
    preprocess_array = _select_preprocessing(model)

    def preprocess_batch(batch_arrays: Sequence[ndarray]) -> list[PreparedScan]:
        return list(map(preprocess_array, batch_arrays))

    def measure_scan_ms(scan_count: int) -> float:
        start_time = time.perf_counter()
        input_arrays = list(islice(cycle(arrays), scan_count))
        with ThreadPoolExecutor(min(6, torch.get_num_threads())) as pool:
            for prepared_scans in pool.map(
                preprocess_batch,
                (
                    input_arrays[index : index + batch_size]
                    for index in range(0, scan_count, batch_size)
                ),
            ):
                predictions = predict_clouds(
                    engine, [prepared_scan.cloud for prepared_scan in prepared_scans]
                )
                for prepared_scan, prediction in zip(prepared_scans, predictions, strict=True):
                    postprocess_prediction(prepared_scan, prediction)
        return 1000 * (time.perf_counter() - start_time) / scan_count

    return measure_scan_ms(
        batch_size * max(4, round(2000 / measure_scan_ms(2 * batch_size) / batch_size))
    )


def time_bulk(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    device = next(iter(models.values())).device

    def generate_rows() -> Iterator[list[object]]:
        for model_name, model in models.items():
            for point_count in (20_000, 40_000):
                *times_ms, ratio = compare_with_peer(
                    device,
                    partial(
                        measure_bulk_ms,
                        _override_input_size(model, point_count),
                        resample_scans(scans, point_count),
                    ),
                )
                yield [
                    model_name,
                    point_count,
                    *(time_ms and 1000 / time_ms for time_ms in times_ms),
                    ratio,
                ]

    columns = ["Model", "Points", PEER_NAMES[device.type], "Ours", "Ratio"]
    print_table(
        f"Batches of {BULK_BATCH_SIZES[device.type]}, the same work, scans a second",
        columns,
        generate_rows(),
    )


def time_branches(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    def build_row(model_name: str, model: Model) -> list[object]:
        detector = deepcopy(model.detector)
        new_classes = [ClassInfo(f"new {index}", 1, (1, 1, 1)) for index in range(10)]
        for class_info in new_classes:
            detector.add_head([class_info], [])
        extended_model = replace(model, detector=detector, classes=(*model.classes, *new_classes))
        base_ms, extended_ms = (
            measure_detection_ms(timed_model, resample_scans(scans, 20_000))
            for timed_model in (model, extended_model)
        )
        return [model_name, base_ms, extended_ms, extended_ms / base_ms]

    columns = ["Model", "Before", "After", "Ratio"]
    print_table(
        "Ten increments, one scan of 20,000 points, ms",
        columns,
        map(build_row, models, models.values()),
    )


def compare_precision_map(models: Mapping[str, Model], scans: Sequence[LabelledScan]) -> None:
    class_names = sorted({box.label for sample in scans for box in sample.boxes})

    def build_row(model_name: str, model: Model) -> list[object]:
        scene_set, _ = load_scenes(scans, class_names, model.preprocessing, training=False)
        optimised_report = evaluate_model(model, scene_set)
        with use_float32_backend(load_backend("reference")):
            reference_report = evaluate_model(model, scene_set)
        return [
            model_name,
            *(
                f"{mean_ap:.2f}"
                for report in (reference_report, optimised_report)
                for mean_ap in (report.map25, report.map50)
            ),
        ]

    columns = ["Model", "Plain float32, @0.25", "@0.5", "Ours, @0.25", "@0.5"]
    print_table(
        "mAP of the timed models on these scans", columns, map(build_row, models, models.values())
    )
