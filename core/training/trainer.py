"""The training loop and its checkpoints, for base, joint and incremental training."""

import io
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.errors import DivergedError
from coteach3d.core.model.model import Model
from coteach3d.core.ops.cuda_graphs import CudaGraphRunner, allocate_pinned
from coteach3d.core.training import schedules
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.data_mixture import build_data_mixture
from coteach3d.core.training.distributed import SINGLE_PROCESS, DistributedContext
from coteach3d.core.training.feature_transfer import RegionTable
from coteach3d.core.training.sampler import Batch, Sampler
from coteach3d.core.training.score_calibration import (
    apply_prior_correction,
    raise_scores_for_weak_labels,
)
from coteach3d.core.training.step import TrainStep

CHECKPOINT_FORMAT = 2

global_rng_lock = threading.Lock()
"""Guards torch's global generator while it is seeded and used to initialise weights."""


@dataclass(frozen=True, slots=True)
class StepReport:
    losses: dict[str, float]  # the weighted losses, and their sum under "total"
    pseudo_labels_per_scan: float


class Trainer:
    """Train a copy of `parent` on `target_classes`. A `parent` without classes gives a base model.

    `train_set` is labelled for `target_classes`, and optionally for classes of `parent`.
    `has_weak_labels` marks labels generated from images; `region_table` holds image features.
    """

    def __init__(
        self,
        parent: Model,
        target_classes: Sequence[ClassInfo],
        train_set: SceneSet,
        config: TrainingConfig,
        replay_sets: Sequence[SceneSet] = (),
        distributed_context: DistributedContext = SINGLE_PROCESS,
        has_weak_labels: bool = False,
        region_table: RegionTable | None = None,
        use_graphs: bool = True,
    ) -> None:
        self.config = config.resolve_defaults(
            len(train_set.scenes), "parent" if parent.classes else "scratch"
        )
        assert self.config.steps and self.config.learning_rate
        self.step = 0
        self.total_steps = self.config.steps
        self._peak_learning_rate = self.config.learning_rate
        sources, self._prior_odds_ratio = build_data_mixture(
            parent, target_classes, train_set, replay_sets, self.config
        )
        target_names = [class_info.name for class_info in target_classes]
        self._train_set = train_set.select_classes(target_names)
        self._region_table = region_table
        self._has_weak_labels = has_weak_labels
        with global_rng_lock:
            torch.default_generator.manual_seed(config.seed)
            self._train_step = TrainStep(
                parent,
                target_classes,
                self.config,
                distributed_context,
                region_table.feature_width if region_table else 0,
            )
        self.model = self._train_step.model
        teachers = self._train_step.teachers
        sample_shape = (teachers.samples_per_scan if teachers else 1, parent.preprocessing.points)
        self._sampler = Sampler(
            sources, self.model.class_names, self.config, sample_shape, parent.device
        )
        capture_graph = (
            use_graphs and distributed_context.world_size == 1 and parent.detector.has_fixed_shapes
        )
        self._graph_runner = CudaGraphRunner(self._train_step, parent.device, capture_graph)
        self._batch_shard = distributed_context.get_batch_shard(self.config.batch_size)

    def run_steps(self) -> Iterator[StepReport]:
        """Train to `total_steps`, yielding after each step. A checkpoint is valid at any yield."""
        prefetched_inputs = [self._build_step_inputs(self.step)]
        while self.step < self.total_steps:
            metrics = self._graph_runner(
                *prefetched_inputs.pop(),
                prefetch=lambda: prefetched_inputs.append(self._build_step_inputs(self.step + 1)),
            )
            grad_norm, pseudo_label_count, *loss_values = metrics.tolist()
            self._require_finite(grad_norm + sum(loss_values))
            self.step += 1
            losses = dict(zip(self._train_step.loss_names, loss_values, strict=True))
            yield StepReport(
                {"total": sum(loss_values), **losses}, pseudo_label_count / self.config.batch_size
            )
        # Check the final EMA weights for divergence: no step has computed a loss with them.
        batch_tensors = (tensor.to(self.model.device) for tensor in prefetched_inputs[0][:3])
        batch = Batch.from_tensors(*batch_tensors)
        detector = self.model.detector
        final_losses = detector.compute_losses(
            detector(batch.teacher_points), batch.gt_boxes, batch.background_weight
        )
        self._require_finite(sum(map(float, final_losses.values())))
        apply_prior_correction(self.model, self._train_set, self._prior_odds_ratio)
        if self._has_weak_labels and self.config.method == "branch":
            raise_scores_for_weak_labels(self.model, self._train_set)

    def _build_step_inputs(self, step: int) -> tuple[Tensor, ...]:
        """Return the host tensors that `TrainStep.__call__` takes at `step`."""
        ramp_steps = self.config.ramp_up * self.total_steps
        lr_factor = schedules.compute_learning_rate_factor(step, self.total_steps)
        schedule = allocate_pinned(self.model.device, 3)
        schedule.numpy()[:] = (
            self._peak_learning_rate * lr_factor,
            schedules.compute_ramp_weight(step, ramp_steps),
            schedules.compute_ema_decay(step, ramp_steps, self.config.ema_decay),
        )
        inputs = (*self._sampler.sample_batch(step, self._batch_shard), schedule)
        if not self._region_table:
            return inputs
        regions = self._region_table.get_batch(
            self._sampler.get_train_scene_names(step), self.config.batch_size, self.model.device
        )
        return (*inputs, regions[self._batch_shard])

    def _require_finite(self, loss_sum: float) -> None:
        if not math.isfinite(loss_sum):
            raise DivergedError(
                f"the loss or its gradient is not finite after {self.step} steps",
                remedy="Lower `learning_rate` or the loss weights in `settings`.",
            )

    def dump_checkpoint(self) -> bytes:
        buffer = io.BytesIO()
        state = {
            "format": CHECKPOINT_FORMAT,
            "step": self.step,
            "student": self._train_step.student.state_dict(),
            "dynamic": self.model.detector.state_dict(),
            "optimizer": self._train_step.optimizer.state_dict(),
        }
        if feature_transfer := self._train_step.transfer:
            state["transfer"] = feature_transfer.state_dict()
        torch.save(state, buffer)
        return buffer.getvalue()

    def load_checkpoint(self, checkpoint: bytes) -> None:
        """Restore the `checkpoint` of a trainer with the same arguments, before `run_steps`."""
        state = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        self._train_step.student.load_state_dict(state["student"])
        self.model.detector.load_state_dict(state["dynamic"])
        self._train_step.optimizer.load_state_dict(state["optimizer"])
        if feature_transfer := self._train_step.transfer:
            feature_transfer.load_state_dict(state["transfer"])
        self.step = state["step"]
