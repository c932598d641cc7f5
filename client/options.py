"""Typed keyword options, named as in the API. An omitted or None option takes its default."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from coteach3d.client.datasets import DatasetSource
from coteach3d.core.schemas.choices import (
    ExistingClassPolicy,
    InitialWeights,
    PromotionPolicy,
    Supervision,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

ClassNames = str | Iterable[str]  # a list, or "a,b"


class ScanOptions(TypedDict, total=False):
    unit: str | None  # the default is "auto", as for `up`
    up: str | None
    pose: "ArrayLike | Mapping[str, float] | None"  # a matrix, or a quaternion x, y, z, w
    columns: str | int | None
    array: str | None
    intrinsics: "ArrayLike | None"
    depth_scale: float | None


class DatasetOptions(ScanOptions, total=False):
    split: str | None


class DetectOptions(ScanOptions, total=False):
    min_score: float | None
    format: str | None
    version: int | None


class TrainingOptions(DatasetOptions, total=False):
    validation: DatasetSource | None
    steps: int | None
    promote: PromotionPolicy | None
    method: str | None
    settings: Mapping[str, Any] | None


class LearnOptions(TrainingOptions, total=False):
    parent: int | None
    existing: ExistingClassPolicy | None
    labelled: ClassNames | None
    replay: bool | None
    supervision: Supervision | None


class TrainOptions(TrainingOptions, total=False):
    detector: str | None
    preset: str | None
    init: InitialWeights | int | None
