"""The training phase that base and increment jobs share: load, split and train."""

from collections.abc import Sequence
from functools import partial

from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.data.split import split_scenes
from coteach3d.core.jobs.options import TrainingOptions
from coteach3d.core.model.model import Model
from coteach3d.core.registry.db.schema import CheckSetSource
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import Trainer
from coteach3d.core.verification.training import verify_training
from coteach3d.core.weak_labels.train_set import (
    build_2d_check_set,
    build_region_table,
    count_scenes_with_boxes,
)
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.prepare import prepare_training_data
from coteach3d.worker.jobs.publish import CheckSetDraft, VersionDraft
from coteach3d.worker.jobs.train_loop import run_training_loop

GATE_2D_ONLY_WARNING = (
    "with no ground-truth 3D boxes, the gate evaluates the target classes on held-out 2D boxes, "
    "which barely constrain depth; a `validation` dataset gives a more reliable result"
)


def train_classes(
    context: JobContext,
    options: TrainingOptions,
    parent_model: Model,
    target_classes: Sequence[str],
    labelled_classes: Sequence[str],
    replay_sets: Sequence[SceneSet] = (),
) -> tuple[VersionDraft, TrainingConfig]:
    """Train a copy of `parent_model` on the job's dataset, or on the labels generated from it.

    `labelled_classes` are the classes to read labels of, and start with `target_classes`.
    Return the draft and the effective config: `options.recipe` with its defaults resolved, and
    with a smaller batch size if the device ran out of memory.
    """
    requested_config = options.recipe
    data = prepare_training_data(context, options, parent_model, target_classes, labelled_classes)
    scene_set, validation_set, weak_labels = data.scene_set, data.validation_set, data.weak_labels
    class_infos = data.class_infos[: len(target_classes)]
    hold_out_classes = [
        class_name for class_name in target_classes if class_name not in validation_set.class_names
    ]
    split = split_scenes(scene_set, hold_out_classes, requested_config.seed)
    if weak_labels:
        held_out_set = build_2d_check_set(weak_labels, split.check_set)
        scene_count = count_scenes_with_boxes(scene_set)
        region_table = build_region_table(weak_labels, split.train_set, requested_config.weak)
        metrics = {"labels": weak_labels.count_boxes_per_class()}
        if held_out_set.scenes:
            context.add_warnings([GATE_2D_ONLY_WARNING])
    else:
        held_out_set = split.check_set
        scene_count = len(scene_set.scenes)
        region_table = None
        metrics = {}

    def create_trainer(config: TrainingConfig) -> Trainer:
        context.verify_fast_path(partial(verify_training, parent_model, class_infos, config))
        return Trainer(
            parent_model,
            class_infos,
            split.train_set,
            config,
            replay_sets,
            context.distributed,
            has_weak_labels=bool(weak_labels),
            region_table=region_table,
        )

    init_source = options.get_init_source(context.job)
    initial_config = requested_config.resolve_defaults(scene_count, init_source)
    model, effective_config = run_training_loop(context, initial_config, create_trainer)
    check_sets = [
        CheckSetDraft(CheckSetSource.HELD_OUT, held_out_set, split.excluded_scan_names),
        CheckSetDraft(CheckSetSource.VALIDATION, validation_set),
    ]
    check_sets = [check_set for check_set in check_sets if check_set.scene_set.scenes]
    return VersionDraft(model, split.train_set, check_sets, metrics), effective_config
