"""One training step: the student's optimizer update, then the dynamic teacher's EMA update.

A step has no host-device synchronisation, so it can be captured in a CUDA graph.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from coteach3d.core.data.scenes import map_class_indices
from coteach3d.core.detectors.protocol import ClassInfo, Detector
from coteach3d.core.geometry.boxes import LabelledBoxes
from coteach3d.core.geometry.class_labels import NO_CLASS
from coteach3d.core.model.model import Model
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.distributed import SINGLE_PROCESS, DistributedContext
from coteach3d.core.training.ema import update_ema_teacher
from coteach3d.core.training.feature_transfer import FeatureTransferLoss
from coteach3d.core.training.optimizer import MuonAdamW
from coteach3d.core.training.sampler import Batch
from coteach3d.core.training.teachers import CoTeaching, FrozenHeadTeacher, Teachers

MAX_GRADIENT_NORM = 10.0


def _prepare_student(
    student: Detector,
    new_classes: Sequence[ClassInfo],
    retrained_indices: Sequence[int],
    method: str,
) -> tuple[list[Parameter], list[Parameter]]:
    """Add `new_classes` to `student`, and freeze the parameters that `method` does not train.

    Returns the parameters for the base learning rate, and those for `new_rate_factor` times it.
    """
    student.train(False).requires_grad_(False)
    if method == "branch":
        head = student.add_head(new_classes, retrained_indices)
        return list(head.train().requires_grad_().parameters()), []
    inherited_parameters = list(student.parameters())
    if method == "freeze":
        return [], student.add_classes(new_classes)
    return inherited_parameters, student.train().requires_grad_().add_classes(new_classes)


def _merge_class_infos(
    parent: Model, target_classes: Sequence[ClassInfo], parent_indices: list[int]
) -> list[ClassInfo]:
    """Return `parent.classes`, merged with the box statistics of retrained `target_classes`."""
    classes = list(parent.classes)
    for class_info, index in zip(target_classes, parent_indices, strict=True):
        if index != NO_CLASS:
            classes[index] = classes[index].merge(class_info)
    return classes


class _Objective(Module):
    """The forward pass and loss, as one module: DDP must wrap every use of the student."""

    def __init__(
        self,
        student: Detector,
        teachers: Teachers | None,
        transfer: FeatureTransferLoss | None,
        supervised_weight: float,
    ) -> None:
        super().__init__()
        self.transfer = transfer
        self.student = student
        self.teachers = teachers
        self._supervised_weight = supervised_weight

    def forward(
        self, batch: Batch, ramp_weight: Tensor, regions: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the weighted scalar losses of Eq. 3, and the number of pseudo labels."""
        student_output = self.student(batch.student_points)
        target_boxes = batch.augment_boxes(batch.gt_boxes)
        pseudo_label_count = torch.zeros_like(ramp_weight)
        regularisers: dict[str, Tensor] = {}
        if self.teachers:
            pseudo_boxes, regularisers = self.teachers.compute_teacher_targets(
                self.student, student_output, batch
            )
            target_boxes = LabelledBoxes.concatenate([target_boxes, pseudo_boxes])
            pseudo_label_count = pseudo_boxes.valid_mask.sum().float()
        if self.transfer:
            boxes, features = self.student.get_trainable_proposals(student_output)
            regularisers["transfer"] = self.transfer(boxes, features, batch.augmentation, regions)
        supervised_losses = self.student.compute_losses(
            student_output, target_boxes, batch.background_weight
        )
        losses = {
            loss_name: self._supervised_weight * loss
            for loss_name, loss in supervised_losses.items()
        }
        losses |= {loss_name: ramp_weight * loss for loss_name, loss in regularisers.items()}
        return losses, pseudo_label_count


