"""The base job, which trains a version with no parent classes."""

from dataclasses import replace
from functools import partial

import torch

from coteach3d.core.data.scene_builder import compute_class_infos
from coteach3d.core.jobs.options import TrainBaseOptions
from coteach3d.core.model.factory import create_untrained_model
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.starter import read_starter_file
from coteach3d.core.starter.refiner import finetune_refiner
from coteach3d.core.training.base_config import configure_base_model
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.publish import evaluate_and_publish
from coteach3d.worker.jobs.train import train_classes


def _load_initial_model(context: JobContext, options: TrainBaseOptions) -> Model:
    """Return the model to initialise from: a stored version, the starter, or random weights."""
    if context.parent:
        return context.load_parent_model()
    if options.from_starter:
        return load_model(read_starter_file(), context.device)
    model = create_untrained_model(options.detector, options.preset)
    model.detector.to(context.device)
    return model


def train_base(context: JobContext, options: TrainBaseOptions) -> None:
    """Train a detector for the job's classes, fine-tune its box refiner, and publish it."""
    job = context.job
    torch.manual_seed(options.recipe.seed)
    initial_model = _load_initial_model(context, options)
    context.datasets.enable_cache(job.dataset)
    read_scans = partial(context.datasets.read_scans, job.dataset, options)
    class_infos = compute_class_infos(read_scans(), job.classes, initial_model.preprocessing)
    base_model = configure_base_model(class_infos, initial_model, read_scans())
    cameras = context.datasets.read_cameras(options) if context.distributed.is_main_process else {}
    draft, config = train_classes(context, options, base_model, job.classes, job.classes)
    if context.distributed.is_main_process:
        model = finetune_refiner(draft.model, initial_model, draft.train_set, config, cameras)
        draft = replace(draft, model=model)
    init_source = job.parent or ("starter" if options.from_starter else "scratch")
    manifest_settings = config.model_dump(mode="json") | {"init": init_source}
    evaluate_and_publish(context, draft, manifest_settings, options.promote)
