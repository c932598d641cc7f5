"""The training loop of a job: checkpoints, progress reports and out-of-memory recovery."""

import logging
import time
from collections.abc import Callable

import torch

from coteach3d.core.errors import OutageError, UnavailableError
from coteach3d.core.model.model import Model
from coteach3d.core.registry import checkpoints
from coteach3d.core.registry.storage.files import CorruptFileError
from coteach3d.core.schemas.jobs import JobPhase
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import Trainer
from coteach3d.worker.context import JobContext
from coteach3d.worker.progress import ProgressReporter

log = logging.getLogger(__name__)

MIN_BATCH_SIZE_PER_PROCESS = 4  # for stable batch norm statistics


def _restore_checkpoint(context: JobContext, trainer: Trainer) -> None:
    try:
        if checkpoint := checkpoints.load_checkpoint(context.registry, context.job.id):
            trainer.load_checkpoint(checkpoint)
            log.info("resuming from step %d", trainer.step, extra={"step": trainer.step})
    except CorruptFileError as error:
        context.add_warnings([f"training restarted, because the checkpoint is corrupt: {error}"])


def _train_with_checkpoints(context: JobContext, trainer: Trainer) -> None:
    """Run `trainer` on the main process, reporting progress and saving checkpoints."""
    registry = context.registry
    progress = ProgressReporter(
        registry, context.lease, JobPhase.TRAINING, trainer.step, trainer.total_steps
    )
    last_save_time = time.monotonic()
    for report in trainer.run_steps():
        progress.record_step(report)
        is_save_due = time.monotonic() - last_save_time >= context.settings.checkpoint_seconds
        if is_save_due or trainer.step == trainer.total_steps:
            try:
                checkpoints.save_checkpoint(registry, context.lease, trainer.dump_checkpoint())
            except OutageError as outage:
                log.warning("no checkpoint at step %d: %s", trainer.step, outage.cause)
            last_save_time = time.monotonic()


def _halve_batch_size(context: JobContext, config: TrainingConfig) -> TrainingConfig:
    """Return `config` with half the batch size, and store it for later attempts."""
    world_size = context.distributed.world_size
    if config.batch_size <= world_size:
        raise UnavailableError(
            f"{context.device} ran out of memory on one scan",
            remedy="Free device memory, or use the preset `small`.",
        )
    batch_size = max(config.batch_size // 2, world_size)
    reduced_config = config.model_copy(update={"batch_size": batch_size})
    context.save_training_config(reduced_config)
    context.add_warnings([f"out of memory; the batch size is now {batch_size} scans"])
    return reduced_config


def _warn_about_small_batch(context: JobContext, batch_size: int) -> None:
    world_size = context.distributed.world_size
    min_batch_size = MIN_BATCH_SIZE_PER_PROCESS * world_size
    if world_size > 1 and batch_size < min_batch_size:
        warning = (
            f"each process normalises over fewer than {MIN_BATCH_SIZE_PER_PROCESS} scans, "
            f"which may reduce accuracy; set `batch_size` to {min_batch_size} or more"
        )
        context.add_warnings([warning])


def run_training_loop(
    context: JobContext, config: TrainingConfig, create_trainer: Callable[[TrainingConfig], Trainer]
) -> tuple[Model, TrainingConfig]:
    """Train from the job's checkpoint to the last step, halving the batch size on out-of-memory.

    Return the trained model, and `config` with the final batch size.
    """
    _warn_about_small_batch(context, config.batch_size)
    while True:
        try:
            trainer = create_trainer(config)
            _restore_checkpoint(context, trainer)
            if context.distributed.is_main_process:
                _train_with_checkpoints(context, trainer)
            else:
                for _ in trainer.run_steps():
                    pass
            return trainer.model, config
        except torch.OutOfMemoryError:
            config = _halve_batch_size(context, config)
            if context.distributed.world_size > 1:
                raise  # the other ranks are blocked in a step, so the whole attempt must restart
