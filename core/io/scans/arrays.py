"""Readers for array formats: NumPy .npy and .npz, headerless .bin, and JSON."""

import io
import json
import math
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy import ndarray
from numpy.lib import format as npy

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.archives import ArchiveMember, open_zip_members
from coteach3d.core.io.limits import JSON_EXPANSION, MAX_JSON_SCAN_BYTES, MAX_SCAN_BYTES
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.bin_layout import decode_rows
from coteach3d.core.io.scans.json_options import parse_json_scan_options
from coteach3d.core.io.scans.raw_points import (
    VIEWED_POINT_BYTES,
    RawPointData,
    array_to_raw_points,
    check_point_limit,
    find_column_indices,
    normalise_columns,
)
from coteach3d.core.runtime.memory import hold_memory, require_text_memory

POINTS_KEYS = ("points", "xyz", "pc", "point_cloud", "pointcloud", "cloud", "vertices")
COLOUR_KEYS = ("colors", "colours", "rgb", "color", "colour")
NPY_HEADER_BYTES = 1 << 14


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, the Fortran-order flag and the dtype of the .npy in `stream`."""
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("the array contains pickled objects, which are never loaded")
    return shape, fortran_order, dtype


def decode_npy(data: bytes) -> ndarray:
    """Return the array as a view of `data`, so that a header cannot force a large allocation."""
    stream = io.BytesIO(data)
    shape, fortran_order, dtype = _read_npy_header(stream)
    body_bytes = len(data) - stream.tell()
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > body_bytes:
        raise ValueError(
            f"the header declares the shape {shape}, but the body has {body_bytes:,} bytes"
        )
    return np.ndarray(shape, dtype, data, stream.tell(), order="F" if fortran_order else "C")


def read_npy(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    return array_to_raw_points(decode_npy(data), options.columns)


def _read_npz_array(member: ArchiveMember) -> ndarray:
    """Decompress `member` after checking the point count that its header declares."""
    shape, _, _ = _read_npy_header(io.BytesIO(member.read_prefix(NPY_HEADER_BYTES)))
    with hold_memory(2 * min(member.size, MAX_SCAN_BYTES)):  # decompression copies its output
        check_point_limit(math.prod(shape[:-1] or shape), VIEWED_POINT_BYTES)
    return decode_npy(member.read(MAX_SCAN_BYTES))


def _add_colour_columns(raw_points: RawPointData, colours: ndarray) -> RawPointData:
    """Return the N `raw_points` with `colours` added if they are [N, 3] numbers."""
    columns = raw_points.columns
    if "x" in columns and colours.size == 3 * len(columns["x"]) and colours.dtype.kind in "fiu":
        rgb_columns = normalise_columns(dict(zip("rgb", colours.reshape(-1, 3).T, strict=True)))
        return replace(raw_points, columns={**columns, **rgb_columns})
    return raw_points


def read_npz(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    """Read `options.array`, a POINTS_KEYS array, the only array, or separate x, y and z arrays."""
    with open_zip_members(io.BytesIO(data), "") as members:
        members_by_name = {
            member.path.stem.lower(): member for member in members if member.path.suffix == ".npy"
        }
        if members and not members_by_name:
            raise BadInputError(
                f"the file is a zip archive of files such as {members[0].path}, not of .npy arrays",
                remedy="Extract it, and send each scan separately.",
            )
        array_names = list(members_by_name)
        default_keys = [key for key in POINTS_KEYS if key in members_by_name] or array_names
        candidate_keys = [options.array.lower()] if options.array else default_keys
        column_indices = find_column_indices(array_names)
        if len(candidate_keys) > 1 and column_indices.keys() >= set("xyz"):
            return RawPointData(
                {
                    column: _read_npz_array(members_by_name[array_names[index]]).ravel()
                    for column, index in column_indices.items()
                    if with_colour or column in "xyz"
                },
                has_named_fields=True,
            )
        if len(candidate_keys) != 1 or candidate_keys[0] not in members_by_name:
            raise BadInputError(
                "cannot select the point array; "
                f"the arrays are: {', '.join(array_names[:20]) or 'none'}",
                remedy="Set `array` to the name of the point array.",
            )
        raw_points = array_to_raw_points(
            _read_npz_array(members_by_name[candidate_keys[0]]), options.columns
        )
        if with_colour and (
            key := next((key for key in COLOUR_KEYS if key in members_by_name), None)
        ):
            return _add_colour_columns(raw_points, _read_npz_array(members_by_name[key]))
        return raw_points


def read_bin(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    return array_to_raw_points(decode_rows(data, options.columns), options.columns)


def _parse_json_points(points: Any, columns: str | None) -> RawPointData:
    """Parse `points`: a list of objects, an object of lists, or nested lists."""
    if isinstance(points, list) and points and isinstance(points[0], dict):
        field_names = list(points[0])
        recognised_names = (
            field_names[index] for index in find_column_indices(field_names).values()
        )
        points = {name: [point.get(name) for point in points] for name in recognised_names}
    if isinstance(points, dict):
        named_columns = {
            name: column.astype(np.float64) for name, column in normalise_columns(points).items()
        }
        return RawPointData(named_columns, has_named_fields=True)
    return array_to_raw_points(np.array(points or np.empty((0, 3)), np.float64), columns)


def read_json(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    if len(data) > MAX_JSON_SCAN_BYTES:
        raise TooLargeError(
            f"the JSON scan size {len(data):,} exceeds the limit of {MAX_JSON_SCAN_BYTES:,} bytes",
            remedy="Send the scan in a binary format, such as .npy.",
        )
    require_text_memory(len(data), JSON_EXPANSION)
    document = json.loads(data)
    is_object = isinstance(document, dict)
    fields = {key.lower(): value for key, value in document.items()} if is_object else {}
    points = next((fields[key] for key in POINTS_KEYS if key in fields), document)
    if points is document and "boxes" in fields:
        raise BadInputError(
            "the file is a label file, not a scan", remedy="Send the scan file instead."
        )
    file_options = parse_json_scan_options(fields, options)
    raw_points = _parse_json_points(points, options.columns or file_options.get("columns"))
    if with_colour and (key := next((key for key in COLOUR_KEYS if key in fields), None)):
        raw_points = _add_colour_columns(raw_points, np.array(fields[key], np.float32))
    return replace(raw_points, unit=file_options.get("unit"), up=file_options.get("up"))