class TrainStep:
    def __init__(
        self,
        parent: Model,
        target_classes: Sequence[ClassInfo],
        config: TrainingConfig,
        distributed_context: DistributedContext = SINGLE_PROCESS,
        image_feature_width: int = 0,
    ) -> None:
        """Build the student, the teachers and the optimizer from copies of `parent`.

        `target_classes` may be new or already in `parent`; a `parent` without classes trains a
        base model. A nonzero `image_feature_width` enables the feature transfer loss.
        """
        self._distributed_context = distributed_context
        self._loss_weight = distributed_context.get_loss_weight(config.batch_size)
        method = config.method if parent.classes else "finetune"
        target_names = [class_info.name for class_info in target_classes]
        parent_indices = map_class_indices(target_names, parent.class_names).tolist()
        new_classes = [
            class_info
            for class_info, index in zip(target_classes, parent_indices, strict=True)
            if index == NO_CLASS
        ]
        retrained_indices = [index for index in parent_indices if index != NO_CLASS]
        self.student = deepcopy(parent.detector)
        base_parameters, added_parameters = _prepare_student(
            self.student, new_classes, retrained_indices, method
        )
        self.transfer: FeatureTransferLoss | None = None
        if image_feature_width:
            self.transfer = FeatureTransferLoss(
                self.student.feature_width, image_feature_width, config.weak.transfer
            ).to(parent.device)
            base_parameters += self.transfer.parameters()
        self._trainable_parameters = [*base_parameters, *added_parameters]
        # Untrained added parameters need a high rate, which causes forgetting in inherited ones.
        added_lr_factor = config.new_rate_factor if parent.classes else 1.0
        self.optimizer = MuonAdamW(
            [(base_parameters, 1.0), (added_parameters, added_lr_factor)], config.weight_decay
        )

        dynamic_teacher = deepcopy(self.student).train(False).requires_grad_(False)
        classes = (*_merge_class_infos(parent, target_classes, parent_indices), *new_classes)
        self.model = replace(parent, detector=dynamic_teacher, classes=classes)
        """The result of the run. Its detector is the dynamic teacher, the student's EMA."""
        self._student_state = list(self.student.state_dict().values())
        self._teacher_state = list(dynamic_teacher.state_dict().values())

        self.teachers: Teachers | None = None
        if method == "branch":
            self.teachers = FrozenHeadTeacher(config)
        elif method in ("sdcot++", "sdcot"):
            self.teachers = CoTeaching(parent, dynamic_teacher, classes, config)
        self.loss_names: list[str] = []
        objective = _Objective(self.student, self.teachers, self.transfer, config.supervised_weight)
        self._objective = distributed_context.wrap_ddp(objective, parent.device)

    def __call__(
        self,
        points: Tensor,
        boxes: Tensor,
        sample_metadata: Tensor,
        schedule: Tensor,
        regions: Tensor | None = None,
    ) -> Tensor:
        """Train on the tensors of `Sampler.sample_batch` and `RegionTable.get_batch`.

        `schedule` [3] is the learning rate, the ramp-up weight and the EMA decay. Returns a vector
        of the gradient norm, the pseudo label count, and the losses in `loss_names` order.
        """
        learning_rate, ramp_weight, ema_decay = schedule.unbind()
        batch = Batch.from_tensors(points, boxes, sample_metadata)
        losses, pseudo_label_count = self._objective(batch, ramp_weight, regions)
        self.loss_names = list(losses)
        weighted_losses = torch.stack(list(losses.values())) * self._loss_weight
        weighted_losses.sum().backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(self._trainable_parameters, MAX_GRADIENT_NORM)
        self.optimizer.step(learning_rate)
        update_ema_teacher(self._teacher_state, self._student_state, ema_decay)
        # Scaling by world_size turns the mean over ranks into a total.
        scaled_count = pseudo_label_count * self._distributed_context.world_size
        metrics = torch.cat([torch.stack([grad_norm, scaled_count]), weighted_losses.detach()])
        return self._distributed_context.all_reduce_mean(metrics)
