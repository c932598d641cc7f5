"""Resumable generation of a job's 3D labels from its images."""

import time
from contextlib import suppress
from functools import partial

from coteach3d.core.errors import OutageError
from coteach3d.core.jobs.options import TrainingOptions
from coteach3d.core.model.model import Model
from coteach3d.core.registry import generated_labels, jobs
from coteach3d.core.registry.storage.files import CorruptFileError
from coteach3d.core.runtime.periodic import retry_on_outage
from coteach3d.core.schemas.jobs import JobPhase
from coteach3d.core.starter.refiner import load_refiner
from coteach3d.core.weak_labels.detector_2d import Teacher2D
from coteach3d.core.weak_labels.filtering import filter_pseudo_labels
from coteach3d.core.weak_labels.image_model import ImageModel
from coteach3d.core.weak_labels.labels import WeakLabels, dump_weak_labels, load_weak_labels
from coteach3d.core.weak_labels.lifting import lift_boxes_to_3d
from coteach3d.worker.context import JobContext

MAX_SAVE_TIME_FRACTION = 0.05  # of the elapsed time; each save rewrites all scans so far


def _load_labels(context: JobContext) -> WeakLabels | None:
    content = retry_on_outage(
        lambda: generated_labels.load_generated_labels(context.registry, context.job.id)
    )
    return load_weak_labels(content) if content else None


def _save_labels(context: JobContext, labels: WeakLabels) -> None:
    """Store `labels`, and report the scan count in `job.reason` until they are finished."""
    registry = context.registry
    generated_labels.save_generated_labels(registry, context.lease, dump_weak_labels(labels))
    progress_message = f"generating 3D labels from images: {len(labels.scans):,} scans finished"
    with registry.write_transaction() as db:
        jobs.get_leased_job(db, context.lease).reason = (
            None if labels.finished else progress_message
        )


def _generate_labels(
    context: JobContext, options: TrainingOptions, parent_model: Model, class_names: list[str]
) -> WeakLabels:
    """Label the scans that have no stored labels yet, saving partial results periodically."""
    try:
        stored_labels = _load_labels(context)
    except CorruptFileError as error:
        context.add_warnings([f"labelling restarted, because the label file is corrupt: {error}"])
        stored_labels = None
    if stored_labels and stored_labels.finished:
        return stored_labels
    context.set_phase(JobPhase.LABELLING)
    config = options.recipe.weak
    boxes_by_scan = dict(stored_labels.scans) if stored_labels else {}
    frames = dict(stored_labels.frames) if stored_labels else {}
    labels = WeakLabels(class_names, boxes_by_scan, finished=False, frames=frames)
    load_image_model = partial(ImageModel, context.settings.image_model, context.device)
    teacher = Teacher2D(class_names, parent_model.class_names, config, load_image_model)
    refiner = load_refiner(parent_model)
    next_save_time = time.monotonic()
    for sample in context.datasets.read_scans(context.job.dataset, options):
        if sample.name in boxes_by_scan:
            continue
        boxes_by_scan[sample.name] = lift_boxes_to_3d(
            sample, teacher, refiner, parent_model.preprocessing
        )
        frames[sample.name] = sample.frame
        if (save_start_time := time.monotonic()) >= next_save_time:
            with suppress(OutageError):
                _save_labels(context, labels)
            save_seconds = time.monotonic() - save_start_time
            next_save_time = save_start_time + max(
                context.settings.checkpoint_seconds, save_seconds / MAX_SAVE_TIME_FRACTION
            )
    labels = filter_pseudo_labels(labels, config)
    retry_on_outage(lambda: _save_labels(context, labels))
    return labels


def get_or_create_weak_labels(
    context: JobContext, options: TrainingOptions, parent_model: Model, class_names: list[str]
) -> WeakLabels:
    """Return the labels of `class_names`. The main process generates them; other ranks poll."""
    while not context.distributed.is_main_process:
        with suppress(CorruptFileError):
            if (labels := _load_labels(context)) and labels.finished:
                return labels
        time.sleep(context.settings.poll_seconds)
    return _generate_labels(context, options, parent_model, class_names)
