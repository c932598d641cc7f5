"""Static and dynamic teachers: pseudo labels, distillation loss and consistency loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from coteach3d.core.detectors.protocol import ClassInfo, Detector, Proposals
from coteach3d.core.geometry.boxes import LabelledBoxes
from coteach3d.core.model.model import Model
from coteach3d.core.training import pseudo_labels
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.sampler import Batch


class Teachers(Protocol):
    samples_per_scan: int  # point samples of each scan that a batch must contain

    def compute_teacher_targets(
        self, student: Detector, student_output: Any, batch: Batch
    ) -> tuple[LabelledBoxes, dict[str, Tensor]]:
        """Return pseudo labels in the augmented frame, and weighted losses before the ramp-up."""


class FrozenHeadTeacher:
    """Pseudo labels for `branch`, from the student's frozen heads, with no extra forward pass."""

    samples_per_scan = 1

    def __init__(self, config: TrainingConfig) -> None:
        self._config = config.pseudo_labels

    @torch.no_grad()
    def compute_teacher_targets(
        self, student: Detector, student_output: Any, batch: Batch
    ) -> tuple[LabelledBoxes, dict[str, Tensor]]:
        proposals = student.decode(student_output)
        confident_proposals = replace(
            proposals, objectness=(proposals.score > self._config.score) * proposals.score
        )
        # The score threshold above replaces the objectness and class probability thresholds.
        nms_config = self._config.model_copy(update={"objectness": 0, "class_probability": 0})
        pseudo_boxes = pseudo_labels.select_pseudo_labels(
            [confident_proposals], batch.student_points, batch.unlabelled_class_mask, nms_config
        )
        pseudo_boxes = pseudo_labels.suppress_by_ground_truth(
            pseudo_boxes, batch.augment_boxes(batch.gt_boxes), self._config.truth_iou
        )
        return pseudo_boxes, {}


class CoTeaching:
    """SDCoT++: a static teacher (the frozen parent) and a dynamic teacher (the student's EMA).

    SDCoT takes pseudo labels from the static teacher only, without calibration or suppression by
    ground truth.
    """

    samples_per_scan = 2

    def __init__(
        self,
        parent: Model,
        dynamic_teacher: Detector,
        classes: Sequence[ClassInfo],
        config: TrainingConfig,
    ) -> None:
        self._static_teacher = parent.detector.train(False)
        self._dynamic_teacher = dynamic_teacher
        self._old_class_count = len(parent.classes)
        self._config = config
        self._is_sdcot_plus_plus = config.method == "sdcot++"
        calibration = config.pseudo_labels.calibration if self._is_sdcot_plus_plus else "off"
        logit_shift = pseudo_labels.compute_calibration_shift(classes, calibration)
        self._logit_shift = logit_shift.to(parent.device)

    @torch.no_grad()
    def _predict_pseudo_labels(self, batch: Batch) -> tuple[LabelledBoxes, Proposals]:
        """Return pseudo labels and the dynamic teacher's proposals, both without augmentation."""
        points = batch.teacher_points
        config = self._config.pseudo_labels
        dynamic_output = self._dynamic_teacher(points)
        proposals = []
        if not self._is_sdcot_plus_plus or config.teachers != "dynamic":
            static_output = self._static_teacher(points, same_points_as=dynamic_output)
            old_class_shift = self._logit_shift[: self._old_class_count]
            proposals.append(self._static_teacher.decode(static_output, old_class_shift))
        if self._is_sdcot_plus_plus and config.teachers != "static":
            # The softmax covers all classes: over old classes only, it would mislabel new objects.
            proposals.append(self._dynamic_teacher.decode(dynamic_output, self._logit_shift))
        pseudo_boxes = pseudo_labels.select_pseudo_labels(
            proposals, points, batch.unlabelled_class_mask, config
        )
        if self._is_sdcot_plus_plus:
            pseudo_boxes = pseudo_labels.suppress_by_ground_truth(
                pseudo_boxes, batch.gt_boxes, config.truth_iou
            )
        return pseudo_boxes, self._dynamic_teacher.decode(dynamic_output)

    def compute_teacher_targets(
        self, student: Detector, student_output: Any, batch: Batch
    ) -> tuple[LabelledBoxes, dict[str, Tensor]]:
        """Return augmented pseudo labels, and the distillation and consistency losses of Eq. 3."""
        distillation = self._config.distillation
        consistency = self._config.consistency
        pseudo_boxes, dynamic_proposals = self._predict_pseudo_labels(batch)
        losses = {}
        if distillation.weight and distillation.targets:
            with torch.no_grad():
                static_output = self._static_teacher(
                    batch.student_points, aligned_with=student_output
                )
            form = distillation.form
            distances = [
                weight
                * student.compute_distillation_loss(
                    target_name, form, student_output, static_output, distillation.by_objectness
                )
                for target_name, weight in distillation.targets.items()
            ]
            losses["distillation"] = distillation.weight * torch.stack(distances).sum()
        if consistency.weight:
            consistency_losses = student.compute_consistency_losses(
                student_output, dynamic_proposals.apply_transform(batch.augmentation)
            )
            losses["consistency"] = consistency.weight * (
                consistency.center * consistency_losses["center"]
                + consistency.classes * consistency_losses["class"]
                + consistency.size * consistency_losses["size"]
            )
        return batch.augment_boxes(pseudo_boxes), losses
