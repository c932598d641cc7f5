"""RawPointData, the unvalidated output of a reader, and the mapping of column names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.limits import MAX_POINTS
from coteach3d.core.runtime.memory import require_memory, require_text_memory
from coteach3d.core.schemas.choices import Unit, UpAxis

MAX_COLUMNS = 32  # a wider array is assumed to be transposed
# The peak memory of a point, beyond that of the file itself.
DECODED_POINT_BYTES = 80  # if a reader decodes or copies its columns
VIEWED_POINT_BYTES = 32  # if its columns are views of the file
NUMBER_TEXT_EXPANSION = 6  # a digit and a space become a float64, in an array that grows
RGB_COLUMNS = ("red", "green", "blue")
COLUMN_ALIASES = {  # by canonical column name
    "x": ("easting", "east", "points:0", "points_0", "points_m_xyz:0"),
    "y": ("northing", "north", "points:1", "points_1", "points_m_xyz:1"),
    "z": ("points:2", "points_2", "points_m_xyz:2", "elevation", "elev", "height"),
    "red": ("r", "rf", "diffuse_red"),
    "green": ("g", "gf", "diffuse_green"),
    "blue": ("b", "bf", "diffuse_blue"),
    "rgb": ("rgba",),
    "intensity": ("i", "scalar_intensity", "reflectance", "reflectivity"),
}


@dataclass(frozen=True, slots=True)
class RawPointData:
    columns: Mapping[str, ndarray]  # [N] by COLUMN_ALIASES key, and optionally "xyz" [N, 3]
    unit: Unit | None = None  # if the file specifies one
    up: UpAxis | None = None  # if the file specifies one
    has_named_fields: bool = False  # if so, the reader did not use the `columns` option
    default_up: UpAxis | None = None  # the format's convention, which a tilted scan departs from
    is_depth_image: bool = False

    def extract_colour(self) -> ndarray | None:
        """Return [N, 3] uint8 RGB, from packed, 0 to 1, 8-bit or 16-bit values."""
        if "rgb" in self.columns and self.columns["rgb"].itemsize == 4:
            packed_rgb = np.ascontiguousarray(self.columns["rgb"]).view(np.uint8)
            return packed_rgb.reshape(-1, 4)[:, 2::-1]
        if not all(name in self.columns for name in RGB_COLUMNS):
            return None
        values = np.stack([self.columns[name] for name in RGB_COLUMNS], axis=1)
        if values.dtype == np.uint8:
            return values
        values = np.nan_to_num(values.astype(np.float32))
        if values.min(initial=0) < 0:  # normals, in a file without column names
            return None
        return (_normalise_range(values) * 255).round().astype(np.uint8)

    def extract_intensity(self) -> ndarray | None:
        """Return [N] float32 intensity in [0, 1]."""
        if "intensity" not in self.columns:
            return None
        values = np.nan_to_num(self.columns["intensity"].astype(np.float32))
        if values.min(initial=0) < 0:  # Leica's signed 12-bit range
            return ((values + 2048) / 4095).clip(0, 1)
        return _normalise_range(values)


def _normalise_range(values: ndarray) -> ndarray:
    """Scale `values` to [0, 1], inferring a full scale of 1, 255 or 65535 from their maximum."""
    max_value = values.max(initial=0)
    return (values / (1 if max_value <= 1 else 255 if max_value <= 255 else 65535)).clip(0, 1)


def check_point_limit(point_count: int, point_bytes: int = DECODED_POINT_BYTES) -> None:
    """Admit `point_count` points of `point_bytes` each, before a reader expands them."""
    if point_count > MAX_POINTS:
        raise TooLargeError(
            f"the scan declares {point_count:,} points, which exceeds the limit of {MAX_POINTS:,}",
            remedy="Split or downsample the scan.",
        )
    require_memory(point_bytes * point_count)


def check_declared_count(declared_count: int, actual_count: int) -> None:
    if declared_count != actual_count:
        raise ValueError(
            f"the header declares {declared_count:,} points, but the body has {actual_count:,}"
        )


def parse_numbers(text: bytes) -> ndarray:
    """Parse the whitespace-separated `text` to [N] float64, ignoring its line structure."""
    require_text_memory(len(text), NUMBER_TEXT_EXPANSION)
    try:
        return np.fromstring(text, sep=" ") if text.strip() else np.empty(0)
    except ValueError as error:
        token = re.search(rb"[^\s\d.eE+\-naifNAIF]\S{0,20}", text)
        detail = f": {token[0].decode('latin-1')!r}" if token else ""
        raise ValueError(f"the points contain text that is not a plain number{detail}") from error


def find_column_indices(column_names: Sequence[str]) -> dict[str, int]:
    """Map each canonical name that occurs in `column_names`, or whose alias does, to its index."""
    lowercase_names = [name.lower() for name in column_names]
    return {
        column: lowercase_names.index(match)
        for column, aliases in COLUMN_ALIASES.items()
        if (match := next((name for name in (column, *aliases) if name in lowercase_names), None))
    }


def normalise_columns(columns: Mapping[str, Any]) -> dict[str, ndarray]:
    """Return the recognised `columns` as [N] arrays under their canonical names."""
    column_names = list(columns)
    return {
        column: np.ravel(columns[column_names[index]])
        for column, index in find_column_indices(column_names).items()
    }


def records_to_columns(records: ndarray) -> dict[str, ndarray]:
    """Return the recognised fields of the structured array `records` as [N] columns."""
    check_point_limit(records.size, VIEWED_POINT_BYTES)
    field_names = records.dtype.names or ()
    flat_records = records.reshape(-1)
    return {
        column: flat_records[field_names[index]]
        for column, index in find_column_indices(field_names).items()
    }


def resolve_column_names(column_count: int, columns: str | None) -> Sequence[str]:
    """Return the names in the `columns` option, or else the default names for `column_count`."""
    if columns:
        column_names = columns.split(",")
        is_count = columns.isdecimal()
        given_count = int(columns) if is_count else len(column_names)
        if given_count > column_count or (is_count and given_count < column_count):
            verb = "specifies" if is_count else "names"
            raise BadInputError(
                f"`columns` {verb} {given_count} columns, but the scan has {column_count}",
                remedy="Correct `columns`, or remove it.",
            )
        if not is_count:
            return column_names
    attribute_names = {3: (), 4: ("intensity",), 5: ("intensity",), 7: ()}
    return [*"xyz", *attribute_names.get(column_count, RGB_COLUMNS)]


def array_to_raw_points(array: ndarray, columns: str | None) -> RawPointData:
    """Split `array` (structured, [N, C] or [H, W, C]) into [N] columns, as named by `columns`."""
    if array.dtype.names is not None:
        return RawPointData(records_to_columns(array), has_named_fields=True)
    if array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= MAX_COLUMNS:
        raise ValueError(
            f"the array shape is {array.shape}; expected one row per point, "
            f"with 3 to {MAX_COLUMNS} columns and x, y, z first"
        )
    rows = array.reshape(-1, array.shape[-1])
    column_indices = find_column_indices(resolve_column_names(rows.shape[1], columns))
    named_columns = {column: rows[:, index] for column, index in column_indices.items()}
    is_xyz_first = [column_indices[axis] for axis in "xyz"] == [0, 1, 2]
    return RawPointData(named_columns | ({"xyz": rows[:, :3]} if is_xyz_first else {}))
