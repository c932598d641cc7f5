"""Training hyperparameters. Those that `sdcot++` reads default to the paper's values."""

import math
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from coteach3d.core.detectors.protocol import DistanceForm
from coteach3d.core.schemas.choices import TrainingMethod
from coteach3d.core.schemas.option_names import StrictOptions

CalibrationMode = Literal["paper", "inverse", "off"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]

MAX_STEPS = 10_000_000
MIN_DEFAULT_STEPS = 500
MAX_DEFAULT_STEPS = 100_000

InitSource = Literal["scratch", "trained", "parent"]
# (epochs, peak learning rate) by the source of the initial weights, and for method `branch`.
DEFAULT_SCHEDULES = {
    "scratch": (150, 4e-3),
    "trained": (50, 2e-3),
    "parent": (80, 5e-4),
    "branch": (40, 6e-3),
}


class FrozenConfig(StrictOptions):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class AugmentationConfig(FrozenConfig):
    mirror: bool = True
    rotation_degrees: float = Field(30, ge=0, le=180)  # uniform in ±rotation_degrees
    scale: float = Field(0.15, ge=0, lt=1)  # the isotropic factor is uniform in 1 ± scale
    stretch: float = Field(0.08, ge=0, lt=1)  # the extra factor along z is uniform in 1 ± stretch


class PseudoLabelConfig(FrozenConfig):
    score: Fraction = 0.5  # minimum score for `branch`, which ignores the next four fields
    teachers: Literal["both", "static", "dynamic"] = "both"
    objectness: Fraction = 0.95
    class_probability: Fraction = 0.9
    # Eq. 2 adds ln(count) to each logit; `inverse` subtracts it, which favours rare classes.
    calibration: CalibrationMode = "paper"
    nms_iou: Fraction = 0.25  # IoU threshold between pseudo labels
    truth_iou: Fraction = 0.25  # IoU threshold between a pseudo label and a ground-truth box


class DistillationConfig(FrozenConfig):
    weight: Weight = 1
    # Loss weight by name of the detector's dense output.
    targets: dict[str, Weight] = Field({"class": 1})
    form: DistanceForm = "l2"
    by_objectness: bool = False  # weight each proposal by the teacher's objectness


WEAK_DISTILLATION = DistillationConfig(targets={"class": 1, "features": 1}, by_objectness=True)


class ConsistencyConfig(FrozenConfig):
    weight: Weight = 10
    center: Weight = 1
    classes: Weight = 2
    size: Weight = 1


class WeakSupervisionConfig(FrozenConfig):
    """Settings for supervision=2d."""

    # where_needed: run only on views without 2D boxes. for_features: also extract features of
    # provided boxes. for_boxes: replace provided boxes with detected ones.
    image_model: Literal["where_needed", "for_features", "for_boxes"] = "where_needed"
    score: Fraction = 0.5  # minimum 2D score, as a fraction of the class's mean top score
    refine: bool = True
    presence: Fraction = 0.7  # minimum refiner presence probability of a 3D box
    transfer: Weight = 5  # weight of the feature transfer loss


class TrainingConfig(FrozenConfig):
    """Settings of a training run. A base model has no old classes, so `method` has no effect."""

    method: TrainingMethod = "branch"
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)  # None: derived from the scan count
    batch_size: int = Field(8, ge=1, le=256)
    learning_rate: float | None = Field(None, gt=0)  # None: from DEFAULT_SCHEDULES
    new_rate_factor: float = Field(20, gt=0)  # learning rate multiplier for added parameters
    weight_decay: Weight = 0.05
    seed: int = Field(0, ge=0, lt=2**32)
    augmentation: AugmentationConfig = AugmentationConfig()
    balance: Fraction = 0.5  # exponent of inverse class frequency in repeat-factor sampling
    replay_share: float = Field(0.25, gt=0, le=0.5)  # batch fraction from replay sets, if any
    rehearsal_share: Fraction = 0.5  # maximum batch fraction from simulated rooms
    prevalence: float = Field(0.2, gt=0, le=1)  # fraction of production scans with a new class
    supervised_weight: Weight = 10
    pseudo_labels: PseudoLabelConfig = PseudoLabelConfig()
    distillation: DistillationConfig = DistillationConfig()
    consistency: ConsistencyConfig = ConsistencyConfig()
    weak: WeakSupervisionConfig = WeakSupervisionConfig()
    ramp_up: Fraction = 0.2  # fraction of the run; the paper uses 30 of 150 epochs
    ema_decay: tuple[Fraction, Fraction] = (0.99, 0.999)  # during the ramp-up, and after it

    def resolve_defaults(self, scan_count: int, init_source: InitSource) -> "TrainingConfig":
        """Return a copy with `steps` and `learning_rate` set, from DEFAULT_SCHEDULES if None."""
        is_branch = (init_source, self.method) == ("parent", "branch")
        epochs, learning_rate = DEFAULT_SCHEDULES["branch" if is_branch else init_source]
        steps = math.ceil(epochs * scan_count / self.batch_size)
        steps = min(max(steps, MIN_DEFAULT_STEPS), MAX_DEFAULT_STEPS)
        return self.model_copy(
            update={
                "steps": self.steps or steps,
                "learning_rate": self.learning_rate or learning_rate,
            }
        )
