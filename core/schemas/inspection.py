"""Response schemas of the report on a scan or a dataset."""

from typing import Self, TypedDict

from pydantic import Field, with_config

from coteach3d.core.errors import ProblemError
from coteach3d.core.schemas.base import JsonObject, ResponseModel


class InputProblem(ResponseModel):
    file: str | None
    cause: str
    remedy: str | None
    code: str | None = None  # as in a problem document's `type`

    @classmethod
    def from_error(cls, error: ProblemError) -> Self:
        return cls(file=error.file, cause=error.cause, remedy=error.remedy, code=error.code)

    def to_error(self) -> ProblemError:
        return ProblemError(self.cause, file=self.file, remedy=self.remedy, code=self.code)

    def __str__(self) -> str:
        return str(self.to_error())


@with_config(ResponseModel.model_config)
class CountStatistics(TypedDict):
    min: int
    median: float
    max: int


class ClassSummary(ResponseModel):
    name: str
    requested: bool
    boxes: int
    scans: int
    empty_boxes: int
    mean_size: tuple[float, ...] | None = Field(description="In metres, over the non-empty boxes")
    points_per_box: CountStatistics | None


class InspectionReport(ResponseModel):
    """Counts and bounds cover the finite points, in the files' coordinates."""

    format: str | None = None
    scans: int = 0
    points: int = 0
    min: list[float] | None = None
    max: list[float] | None = None
    classes: list[ClassSummary] = Field([])
    problems: list[InputProblem] = Field([])
    warnings: list[str] = Field([])
    files: list[JsonObject] = Field([], repr=False)
    previews: list[JsonObject] = Field([], repr=False)
