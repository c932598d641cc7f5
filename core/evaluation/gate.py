"""Run the promotion gate: score a candidate and its ancestors on the lineage's check sets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from coteach3d.core.data.scenes import SceneSet, map_class_indices
from coteach3d.core.evaluation.average_precision import APAccumulator
from coteach3d.core.evaluation.evaluate import predict_scenes
from coteach3d.core.evaluation.gate_rules import evaluate_gate
from coteach3d.core.geometry.class_labels import NO_CLASS
from coteach3d.core.inference.engine import Engine
from coteach3d.core.model.model import Model
from coteach3d.core.schemas.evaluation import ClassScore, GateReport


@dataclass(frozen=True, slots=True, eq=False)
class Ancestor:
    version: int
    class_names: Sequence[str]
    load_model: Callable[[], Model] | None  # None if the version was deleted
    check_sets: Sequence[SceneSet]


def _compute_class_scores(
    model: Model, class_names: Sequence[str], check_sets: Sequence[SceneSet]
) -> dict[str, ClassScore]:
    """Score `model` on `class_names`, using each of `check_sets` only for its labelled classes."""
    engine = Engine(model)
    accumulator = APAccumulator(class_names)
    class_indices = map_class_indices(model.class_names, class_names)
    for check_set in check_sets:
        unlabelled_mask = map_class_indices(model.class_names, check_set.class_names) == NO_CLASS
        evaluated_indices = class_indices.copy()
        evaluated_indices[unlabelled_mask] = NO_CLASS
        if (evaluated_indices != NO_CLASS).any():
            for scene, detections in predict_scenes(engine, check_set.relabel_scenes(class_names)):
                accumulator.add_scene(detections, evaluated_indices, scene)
    return accumulator.compute_report().classes


def _get_class_history(class_name: str, lineage: Sequence[Ancestor]) -> list[Ancestor]:
    """Return the prefix of `lineage` that has `class_name`.

    A class that was retired and added again is not compared with versions from before that.
    """
    return list(takewhile(lambda ancestor: class_name in ancestor.class_names, lineage))


def run_gate(
    candidate: Model,
    train_set: SceneSet,
    candidate_check_sets: Sequence[SceneSet],
    lineage: Sequence[Ancestor],
) -> GateReport:
    """Gate `candidate`, which was trained on `train_set`. `lineage` starts at its parent."""
    class_names = candidate.class_names
    histories = {class_name: _get_class_history(class_name, lineage) for class_name in class_names}
    check_sets = list(candidate_check_sets)
    for depth, ancestor in enumerate(lineage):
        for check_set in ancestor.check_sets:
            inherited_names = [
                class_name
                for class_name in check_set.class_names
                if len(histories.get(class_name, ())) > depth
            ]
            check_sets.append(check_set.select_classes(inherited_names))
    baseline_scores: dict[str, dict[int, ClassScore]] = {
        class_name: {} for class_name in class_names
    }
    loadable_histories = {
        class_name: [ancestor for ancestor in history if ancestor.load_model]
        for class_name, history in histories.items()
    }
    for ancestor in lineage:
        # A class's baselines are the newest and the oldest loadable versions that have it.
        baseline_names = [
            class_name
            for class_name, history in loadable_histories.items()
            if history and ancestor in (history[0], history[-1])
        ]
        if baseline_names and ancestor.load_model:
            scores = _compute_class_scores(ancestor.load_model(), baseline_names, check_sets)
            for class_name, score in scores.items():
                baseline_scores[class_name][ancestor.version] = score
    candidate_scores = _compute_class_scores(candidate, class_names, check_sets)
    new_names = [class_name for class_name, history in histories.items() if not history]
    train_subset = train_set.select_classes(new_names).sample_per_class()
    train_scores = _compute_class_scores(candidate, new_names, [train_subset])
    report = evaluate_gate(
        {class_name: candidate_scores.get(class_name) for class_name in class_names},
        baseline_scores,
        train_scores,
    )
    for class_name, result in report.classes.items():
        result.judged_by = sorted(
            {
                "3d boxes" if scene.cameras is None else "2d boxes"
                for check_set in check_sets
                if map_class_indices([class_name], check_set.class_names)[0] != NO_CLASS
                for scene in check_set.scenes[:1]
            }
        )
    return report
