"""Options for reading scans and datasets: columns, unit, up axis, pose and camera intrinsics."""

import json
import math
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from coteach3d.core.geometry.frames import Matrix
from coteach3d.core.geometry.rotations import quaternion_to_matrix
from coteach3d.core.schemas.choices import DatasetSplit, Unit, UpAxis

COLUMN_COUNT_BY_MATRIX_SIZE = {9: 3, 12: 4, 16: 4}  # keyed by element count


def _parse_numbers(value: Any) -> np.ndarray:
    """Flatten `value` to [N] float64. Accept nested lists, or JSON or delimited text."""
    try:
        tokens = re.findall(r"[^\s,;\[\]()]+", value) if isinstance(value, str) else value
        numbers = np.array(tokens, np.float64).ravel()
    except (TypeError, OverflowError) as error:
        raise ValueError(f"expected only numbers: {error}") from error
    if not (np.abs(numbers) < 1e15).all():
        raise ValueError(f"expected finite numbers below 1e15, got {np.abs(numbers).max():g}")
    return numbers


def _parse_matrix(value: Any) -> list[list[float]]:
    numbers = _parse_numbers(value)
    if len(numbers) not in COLUMN_COUNT_BY_MATRIX_SIZE:
        raise ValueError(f"expected a 3x3 or 4x4 matrix, got {len(numbers)} numbers")
    return numbers.reshape(-1, COLUMN_COUNT_BY_MATRIX_SIZE[len(numbers)]).tolist()


def _parse_pose(value: Any) -> list[list[float]]:
    """Parse a matrix, or a quaternion: x,y,z,w, after an optional translation, or an object."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if isinstance(value, dict):
        if sorted(value) != [*"wxyz"]:
            raise ValueError(f"expected a quaternion with keys x, y, z and w, got {[*value][:9]}")
        value = [value[key] for key in "xyzw"]
    numbers = _parse_numbers(value)
    if len(numbers) in COLUMN_COUNT_BY_MATRIX_SIZE:
        return _parse_matrix(numbers)
    if len(numbers) not in (4, 7):
        raise ValueError(
            f"expected a 3x3 or 4x4 matrix, or a quaternion x,y,z,w, got {len(numbers)} numbers"
        )
    x, y, z, w = numbers[-4:]
    if abs((norm := math.hypot(x, y, z, w)) - 1) > 0.02:
        raise ValueError(f"the quaternion {numbers[-4:].tolist()} has norm {norm:.3g}; expected 1")
    return quaternion_to_matrix(w, x, y, z).tolist()


def _parse_auto(value: Any) -> Any:
    """Map "auto" to None, and ignore the case of a name and the spaces around it."""
    name = value.strip().lower() if isinstance(value, str) else value
    return None if name == "auto" else name


def _validate_rigid_transform(rows: Matrix) -> Matrix:
    matrix = np.array(rows)
    rotation = matrix[:3, :3]
    if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.02 or np.linalg.det(rotation) < 0:
        raise ValueError(
            f"expected a rotation, with no scaling or mirroring, got {rotation.round(3).tolist()}"
        )
    if matrix[3:, :3].any():
        raise ValueError(
            f"the last row is {matrix[3].tolist()}; expected 0 0 0 1. "
            "Give the matrix row by row, not transposed"
        )
    return rows


def _parse_intrinsics(value: Any) -> list[float]:
    """Return [fx, fy, cx, cy] in pixels from those four numbers or a 3x3 camera matrix."""
    numbers = _parse_numbers(value)
    if len(numbers) == 9 and not numbers[[3, 6, 7]].any():
        numbers = numbers[[0, 4, 2, 5]]
    if len(numbers) != 4:
        raise ValueError(
            "expected fx,fy,cx,cy in pixels, or the 3x3 matrix row by row, "
            f"got {len(numbers)} numbers: {numbers[:9].tolist()}"
        )
    if numbers[:2].min() <= 0:
        raise ValueError(f"expected fx,fy,cx,cy with positive fx and fy, got {numbers.tolist()}")
    return numbers.tolist()


def _parse_columns(value: Any) -> Any:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    column_names = [name.strip().lower() for name in text.split(",")]
    if not (re.fullmatch("[3-9]|[12][0-9]|3[0-2]", text) or all(map(column_names.count, "xyz"))):
        raise ValueError(
            f"expected a number from 3 to 32, or names such as id,x,y,z, got {text[:100]!r}"
        )
    return ",".join(column_names)


Rotation = Annotated[
    Matrix, BeforeValidator(_parse_matrix), AfterValidator(_validate_rigid_transform)
]
Pose = Annotated[Matrix, BeforeValidator(_parse_pose), AfterValidator(_validate_rigid_transform)]
UnitOption = Annotated[
    Unit | None, BeforeValidator(_parse_auto, json_schema_input_type=Literal["auto", Unit] | None)
]
UpOption = Annotated[
    UpAxis | None,
    BeforeValidator(_parse_auto, json_schema_input_type=Literal["auto", UpAxis] | None),
]
Intrinsics = Annotated[tuple[float, ...], BeforeValidator(_parse_intrinsics)]
Columns = Annotated[str, Field(max_length=1000), BeforeValidator(_parse_columns)]


class ReadingOptions(BaseModel):
    unit: UnitOption = Field(
        None, description="Length unit. Default, auto: the file's, else estimated from the scan"
    )
    up: UpOption = Field(
        None, description="Up axis. Default, auto: the file's, else estimated with the tilt"
    )
    pose: Pose | None = Field(
        None,
        description="World from scan: a 4x4 or 3x3 matrix, or a quaternion x,y,z,w. "
        "`up` is then the world's",
    )
    columns: Columns | None = Field(
        None, description="Column count (4) or column names (id,x,y,z) of a file without a header"
    )
    array: str | None = Field(None, max_length=200, description="Name of the array in an .npz")
    intrinsics: Intrinsics | None = Field(
        None, description="Camera intrinsics of a depth image: fx,fy,cx,cy in pixels"
    )
    depth_scale: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="Depth image values per metre. Default: 1000"
    )

    def apply_overrides(self, other: "ReadingOptions") -> Self:
        """Return a copy that takes every reading option that is not None in `other`."""
        values = {
            option_name: getattr(other, option_name) for option_name in ReadingOptions.model_fields
        }
        overrides = {
            option_name: value for option_name, value in values.items() if value is not None
        }
        return self.model_copy(update=overrides)


class ScanOptions(ReadingOptions):
    format: str | None = Field(None, description="Scan format. Default: the file's extension")


class DatasetOptions(ReadingOptions):
    """Defaults for the options that the dataset's files do not specify."""

    split: DatasetSplit | None = Field(None, description="SUN RGB-D or ScanNet split")
