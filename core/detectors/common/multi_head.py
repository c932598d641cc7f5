"""Base classes of all detectors: one backbone, a main head, and one head per `branch` increment."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from coteach3d.core.detectors.common import box_coder, distillation
from coteach3d.core.detectors.common.heads import Head, SoftmaxHead
from coteach3d.core.detectors.common.losses import Targets
from coteach3d.core.detectors.config import DetectorConfig
from coteach3d.core.detectors.protocol import ClassInfo, DistanceForm, Proposals
from coteach3d.core.geometry.boxes import Boxes, LabelledBoxes
from coteach3d.core.geometry.class_labels import NO_CLASS

DistanceFunction = Callable[[Tensor, Tensor, DistanceForm, Tensor | None], Tensor]

SOFTMAX_TARGET_DISTANCES: dict[str, tuple[str, DistanceFunction]] = {
    "quality": ("quality_logit", distillation.compute_vector_distance),
    "center": ("center", distillation.compute_vector_distance),
    "size": ("shape", distillation.compute_vector_distance),
    "features": ("features", distillation.compute_vector_distance),
}


@dataclass(frozen=True, slots=True)
class DetectorOutput:
    geometry: Any  # sampling and grouping, which depend on the points but not on weights
    heads: list[Any]  # one output per head; each has `class_logits`


def concat_heads(head_values: Iterable[Tensor]) -> Tensor:
    """Concatenate `head_values`, each [B, K, ...], along the proposal axis."""
    first_values, *other_values = head_values
    return torch.cat([first_values, *other_values], dim=1) if other_values else first_values


class MultiHeadDetector[Config: DetectorConfig, HeadType: Head](nn.Module):
    """Manages heads and classes. Subclasses implement the network, losses and decoding."""

    distillation_targets: frozenset[str]
    has_fixed_shapes = True
    facing: Tensor  # [C] bool
    quality_shift: Tensor  # [K] log prior odds ratio of each proposal's head

    def __init__(
        self,
        detector_name: str,
        config: Config,
        backbone: nn.Module,
        make_head: Callable[[Config], HeadType],
        proposal_count: int,
    ) -> None:
        """Build the heads. `detector_name` is the factory's key; `proposal_count` is per head."""
        super().__init__()
        self._detector_name = detector_name
        self._config = config
        self._proposal_count = proposal_count
        self.backbone = backbone
        self.heads = nn.ModuleList(make_head(config) for _ in config.heads)
        for head, blocks, prior_odds_ratio in zip(
            self.typed_heads, config.heads, config.excess_odds, strict=True
        ):
            head.prior_odds_ratio = prior_odds_ratio
            for block in blocks:
                head.add_rows(block)
        self._set_classes(config.facing)

    @property
    def typed_heads(self) -> list[HeadType]:
        return list(self.heads)  # type: ignore[arg-type]

    @property
    def class_count(self) -> int:
        return len(self._config.facing)

    def get_architecture(self) -> dict[str, Any]:
        return {"detector": self._detector_name, "config": self._config.model_dump(mode="json")}

    def forward(
        self,
        points: Tensor,
        aligned_with: DetectorOutput | None = None,
        same_points_as: DetectorOutput | None = None,
    ) -> DetectorOutput:
        """Run the backbone and every head on `points` [B, N, 3]; see `Detector.__call__`."""
        reused_output = aligned_with or same_points_as
        geometry = reused_output.geometry if reused_output else self._build_geometry(points)
        return DetectorOutput(geometry, self._run_network(geometry, aligned_with))

    def _build_geometry(self, points: Tensor) -> Any:
        """Return the weight-independent sampling and grouping of `points` [B, N, 3]."""
        raise NotImplementedError

    def _run_network(self, geometry: Any, aligned_with: DetectorOutput | None) -> list[Any]:
        """Run the backbone on `geometry`, and return the output of each head."""
        raise NotImplementedError

    def _get_trainable_heads(self, output: DetectorOutput) -> list[tuple[HeadType, Any]]:
        """Return (head, output) pairs for the heads that require gradients, or all if none does."""
        head_output_pairs = list(zip(self.typed_heads, output.heads, strict=True))
        return [
            (head, head_output)
            for head, head_output in head_output_pairs
            if head_output.class_logits.requires_grad
        ] or head_output_pairs

    def _compute_head_losses(
        self, geometry: Any, head_output: Any, targets: Targets
    ) -> dict[str, Tensor]:
        raise NotImplementedError

    def _compute_distance(
        self,
        target_name: str,
        form: DistanceForm,
        student_output: Any,
        teacher_output: Any,
        by_objectness: bool,
    ) -> Tensor:
        raise NotImplementedError

    def compute_losses(
        self, output: DetectorOutput, gt: LabelledBoxes, background_weight: Tensor
    ) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for head, head_output in self._get_trainable_heads(output):
            targets = Targets(
                *head.map_labels_to_rows(gt), self.facing[gt.label], background_weight
            )
            head_losses = self._compute_head_losses(output.geometry, head_output, targets)
            losses = {
                loss_name: losses[loss_name] + loss if losses else loss
                for loss_name, loss in head_losses.items()
            }
        return losses

    def compute_distillation_loss(
        self,
        target_name: str,
        form: DistanceForm,
        output: DetectorOutput,
        teacher: DetectorOutput,
        by_objectness: bool = False,
    ) -> Tensor:
        output_pairs = zip(output.heads, teacher.heads, strict=False)
        distances = [
            self._compute_distance(target_name, form, student_output, teacher_output, by_objectness)
            for student_output, teacher_output in output_pairs
        ]
        return torch.stack(distances).sum()

    def _set_classes(self, facing: Sequence[bool]) -> None:
        """Update the config and the derived buffers after a change to heads or classes."""
        heads = self.typed_heads
        update = {
            "facing": tuple(facing),
            "excess_odds": tuple(head.prior_odds_ratio for head in heads),
            "heads": tuple(tuple(head.blocks) for head in heads),
        }
        self._config = self._config.model_copy(update=update)
        for head in heads:
            head.update_class_index(len(facing))
        log_odds_ratios = torch.tensor(self._config.excess_odds, dtype=torch.float32).log()
        for buffer_name, values in (
            ("facing", torch.tensor(facing, dtype=torch.bool)),
            ("quality_shift", log_odds_ratios.repeat(self._proposal_count, 1).T.flatten()),
        ):
            self.register_buffer(buffer_name, values.to(heads[0].device), persistent=False)

    def _append_classes(
        self, head: HeadType, classes: Sequence[ClassInfo], other_classes: Sequence[int] = ()
    ) -> None:
        facing = self._config.facing
        head.add_rows([*other_classes, *range(len(facing), len(facing) + len(classes))])
        head.init_new_classes(classes, self.typed_heads)
        self._set_classes([*facing, *(class_info.yaw_is_facing for class_info in classes)])

    def add_classes(self, classes: Sequence[ClassInfo]) -> list[nn.Parameter]:
        existing_parameters = set(self.parameters())
        if classes:
            self._append_classes(self.typed_heads[0], classes)
        return [
            parameter for parameter in self.parameters() if parameter not in existing_parameters
        ]

    def add_head(self, classes: Sequence[ClassInfo], existing_classes: Sequence[int]) -> nn.Module:
        """Append a copy of the main head, so that box regression starts from trained weights."""
        head = deepcopy(self.typed_heads[0])
        head.drop_rows()
        self.heads.append(head)
        self._append_classes(head, classes, [*head.OTHER_CLASS_ROWS, *existing_classes])
        return head

    def set_prior_correction(self, prior_odds_ratio: float) -> None:
        self.typed_heads[-1].prior_odds_ratio = prior_odds_ratio
        self._set_classes(self._config.facing)

    def retire_classes(self, class_indices: Collection[int]) -> None:
        """Map the rows of `class_indices` to NO_CLASS, so their objects are not misclassified."""
        remaining_indices = [
            index for index in range(self.class_count) if index not in class_indices
        ]
        new_indices = {
            old_index: new_index for new_index, old_index in enumerate(remaining_indices)
        }
        for head in self.typed_heads:
            head.blocks = [
                tuple(new_indices.get(old_index, NO_CLASS) for old_index in block)
                for block in head.blocks
            ]
        main_head, *added_heads = self.typed_heads
        self.heads = nn.ModuleList(
            [main_head, *(head for head in added_heads if max(head.row_classes) >= 0)]
        )
        self._set_classes([self._config.facing[index] for index in remaining_indices])

    def drop_classes(self) -> None:
        self.heads = self.heads[:1]
        self.typed_heads[0].drop_rows()
        self._set_classes(())


