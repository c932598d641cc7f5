"""Request schemas. An unknown option is an error, so that a typo is not ignored."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from coteach3d.api.option_fields import RepeatedValues
from coteach3d.api.schemas.detect_request import RequestModel
from coteach3d.core.io.labels.schema import ClassName, get_class_key, reject_duplicate_keys
from coteach3d.core.io.limits import MAX_CLASSES_PER_JOB
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.jobs.options import (
    DatasetJobOptions,
    EvaluationOptions,
    IncrementOptions,
    RetirementOptions,
    TrainBaseOptions,
)
from coteach3d.core.schemas.choices import (
    DetectorName,
    ExistingClassPolicy,
    InitialWeights,
    Preset,
    PromotionPolicy,
    Supervision,
    TrainingMethod,
)
from coteach3d.core.schemas.class_names import split_class_names
from coteach3d.core.training.config import (
    MAX_STEPS,
    WEAK_DISTILLATION,
    TrainingConfig,
)

SETTINGS_SHORTHANDS = ("steps", "method")  # options that are also keys of `settings`
CLASS_LIST_DESCRIPTION = "Comma-separated, with double quotes around a name that has a comma"


class ActivationRequest(RequestModel):
    expected_active: int | None = Field(None, description="409 if another version is active")
    reason: Annotated[str, Field(max_length=1000)] | None = Field(
        None, description="For the history"
    )


class DatasetRequest(RequestModel, DatasetOptions):
    dry_run: bool = Field(False, description="Only check the dataset: 200 and a report, no job")

    def _dump_dataset_options(self, *extra_fields: str) -> dict[str, Any]:
        return self.model_dump(include={*DatasetOptions.model_fields, *extra_fields})

    def to_job_options(self) -> DatasetJobOptions:
        return EvaluationOptions(**self._dump_dataset_options())


def _parse_class_names(value: Any) -> Any:
    """Return the names in `value`: text, a list of names, or RepeatedValues of either."""
    if not isinstance(value, RepeatedValues):
        return split_class_names(value) if isinstance(value, str) else value
    class_names = []
    for parsed_value in map(_parse_class_names, value):
        class_names += parsed_value if isinstance(parsed_value, list) else [parsed_value]
    return class_names


def _require_distinct_names(class_names: list[str]) -> list[str]:
    if len({get_class_key(class_name) for class_name in class_names}) < len(class_names):
        raise ValueError(f"a class is named twice in {class_names}")
    return class_names


ClassNames = Annotated[
    list[ClassName],
    Field(min_length=1, max_length=MAX_CLASSES_PER_JOB),
    BeforeValidator(_parse_class_names),
    AfterValidator(_require_distinct_names),
]
ParentVersion = Annotated[
    int | None, Field(description="By default, the version active when the job starts")
]


class RetireRequest(RequestModel):
    classes: ClassNames = Field(description=CLASS_LIST_DESCRIPTION)
    parent: ParentVersion = None
    promote: PromotionPolicy = "auto"

    def to_job_options(self) -> RetirementOptions:
        return RetirementOptions(promote=self.promote, retire=self.classes)


class TrainingRequest(DatasetRequest):
    model_config = ConfigDict(json_schema_extra={"required": ["classes"]})

    classes: ClassNames = Field(
        [], description=f"{CLASS_LIST_DESCRIPTION}; only a dry run may omit it"
    )
    steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="By default, from the scans")
    method: TrainingMethod | None = Field(None, description="By default, branch")
    promote: PromotionPolicy = "auto"
    supervision: Supervision = Field("3d", description="2d: from images, with no 3D boxes")
    existing: ExistingClassPolicy = Field(
        "refuse", description="`extend` adds scans to a class that exists"
    )
    settings: TrainingConfig = Field(TrainingConfig(), description="Training settings, as JSON")

    @field_validator("settings", mode="before")
    @classmethod
    def _parse_settings(cls, settings: Any) -> Any:
        if not isinstance(settings, str):
            return settings
        reject_duplicate_keys(settings.encode(errors="replace"), "settings")
        try:
            return json.loads(settings)
        except RecursionError as error:
            raise ValueError("the JSON is nested too deeply") from error

    @field_validator("settings")
    @classmethod
    def _reject_conflicts(cls, settings: TrainingConfig, info: ValidationInfo) -> TrainingConfig:
        for name in SETTINGS_SHORTHANDS:
            value = info.data.get(name)
            setting_value = getattr(settings, name) if name in settings.model_fields_set else None
            if None not in (value, setting_value) and value != setting_value:
                raise ValueError(
                    f"`{name}` is set twice, to {value!r} and in `settings` to {setting_value!r}. "
                    f"Set `{name}` once"
                )
        return settings

    @model_validator(mode="after")
    def _require_classes(self) -> Self:
        if not (self.classes or self.dry_run):
            raise ValueError("`classes` is required")
        return self

    def _build_training_config(self) -> TrainingConfig:
        """Return `settings`, with the SETTINGS_SHORTHANDS that are set."""
        overrides = self.model_dump(include=set(SETTINGS_SHORTHANDS), exclude_none=True)
        return self.settings.model_copy(update=overrides)


class IncrementRequest(TrainingRequest):
    parent: ParentVersion = None
    labelled: ClassNames = Field([], description="Old classes that the dataset also labels in full")
    replay: bool = Field(False, description="Also train on the earlier jobs' stored scans")

    @model_validator(mode="after")
    def _reject_labelled_with_2d_supervision(self) -> Self:
        if self.labelled and self.supervision == "2d":
            raise ValueError("supervision=2d reads no 3D boxes, so `labelled` is not allowed")
        return self

    def to_job_options(self) -> IncrementOptions:
        config = self._build_training_config()
        if self.supervision == "2d" and "distillation" not in self.settings.model_fields_set:
            config = config.model_copy(update={"distillation": WEAK_DISTILLATION})
        option_values = self._dump_dataset_options(
            "promote", "existing", "labelled", "replay", "supervision"
        )
        return IncrementOptions(recipe=config, **option_values)


class TrainBaseRequest(TrainingRequest):
    supervision: Literal["3d"] = Field("3d", description="Only POST /classes learns from images")
    detector: DetectorName | None = Field(
        None, description="By default that of `init`, else votenet"
    )
    preset: Preset | None = Field(None, description="By default that of `init`, else small")
    init: InitialWeights | int | None = Field(
        None, description="The weights to start from; by default the starter's, if they fit"
    )

    def to_job_options(self) -> TrainBaseOptions:
        """Return the options, without the detector and the preset, which depend on `init`."""
        return TrainBaseOptions(
            recipe=self._build_training_config(), **self._dump_dataset_options("promote")
        )
