"""The detection pipeline: preprocess a scan, predict, and postprocess into boxes and warnings.

Only `predict_clouds` uses the engine. The other two stages are thread-safe.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np

from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.preparation import PreparedScan, prepare_scan
from coteach3d.core.inference.scored_boxes import array_to_scored_boxes
from coteach3d.core.inference.tile_merging import RawDetections, merge_tile_detections
from coteach3d.core.io.labels.schema import ScoredBox
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.load import DEFAULT_SCAN_OPTIONS
from coteach3d.core.io.types import Scan
from coteach3d.core.model.model import Model
from coteach3d.core.preprocessing.clouds import PreprocessedCloud
from coteach3d.core.schemas import detection
from coteach3d.core.schemas.base import SERVER_CONFIG
from coteach3d.core.schemas.choices import Unit, UpAxis
from coteach3d.core.schemas.detection import DEFAULT_MIN_SCORE


@dataclass(frozen=True, slots=True)
class Prediction:
    """The output of `model` for `cloud`.

    Tiles are not yet merged, so that the consumer's thread merges them, not the engine's.
    """

    model: Model
    cloud: PreprocessedCloud
    input_detections: list[RawDetections]  # one for each of `cloud.network_inputs`

    def merge_tiles(self) -> RawDetections:
        """Return the detections of the whole cloud, with one box per object."""
        return merge_tile_detections(self.cloud, self.input_detections, self.model.preprocessing)


class Detections(detection.Detections):
    """The result of a detection. Its JSON is also a valid label file."""

    model_config = SERVER_CONFIG

    boxes: list[ScoredBox]  # type: ignore[assignment]
    unit: Unit
    up: UpAxis


def predict_clouds(engine: Engine, clouds: Sequence[PreprocessedCloud]) -> list[Prediction]:
    """Run `engine` on the network inputs of `clouds`, in batches of `engine.max_batch_size`."""
    network_inputs = (network_input for cloud in clouds for network_input in cloud.network_inputs)
    input_detections = (
        detections
        for batch in batched(network_inputs, engine.max_batch_size)
        for detections in engine.predict_batch(batch)
    )
    return [
        Prediction(engine.model, cloud, list(islice(input_detections, len(cloud.network_inputs))))
        for cloud in clouds
    ]


def postprocess_prediction(
    prepared_scan: PreparedScan, prediction: Prediction, min_score: float = DEFAULT_MIN_SCORE
) -> Detections:
    """Return the boxes with at least `min_score`, in the scan's frame, by descending score."""
    cloud = prepared_scan.cloud
    raw_detections = prediction.merge_tiles()
    # In float32, `min_score` would be rounded before the comparison.
    scores = raw_detections.scores.max(-1).astype(np.float64)
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= min_score)]
    labels = raw_detections.scores[order].argmax(-1)
    is_facing = np.array([class_info.yaw_is_facing for class_info in prediction.model.classes])
    boxes = array_to_scored_boxes(
        cloud.boxes_to_scan_frame(raw_detections.boxes[order], is_facing[labels]).round(6),
        labels,
        scores[order],
        prediction.model.class_names,
        cloud.frame,
    )
    return Detections(
        boxes=boxes,
        warnings=prepared_scan.warnings,
        unit=cloud.frame.unit,
        up=cloud.frame.up,
        pose=cloud.frame.pose,
        estimated=list(cloud.frame.estimated),
    )


def make_empty_detections(options: ReadingOptions) -> Detections:
    """Return the result for a scan whose reading raised BlankScanError."""
    return Detections(
        boxes=[],
        warnings=["the scan has no finite points, as from a covered lens"],
        unit=options.unit or "m",
        up=options.up or "z",
        pose=options.pose,
    )


def detect_objects(
    engine: Engine,
    scan: Scan,
    options: ReadingOptions = DEFAULT_SCAN_OPTIONS,
    min_score: float = DEFAULT_MIN_SCORE,
) -> Detections:
    """Run the whole pipeline on `scan`, and return the boxes with at least `min_score`."""
    prepared_scan = prepare_scan(scan, options, engine.model.preprocessing)
    (prediction,) = predict_clouds(engine, [prepared_scan.cloud])
    return postprocess_prediction(prepared_scan, prediction, min_score)