class SoftmaxMultiHeadDetector[Config: DetectorConfig, HeadType: SoftmaxHead](
    MultiHeadDetector[Config, HeadType]
):
    """A detector with softmax heads.

    Each head output has `features`, `objectness`, `quality_logit`, `center` and `shape`.
    """

    # Distillation target name -> (field of the head output, distance function).
    TARGET_DISTANCES: ClassVar[Mapping[str, tuple[str, DistanceFunction]]]

    def _compute_distance(
        self,
        target_name: str,
        form: DistanceForm,
        student_output: Any,
        teacher_output: Any,
        by_objectness: bool,
    ) -> Tensor:
        field_name, compute_distance = self.TARGET_DISTANCES[target_name]
        weight = None
        if by_objectness and target_name != "votes":  # votes belong to seeds, not to proposals
            weight = distillation.compute_objectness_weights(teacher_output.objectness)
        return compute_distance(
            attrgetter(field_name)(student_output),
            attrgetter(field_name)(teacher_output),
            form,
            weight,
        )

    def decode(self, output: DetectorOutput, logit_shift: Tensor | None = None) -> Proposals:
        def concat_field(field_name: str) -> Tensor:
            return concat_heads(getattr(head_output, field_name) for head_output in output.heads)

        probability = concat_heads(
            head.compute_class_probability(head_output.class_logits, logit_shift)
            for head, head_output in zip(self.typed_heads, output.heads, strict=True)
        )
        return Proposals(
            box_coder.decode_boxes(
                concat_field("center"), concat_field("shape"), self.facing[probability.argmax(-1)]
            ),
            concat_field("objectness"),
            (concat_field("quality_logit") - self.quality_shift).sigmoid(),
            probability,
        )

    def get_trainable_proposals(self, output: DetectorOutput) -> tuple[Boxes, Tensor]:
        center, shape_code, features = (
            concat_heads(
                getattr(head_output, field_name)
                for _, head_output in self._get_trainable_heads(output)
            )
            for field_name in ("center", "shape", "features")
        )
        return box_coder.decode_detached_boxes(center, shape_code), features

    def compute_consistency_losses(
        self, output: DetectorOutput, teacher: Proposals
    ) -> dict[str, Tensor]:
        return distillation.compute_softmax_consistency(self.decode(output), teacher)
