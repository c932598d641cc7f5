"""The stored options of each type of job, and the class name checks that depend on them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from coteach3d.core.errors import ConflictError, ErrorCode
from coteach3d.core.io.labels.schema import get_class_key
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.registry.db.schema import Job, Version
from coteach3d.core.schemas.choices import (
    DetectorName,
    ExistingClassPolicy,
    Preset,
    PromotionPolicy,
    Supervision,
)
from coteach3d.core.schemas.class_names import describe_comma_quoting
from coteach3d.core.schemas.jobs import JobKind
from coteach3d.core.training.config import InitSource, TrainingConfig

# A key of `Job.options`, which is set if the request did not check all of the job's datasets.
FULL_CHECK_KEY = "needs_full_check"


def _quote_class_names(class_names: Sequence[str]) -> str:
    return ", ".join(map(repr, class_names))


def _require_classes(version: Version, class_names: Sequence[str]) -> None:
    """Raise ConflictError unless each of `class_names` is a class of `version`."""
    class_keys = set(map(get_class_key, version.classes))
    if unknown_classes := [name for name in class_names if get_class_key(name) not in class_keys]:
        raise ConflictError(
            f"version {version.version} has no class {_quote_class_names(unknown_classes)}",
            remedy=f"Version {version.version} has the classes {', '.join(version.classes)}."
            + describe_comma_quoting(version.classes),
        )


class DatasetJobOptions(DatasetOptions):
    """The options of a job that reads a dataset."""

    supervision: Supervision = "3d"

    def to_dataset_options(self) -> DatasetOptions:
        """Return only the reading options, which can be unpickled without importing torch."""
        values = {name: getattr(self, name) for name in DatasetOptions.model_fields}
        return DatasetOptions.model_construct(**values)


class EvaluationOptions(DatasetJobOptions):
    supervision: Literal["3d"] = "3d"


class TrainingOptions(DatasetJobOptions):
    promote: PromotionPolicy = "auto"
    recipe: TrainingConfig = TrainingConfig()

    @property
    def uses_provided_2d_boxes(self) -> bool:
        return self.recipe.weak.image_model != "for_boxes"

    @abstractmethod
    def get_init_source(self, job: Job) -> InitSource:
        """Return where the initial weights of `job` come from."""

    def get_labelled_classes(self, job: Job) -> list[str]:
        """Return the classes whose labels in the dataset of `job` are complete."""
        return job.classes

    def to_validation_options(self) -> DatasetJobOptions:
        """Return the options for reading a validation dataset, which always has 3D boxes."""
        return self.model_copy(update={"supervision": "3d"})


class TrainBaseOptions(TrainingOptions):
    supervision: Literal["3d"] = "3d"
    # `detector`, `preset` and `from_starter` apply only if `job.parent` is None.
    detector: DetectorName = "votenet"
    preset: Preset = "small"
    from_starter: bool = False

    def get_init_source(self, job: Job) -> InitSource:
        return "trained" if job.parent or self.from_starter else "scratch"


class IncrementOptions(TrainingOptions):
    existing: ExistingClassPolicy = "refuse"
    labelled: list[str] = Field([])  # existing classes whose labels in the dataset are complete
    replay: bool = False

    def get_init_source(self, job: Job) -> InitSource:
        return "parent"

    def get_labelled_classes(self, job: Job) -> list[str]:
        return job.classes + self.labelled

    def resolve_class_names(
        self, parent: Version, classes: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """Return the target classes and all labelled classes, in the spelling of `parent`.

        Raise ConflictError if `classes` or these options are incompatible with `parent`.
        """
        parent_names_by_key = {get_class_key(name): name for name in parent.classes}
        existing_classes = [name for name in classes if get_class_key(name) in parent_names_by_key]
        if existing_classes and self.existing == "refuse":
            raise ConflictError(
                f"class {_quote_class_names(existing_classes)} already exists "
                f"in version {parent.version}",
                remedy="Specify only new classes, or set existing=extend.",
                code=ErrorCode.CLASS_EXISTS,
            )
        if existing_classes and self.recipe.method == "freeze":
            raise ConflictError(
                f"method=freeze cannot change class {_quote_class_names(existing_classes)}",
                remedy="Set `method` to a value other than freeze.",
            )
        _require_classes(parent, self.labelled)
        target_classes, labelled_classes = (
            [parent_names_by_key.get(get_class_key(name), name) for name in class_names]
            for class_names in (classes, self.labelled)
        )
        return target_classes, list(dict.fromkeys(target_classes + labelled_classes))


class RetirementOptions(BaseModel):
    promote: PromotionPolicy = "auto"
    retire: list[str] = Field(min_length=1)  # the classes to remove

    def validate_parent(self, parent: Version) -> None:
        """Raise ConflictError unless `retire` is a proper subset of the classes of `parent`."""
        _require_classes(parent, self.retire)
        if set(map(get_class_key, parent.classes)) <= set(map(get_class_key, self.retire)):
            raise ConflictError(
                f"retiring {_quote_class_names(self.retire)} would leave "
                f"version {parent.version} with no class",
                remedy="Train a new base with POST /models.",
                code=ErrorCode.NO_CLASS_LEFT,
            )


type JobOptions = TrainBaseOptions | IncrementOptions | RetirementOptions | EvaluationOptions


def needs_full_check(job: Job) -> bool:
    return bool(job.options.get(FULL_CHECK_KEY))


def parse_job_options(job: Job) -> JobOptions:
    """Parse `job.options` as the type that `job.kind` and the key `retire` select.

    A retirement is stored with the kind `incremental`. The keys of other types are ignored.
    """
    if job.kind == JobKind.BASE:
        return TrainBaseOptions.model_validate(job.options)
    if job.kind == JobKind.EVALUATION:
        return EvaluationOptions.model_validate(job.options)
    if job.options.get("retire"):
        return RetirementOptions.model_validate(job.options)
    return IncrementOptions.model_validate(job.options)
