"""The first phase of a training job: parse and check its datasets, and build their scenes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.jobs.options import TrainingOptions, needs_full_check
from coteach3d.core.model.model import Model
from coteach3d.core.validation.uploads import prefix_validation_errors, prefix_validation_warnings
from coteach3d.core.validation.views import check_views
from coteach3d.core.weak_labels.labels import WeakLabels
from coteach3d.core.weak_labels.train_set import filter_trainable_scans
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.weak_labels import get_or_create_weak_labels


@dataclass(frozen=True, slots=True)
class TrainingData:
    scene_set: SceneSet
    class_infos: tuple[ClassInfo, ...]  # of the labelled classes
    validation_set: SceneSet
    weak_labels: WeakLabels | None


def _load_training_set(
    context: JobContext,
    options: TrainingOptions,
    class_names: Sequence[str],
    model: Model,
    weak_labels: WeakLabels | None,
) -> tuple[SceneSet, tuple[ClassInfo, ...]]:
    samples = context.datasets.read_scans(context.job.dataset, options)
    if weak_labels:
        samples = filter_trainable_scans(weak_labels, samples)
    scene_set, summary = load_scenes(
        samples, class_names, model.preprocessing, True, context.registry.scratch_directory
    )
    context.add_warnings(summary.warnings)
    return scene_set, summary.classes


def _load_validation_set(
    context: JobContext, options: TrainingOptions, class_names: Sequence[str], model: Model
) -> SceneSet:
    """Load the validation dataset, if any, labelled for those `class_names` that have a box."""
    if not context.job.validation:
        return SceneSet([], [])
    samples = context.datasets.read_scans(context.job.validation, options.to_validation_options())
    with prefix_validation_errors():
        scene_set, summary = load_scenes(
            samples, class_names, model.preprocessing, False, context.registry.scratch_directory
        )
    if needs_full_check(context.job):
        context.add_warnings(prefix_validation_warnings(summary.warnings))
    box_counts = scene_set.count_boxes_per_class()
    return scene_set.select_classes(
        [class_name for class_name, box_count in box_counts.items() if box_count]
    )


def _cache_scans_with_views(context: JobContext, options: TrainingOptions) -> None:
    """Parse a dataset with 2D supervision, and check it unless the request has."""
    job = context.job
    context.datasets.enable_cache(job.dataset)
    samples = context.datasets.read_scans(job.dataset, options)
    if needs_full_check(job):
        context.add_warnings(check_views(samples, job.classes, options.uses_provided_2d_boxes))
    else:
        deque(samples, maxlen=0)


def prepare_training_data(
    context: JobContext,
    options: TrainingOptions,
    parent_model: Model,
    target_classes: Sequence[str],
    labelled_classes: Sequence[str],
) -> TrainingData:
    """Load the job's datasets. With 2D supervision, check both before generating any label."""
    all_classes = list(dict.fromkeys([*parent_model.class_names, *target_classes]))
    if options.supervision == "2d":
        _cache_scans_with_views(context, options)
        validation_set = _load_validation_set(context, options, all_classes, parent_model)
        weak_labels = get_or_create_weak_labels(context, options, parent_model, [*target_classes])
        scene_set, class_infos = _load_training_set(
            context, options, labelled_classes, parent_model, weak_labels
        )
    else:
        weak_labels = None
        scene_set, class_infos = _load_training_set(
            context, options, labelled_classes, parent_model, None
        )
        validation_set = _load_validation_set(context, options, all_classes, parent_model)
    context.datasets.clear_caches()
    return TrainingData(scene_set, class_infos, validation_set, weak_labels)
