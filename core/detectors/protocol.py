"""The Detector protocol: the only interface to a network that training and inference use.

Shape letters: B clouds, N points, K proposals, M boxes, C classes. Clouds are in metres and
centred, and z is the height above the floor.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from coteach3d.core.geometry.augmentation import AugmentationTransform
from coteach3d.core.geometry.boxes import Boxes, LabelledBoxes

DistanceForm = Literal["l2", "rms", "mse", "kl"]


@dataclass(frozen=True, slots=True)
class ClassInfo:
    """A class name and the statistics of its training boxes."""

    name: str
    count: int
    mean_size: tuple[float, float, float]  # metres: long side, short side, height
    yaw_is_facing: bool = False

    @classmethod
    def from_sizes(
        cls, class_name: str, sizes: Sequence[Sequence[float]], yaw_is_facing: bool = False
    ) -> "ClassInfo":
        """Compute the statistics from `sizes`, the three sides of each box in metres."""
        sorted_sizes = [
            (max(side_x, side_y), min(side_x, side_y), height) for side_x, side_y, height in sizes
        ] or [(0, 0, 0)]
        length, width, height = map(fmean, zip(*sorted_sizes, strict=True))
        return cls(class_name, len(sizes), (length, width, height), yaw_is_facing)

    @property
    def diagonal(self) -> float:
        return math.hypot(*self.mean_size)

    def merge(self, other: "ClassInfo") -> "ClassInfo":
        """Return the statistics of this class with the boxes of `other` included."""
        box_count = self.count + other.count
        length, width, height = (
            (side * self.count + other_side * other.count) / box_count
            for side, other_side in zip(self.mean_size, other.mean_size, strict=True)
        )
        return replace(self, count=box_count, mean_size=(length, width, height))


@dataclass(frozen=True, slots=True)
class Proposals:
    """Decoded boxes before NMS. A detector with a variable proposal count pads with zeros."""

    boxes: Boxes  # [B, K]
    objectness: Tensor  # [B, K] probability that an object is present
    quality: Tensor  # [B, K] probability that the box fits an object
    class_probability: Tensor  # [B, K, C] given an object; need not sum to 1

    @property
    def label(self) -> Tensor:
        return self.class_probability.argmax(-1)

    @property
    def score(self) -> Tensor:
        """The [B, K] confidence of each box, from 0 to 1."""
        return self.quality * self.class_probability.amax(-1)

    def apply_transform(self, transform: AugmentationTransform) -> "Proposals":
        return replace(self, boxes=transform.transform_boxes(self.boxes))


class Detector[Output](Protocol):
    """A torch module that detects 3D boxes and can be extended with new classes.

    `Output` is the type of its raw output, which only the detector itself reads.
    """

    # True if the forward pass, losses and decoding have fixed shapes and never synchronise with
    # the device, so that a CUDA graph can capture them.
    has_fixed_shapes: bool
    # The names that `compute_distillation_loss` accepts; always includes "class".
    distillation_targets: frozenset[str]

    @property
    def class_count(self) -> int: ...

    @property
    def feature_width(self) -> int: ...

    def get_architecture(self) -> dict[str, Any]:
        """Return the JSON data from which `build_detector` rebuilds this network and its heads."""

    def __call__(
        self,
        points: Tensor,
        aligned_with: Output | None = None,
        same_points_as: Output | None = None,
    ) -> Output:
        """Run the network on `points` [B, N, 3].

        `aligned_with` is another network's output for the same clouds. Its indices, queries and
        groups are reused, so that dense outputs correspond one to one. From `same_points_as`, only
        the weight-independent geometry is reused, to save time.
        """

    def compute_losses(
        self, output: Output, gt: LabelledBoxes, background_weight: Tensor
    ) -> dict[str, Tensor]:
        """Return named scalar losses against `gt` [B, M], weighted to sum to the total loss.

        `background_weight` [B] scales the penalty on detections outside a cloud's boxes.
        """

    def decode(self, output: Output, logit_shift: Tensor | None = None) -> Proposals:
        """Decode `output` into boxes and scores, adding `logit_shift` [C] to the class logits."""

    def compute_distillation_loss(
        self,
        target_name: str,
        form: DistanceForm,
        output: Output,
        teacher: Output,
        by_objectness: bool = False,
    ) -> Tensor:
        """Return the scalar distance of `output` from `teacher` on the dense output `target_name`.

        `teacher` is aligned with `output` and may have fewer classes. `by_objectness` weights each
        proposal by the teacher's objectness.
        """

    def get_trainable_proposals(self, output: Output) -> tuple[Boxes, Tensor]:
        """Return the boxes [B, K] and features [B, K, feature_width] of the trainable heads."""

    def compute_consistency_losses(self, output: Output, teacher: Proposals) -> dict[str, Tensor]:
        """Return the scalar losses "center", "class" and "size" against an unaligned `teacher`."""

    def add_classes(self, classes: Sequence[ClassInfo]) -> list[Parameter]:
        """Append `classes` without changing existing logits, and return the added parameters."""

    def add_head(self, classes: Sequence[ClassInfo], existing_classes: Sequence[int]) -> Module:
        """Append a head that detects `classes` and the class indices `existing_classes`.

        Training only the returned module leaves every existing proposal unchanged.
        """

    def set_prior_correction(self, prior_odds_ratio: float) -> None:
        """Make `decode` divide the odds of the newest head's quality by `prior_odds_ratio`."""

    def retire_classes(self, class_indices: Collection[int]) -> None:
        """Stop reporting `class_indices`, and renumber the others consecutively."""

    def drop_classes(self) -> None:
        """Remove every class and keep the feature weights, to initialise a new base model."""

    # torch.nn.Module provides the remaining methods.

    def parameters(self) -> Iterator[Parameter]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...

    def requires_grad_(self, requires_grad: bool = True) -> Self: ...

    def train(self, mode: bool = True) -> Self: ...

    def to(self, device: torch.device) -> Self: ...
