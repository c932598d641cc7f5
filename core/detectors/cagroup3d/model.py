"""The CAGroup3D detector: forward pass, decoding, and distillation for sigmoid outputs."""

import math
from operator import attrgetter

from torch import Tensor
from torch.nn import functional

from coteach3d.core.detectors.cagroup3d.backbone import Backbone, Voxels
from coteach3d.core.detectors.cagroup3d.config import CAGroupConfig
from coteach3d.core.detectors.cagroup3d.head import GroupingHead
from coteach3d.core.detectors.cagroup3d.loss import compute_supervised_losses
from coteach3d.core.detectors.cagroup3d.output import (
    CENTER_COLUMNS,
    CLASS_COLUMN,
    QUALITY_COLUMN,
    SHAPE_COLUMNS,
    HeadOutput,
)
from coteach3d.core.detectors.cagroup3d.roi_head import apply_box_deltas
from coteach3d.core.detectors.common import box_coder, distillation
from coteach3d.core.detectors.common.losses import Targets
from coteach3d.core.detectors.common.multi_head import (
    DetectorOutput,
    MultiHeadDetector,
    concat_heads,
)
from coteach3d.core.detectors.protocol import DistanceForm, Proposals
from coteach3d.core.geometry.boxes import Boxes

# Objectness favours objects over background, as in the other detectors. Quality offsets this bias.
OBJECTNESS_LOGIT_BIAS = math.log(10)
CELL_COLUMNS_BY_TARGET = {
    "class": slice(CLASS_COLUMN, CLASS_COLUMN + 1),
    "quality": slice(QUALITY_COLUMN, QUALITY_COLUMN + 1),
    "center": CENTER_COLUMNS,
    "size": SHAPE_COLUMNS,
}
ROI_GETTERS_BY_TARGET = {"features": attrgetter("features"), "refinement": attrgetter("box_deltas")}


def _decode_refined_boxes(head_output: HeadOutput) -> Tensor:
    """Return the refined boxes [B, K, 7], with gradients to both stages."""
    proposal_boxes = head_output.proposals.boxes
    prediction = head_output.proposals.prediction
    log_scale = prediction[..., SHAPE_COLUMNS][..., box_coder.SCALE_COLUMNS][..., [0, 0, 1]]
    differentiable_boxes = Boxes(
        prediction[..., CENTER_COLUMNS],
        proposal_boxes.size * (log_scale - log_scale.detach()).exp(),
        proposal_boxes.yaw,
    )
    return apply_box_deltas(differentiable_boxes, head_output.box_deltas).pack()


class CAGroup(MultiHeadDetector[CAGroupConfig, GroupingHead]):
    distillation_targets = frozenset({"votes", *CELL_COLUMNS_BY_TARGET, *ROI_GETTERS_BY_TARGET})
    has_fixed_shapes = False  # voxel and cell counts depend on the input

    def __init__(self, config: CAGroupConfig) -> None:
        super().__init__("cagroup3d", config, Backbone(config), GroupingHead, config.proposals)
        self.feature_width = config.refining_width

    def _build_geometry(self, points: Tensor) -> Voxels:
        return Voxels.from_points(points, self._config.voxel)

    def _run_network(
        self, geometry: Voxels, aligned_with: DetectorOutput | None
    ) -> list[HeadOutput]:
        features = self.backbone(geometry)
        return [
            head(geometry, features, self.facing, aligned_with and aligned_with.heads[head_index])
            for head_index, head in enumerate(self.typed_heads)
        ]

    def _compute_head_losses(
        self, geometry: Voxels, head_output: HeadOutput, targets: Targets
    ) -> dict[str, Tensor]:
        return compute_supervised_losses(geometry, head_output, targets, self._config.positives)

    def decode(self, output: DetectorOutput, logit_shift: Tensor | None = None) -> Proposals:
        """Decode `output`. `logit_shift` is unused: a proposal always has its group's class."""
        head_output_pairs = list(zip(self.typed_heads, output.heads, strict=True))
        logit = (
            concat_heads(head_output.log_odds for head_output in output.heads)
            + OBJECTNESS_LOGIT_BIAS
        )
        probability = concat_heads(
            head.map_rows_to_classes(
                functional.one_hot(head_output.proposals.class_row, len(head_output.groups)).float()
            )
            for head, head_output in head_output_pairs
        )
        quality = concat_heads(
            head_output.proposals.prediction[..., QUALITY_COLUMN] for head_output in output.heads
        ).sigmoid()
        valid_mask = concat_heads(head_output.proposals.valid_mask for head_output in output.heads)
        is_reported = valid_mask * probability.sum(-1)
        return Proposals(
            Boxes.unpack(concat_heads(map(_decode_refined_boxes, output.heads))),
            logit.sigmoid() * is_reported,
            (logit - self.quality_shift).sigmoid() * quality * is_reported,
            probability,
        )

    def _compute_distance(
        self,
        target_name: str,
        form: DistanceForm,
        student_output: HeadOutput,
        teacher_output: HeadOutput,
        by_objectness: bool,
    ) -> Tensor:
        """Return the distance on the teacher's classes; "class" sums voxel and cell distances."""
        if target_name == "votes":
            return distillation.compute_vector_distance(
                student_output.votes, teacher_output.votes, form
            )
        if get_target := ROI_GETTERS_BY_TARGET.get(target_name):
            objectness_weight = distillation.compute_objectness_weights(
                teacher_output.log_odds.detach().sigmoid()
            )
            return distillation.compute_vector_distance(
                get_target(student_output),
                get_target(teacher_output),
                form,
                objectness_weight if by_objectness else None,
            )
        row_count = len(teacher_output.groups)
        student_predictions, _ = student_output.gather_voxel_predictions(row_count)
        teacher_predictions, weight = teacher_output.gather_voxel_predictions(row_count)
        if by_objectness:
            weight = weight * teacher_predictions[..., CLASS_COLUMN].sigmoid().exp()
        student_predictions = student_predictions[..., CELL_COLUMNS_BY_TARGET[target_name]]
        teacher_predictions = teacher_predictions[..., CELL_COLUMNS_BY_TARGET[target_name]]
        if target_name != "class":
            return distillation.compute_vector_distance(
                student_predictions, teacher_predictions, form, weight / weight.mean()
            )
        semantic_distance = distillation.compute_sigmoid_distance(
            student_output.class_logits[:, :row_count], teacher_output.class_logits, form
        )
        return semantic_distance + distillation.compute_sigmoid_distance(
            student_predictions, teacher_predictions, form, weight / weight.mean()
        )

    def get_trainable_proposals(self, output: DetectorOutput) -> tuple[Boxes, Tensor]:
        head_outputs = [head_output for _, head_output in self._get_trainable_heads(output)]
        boxes = concat_heads(
            _decode_refined_boxes(head_output).detach() for head_output in head_outputs
        )
        features = concat_heads(head_output.features for head_output in head_outputs)
        return Boxes.unpack(boxes), features

    def compute_consistency_losses(
        self, output: DetectorOutput, teacher: Proposals
    ) -> dict[str, Tensor]:
        return distillation.compute_sigmoid_consistency(self.decode(output), teacher)
