"""Schemas and parsing for 3D boxes, per-scan label files (`NAME.json`) and `dataset.json`."""

import json
import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, Self

import numpy as np
from numpy import ndarray
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io import limits
from coteach3d.core.io.options import ReadingOptions, Rotation
from coteach3d.core.schemas import detection
from coteach3d.core.schemas.base import SERVER_CONFIG

DATASET_FILE = "dataset.json"


def _reject_control_characters(class_name: str) -> str:
    if any(unicodedata.category(character) == "Cc" for character in class_name):
        raise ValueError(f"the class name {class_name!r} contains a control character")
    return class_name


ClassName = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=limits.MAX_CLASS_NAME_LENGTH),
    AfterValidator(_reject_control_characters),
]
Coordinate = Annotated[
    float, Field(allow_inf_nan=False, gt=-limits.MAX_COORDINATE, lt=limits.MAX_COORDINATE)
]
Length = Annotated[float, Field(allow_inf_nan=False, gt=0, lt=limits.MAX_COORDINATE)]


def get_class_key(class_name: str) -> str:
    """Normalise `class_name` for comparison. Names with equal keys denote the same class."""
    return unicodedata.normalize("NFC", " ".join(class_name.split())).casefold()


class Box(BaseModel):
    """A box in the caller's frame and units."""

    label: ClassName
    center: tuple[Coordinate, Coordinate, Coordinate]
    size: tuple[Length, Length, Length] = Field(description="Along yaw, across it, and along up")
    yaw: Coordinate = Field(description="Radians, counter-clockwise about up")
    rotation: Rotation | None = Field(
        None,
        exclude_if=lambda rotation: rotation is None,
        description="In a tilted frame: 3x3, whose columns are the box's axes. Overrides yaw",
    )

    def get_axes(self, frame: Frame) -> ndarray:
        """Return the [3, 3] rotation whose columns are the directions of `size` in `frame`."""
        return np.array(self.rotation)[:3, :3] if self.rotation else frame.yaw_to_rotation(self.yaw)


class ScoredBox(Box, detection.Box):
    # A detected box that also meets the constraints of a label file.
    model_config = SERVER_CONFIG


class _FileBox(Box):
    @model_validator(mode="before")
    @classmethod
    def _fill_default_yaw(cls, box: Any) -> Any:
        """Make `yaw` optional for a box that has a `rotation`, which overrides it."""
        return {"yaw": 0} | box if isinstance(box, dict) and box.get("rotation") else box

    @field_validator("yaw")
    @classmethod
    def _reject_degrees(cls, yaw: float) -> float:
        if abs(yaw) > 2 * math.tau:
            raise ValueError(f"|yaw| of {abs(yaw):g} exceeds 4π; expected radians, not degrees")
        return yaw


class StrictFile(BaseModel):
    """A schema that ignores unknown keys, but rejects misspelt field names such as `units`."""

    @model_validator(mode="before")
    @classmethod
    def _reject_misspelt_keys(cls, document: Any) -> Any:
        if isinstance(document, dict):
            missing_fields = cls.model_fields.keys() - document.keys()
            for key in document:
                if matches := get_close_matches(key.lower(), missing_fields, n=1, cutoff=0.85):
                    raise ValueError(f"the key `{key}` should be `{matches[0]}`")
        return document


class LabelFile(StrictFile, ReadingOptions):
    boxes: list[_FileBox] = Field(max_length=limits.MAX_BOXES_PER_SCAN)


class DatasetFile(StrictFile, ReadingOptions):
    yaw_is_facing: bool | None = None
    rename: dict[ClassName, ClassName] = Field({})

    def merge_child(self, child: "DatasetFile") -> Self:
        """Return a copy with the keys that `child`, the file of a subdirectory, sets.

        A key that is null in `child` becomes unset. `rename` is merged class by class.
        """
        overrides = {key: getattr(child, key) for key in child.model_fields_set}
        renames = {
            get_class_key(old_name): new_name
            for old_name, new_name in (*self.rename.items(), *child.rename.items())
        }
        return self.model_copy(update=overrides | {"rename": renames})


def boxes_to_array(boxes: Sequence[Box]) -> ndarray:
    """Return `boxes` as [M, 7] float64: center and size in their frame's unit, yaw in radians."""
    return np.array([(*box.center, *box.size, box.yaw) for box in boxes]).reshape(-1, 7)


def to_upright_boxes(boxes: Sequence[Box], frame: Frame) -> tuple[ndarray, ndarray]:
    """Align `boxes` with the up axis of `frame`.

    Return the [M, 7] boxes, laid out as by `boxes_to_array`, and their [M] tilts in radians.
    """
    upright_boxes = boxes_to_array(boxes)
    tilts = np.zeros(len(boxes))
    for index, box in enumerate(boxes):
        if box.rotation:
            upright_boxes[index, 3:6], upright_boxes[index, 6], tilts[index] = frame.to_upright_box(
                upright_boxes[index, 3:6], box.get_axes(frame)
            )
    return upright_boxes, tilts


def format_validation_errors(errors: Sequence[Any]) -> str:
    """Format the first three pydantic `errors`, as in `boxes.2.size.0: Input should be ...`."""
    return "; ".join(
        f"{'.'.join(map(str, error['loc'])) or 'top level'}: {error['msg']}" for error in errors[:3]
    )


def describe_parse_error(error: Exception) -> str:
    """Return a short description of an `error` that a parser raised."""
    if isinstance(error, ValidationError):
        return format_validation_errors(error.errors())
    if isinstance(error, KeyError):
        return f"the key {str(error)[:100]} is missing"
    return str(error)[:300].rstrip(".") or "the data is corrupt"


def reject_duplicate_keys(data: bytes, file_name: str) -> None:
    """Raise BadInputError if an object in the JSON `data` has one key with two different values."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values_by_key: dict[str, Any] = {}
        for key, value in pairs:
            if key in values_by_key and values_by_key[key] != value:
                raise BadInputError(
                    f"the key `{key[:100]}` appears twice in one object, with different values",
                    file=file_name,
                    remedy="Merge the two values, or remove one.",
                )
            values_by_key[key] = value
        return values_by_key

    with suppress(ValueError, RecursionError):  # the file's own parser reports these
        json.loads(data, object_pairs_hook=build_object)


def parse_json[Document: BaseModel](
    model_type: type[Document], data: bytes | str, file_name: str, remedy: str
) -> Document:
    """Parse the JSON `data` as `model_type`. A BadInputError has `file_name` and `remedy`."""
    try:
        return model_type.model_validate(json.loads(data))
    except ValidationError as error:
        raise BadInputError(
            format_validation_errors(error.errors()), file=file_name, remedy=remedy
        ) from error
    except UnicodeDecodeError as error:
        raise BadInputError(
            f"the text is not UTF-8: {error}", file=file_name, remedy="Save the file as UTF-8."
        ) from error
    except (ValueError, RecursionError) as error:
        raise BadInputError(
            f"the text is not valid JSON: {error}", file=file_name, remedy=remedy
        ) from error
