"""Evaluate a model on labelled scenes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

from coteach3d.core.data.scenes import Scene, SceneSet, map_class_indices
from coteach3d.core.evaluation.average_precision import APAccumulator
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import predict_clouds
from coteach3d.core.inference.tile_merging import RawDetections
from coteach3d.core.model.model import Model
from coteach3d.core.schemas.evaluation import EvaluationReport


def predict_scenes(
    engine: Engine, scenes: Iterable[Scene]
) -> Iterator[tuple[Scene, RawDetections]]:
    """Yield each of `scenes` with its detections, in batches of `engine.max_batch_size`."""
    for batch in batched(scenes, engine.max_batch_size):
        predictions = predict_clouds(engine, [scene.cloud for scene in batch])
        for scene, prediction in zip(batch, predictions, strict=True):
            yield scene, prediction.merge_tiles()


def score_scenes(
    model: Model, class_names: Sequence[str], scenes: Iterable[Scene]
) -> EvaluationReport:
    """Evaluate `model` on `class_names` only, which the labels of `scenes` index."""
    accumulator = APAccumulator(class_names)
    class_indices = map_class_indices(model.class_names, class_names)
    for scene, detections in predict_scenes(Engine(model), scenes):
        accumulator.add_scene(detections, class_indices, scene)
    return accumulator.compute_report()


def evaluate_model(model: Model, scene_set: SceneSet) -> EvaluationReport:
    return score_scenes(model, scene_set.class_names, scene_set.scenes)
