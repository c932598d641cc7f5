"""Scan loading: format dispatch, and the validation that every input point cloud passes."""

import io
import re
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path, PurePosixPath

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError, ProblemError
from coteach3d.core.io.archives import make_file_member
from coteach3d.core.io.labels.schema import describe_parse_error
from coteach3d.core.io.limits import MAX_COORDINATE, MAX_SCAN_BYTES
from coteach3d.core.io.options import ReadingOptions, ScanOptions
from coteach3d.core.io.scans.format_options import TEXT_FORMATS, check_format_options
from coteach3d.core.io.scans.raw_points import (
    DECODED_POINT_BYTES,
    VIEWED_POINT_BYTES,
    RawPointData,
    array_to_raw_points,
    check_point_limit,
)
from coteach3d.core.io.types import Scan
from coteach3d.core.runtime.memory import hold_memory, require_memory

MIN_QUANTISATION_STEPS = 200  # representable coordinates across the extent of a scan
FILTERED_POINT_BYTES = 96  # the peak memory of a point, if any have to be removed
NO_POINTS_MESSAGE = "the scan has no finite points"
DEFAULT_SCAN_OPTIONS = ScanOptions()
READERS_BY_FORMAT = {  # format -> (module name, function name)
    "npy": ("arrays", "read_npy"),
    "npz": ("arrays", "read_npz"),
    "bin": ("arrays", "read_bin"),
    "json": ("arrays", "read_json"),
    "ply": ("ply", "read_ply"),
    "pcd": ("pcd", "read_pcd"),
    "e57": ("e57", "read_e57"),
    "png": ("depth", "read_png"),
    "pts": ("text", "read_pts"),
    "obj": ("mesh", "read_obj"),
    "glb": ("mesh", "read_glb"),
    "stl": ("mesh", "read_stl"),
    "usdz": ("mesh", "read_usdz"),  # always raises, naming the formats to export instead
    **dict.fromkeys(("las", "laz"), ("las", "read_las")),
    **dict.fromkeys(TEXT_FORMATS, ("text", "read_text")),
}
SUPPORTED_FORMATS = tuple(format for format in READERS_BY_FORMAT if format != "usdz")
ZIP_FORMATS_BY_ENTRY_FORMAT = {"npy": "npz", **dict.fromkeys(("usd", "usda", "usdc"), "usdz")}
FILE_SIGNATURE_PATTERN = re.compile(
    rb"(?P<npy>\x93NUMPY)|(?P<zip>PK\x03\x04)|(?P<las>LASF)|(?P<e57>ASTM-E57)|(?P<png>\x89PNG)"
    rb"|(?P<glb>glTF[\x01\x02]\x00)"
    rb"|(\xef\xbb\xbf)?((?P<ply>ply\s+(format|comment))|(?P<pcd># \.PCD|VERSION \S+\s+FIELDS))"
)


class BlankScanError(BadInputError):
    """A valid file in which no ray has a return, as from a covered lens."""


def encode_npy(array: ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def infer_format(file_name: str) -> str:
    """Return the lower-case extension of `file_name`, without the dot."""
    return PurePosixPath(file_name).suffix.lower().removeprefix(".")


def _check_precision(xyz: ndarray, stored_dtype: np.dtype) -> None:
    """Reject `xyz` [N, 3] if it spans under MIN_QUANTISATION_STEPS steps of `stored_dtype`."""
    if stored_dtype.kind == "f" and stored_dtype.itemsize < 8:
        sample = np.ascontiguousarray(xyz[:: 1 + len(xyz) // 500].T)
        step = np.spacing(stored_dtype.type(np.abs(sample).max()))
        extent = np.ptp(sample, axis=1).max()
        if 0 < extent < MIN_QUANTISATION_STEPS * float(step):
            raise BadInputError(
                f"the scan's extent is {extent:.3g}, but it is so far from the origin that "
                f"{stored_dtype.name} has rounded its coordinates to steps of {step:.3g}",
                remedy="Export the scan as float64, or subtract an offset first.",
            )


def _find_returns(xyz: ndarray) -> ndarray | slice:
    """Select the points of `xyz` [N, 3] that are finite, and are not repeats of (0, 0, 0).

    Those are the values that sensors store for a ray with no return.
    """
    from coteach3d.core.spatial.returns import count_missing_returns  # Numba is slow to import

    out_of_range_count, zero_count = count_missing_returns(xyz.ravel(), MAX_COORDINATE)
    if not out_of_range_count and zero_count < 2:
        return slice(None)
    require_memory(FILTERED_POINT_BYTES * len(xyz))
    x, y, z = np.abs(xyz).T
    magnitudes = np.maximum(np.maximum(x, y), z)
    return (magnitudes < MAX_COORDINATE) & ((magnitudes > 0) | (zero_count < 2))


def _validate_points(raw_points: RawPointData, with_colour: bool) -> Scan:
    """Convert `raw_points` to a Scan, dropping the points that have no return."""
    if missing_axes := [axis for axis in "xyz" if axis not in raw_points.columns]:
        raise ValueError(f"the points have no {' or '.join(missing_axes)}")
    xyz_columns = [raw_points.columns[axis] for axis in "xyz"]
    for axis, values in zip("xyz", xyz_columns, strict=True):
        if values.dtype.kind not in "fiu":
            raise ValueError(f"{axis} has dtype {values.dtype}, not real numbers")
        if values.ndim != 1:
            raise ValueError(f"{axis} has shape {values.shape}; expected one value per point")
    check_point_limit(
        len(xyz_columns[0]), DECODED_POINT_BYTES if with_colour else VIEWED_POINT_BYTES
    )
    stacked_xyz = raw_points.columns.get("xyz")  # faster to convert than three strided columns
    xyz = (
        np.stack(xyz_columns, 1, dtype=np.float64)
        if stacked_xyz is None
        else stacked_xyz.astype(np.float64, order="C")
    )
    return_mask = _find_returns(xyz)
    valid_xyz = xyz[return_mask]
    if not len(valid_xyz):
        if len(xyz) or raw_points.is_depth_image:
            raise BlankScanError(NO_POINTS_MESSAGE, remedy="Leave the scan out.")
        raise BadInputError(NO_POINTS_MESSAGE, remedy="Export the scan again.")
    _check_precision(valid_xyz, xyz_columns[0].dtype)
    colour = raw_points.extract_colour() if with_colour else None
    intensity = raw_points.extract_intensity() if with_colour else None
    colour, intensity = (
        attribute[return_mask] if attribute is not None and len(attribute) == len(xyz) else None
        for attribute in (colour, intensity)
    )
    dropped_count = len(xyz) - len(valid_xyz)
    return Scan(
        valid_xyz,
        dropped_count,
        raw_points.unit,
        raw_points.up,
        colour,
        intensity,
        raw_points.default_up,
        raw_points.is_depth_image,
    )


def _build_scan(
    read_points: Callable[[], RawPointData],
    input_bytes: int,
    format_name: str,
    file_name: str,
    with_colour: bool,
) -> Scan:
    """Validate the result of `read_points`. Raise any failure as a ProblemError for `file_name`."""
    try:
        with np.errstate(all="ignore"), hold_memory(input_bytes):
            return replace(_validate_points(read_points(), with_colour), file_name=file_name)
    except ProblemError as error:
        error.file = file_name or None
        raise
    except MemoryError:
        raise
    except Exception as error:  # the parsers raise many exception types on corrupt files
        raise BadInputError(
            f"the scan cannot be read as {format_name}: {describe_parse_error(error)}",
            file=file_name or None,
            remedy="Check that the file is complete, has that format, and has one row per point.",
        ) from error


def _detect_format(data: bytes) -> str:
    """Return the format whose file signature starts `data`, or an empty string.

    The first entry of a zip distinguishes "npz" and "usdz" from any other "zip".
    """
    signature = FILE_SIGNATURE_PATTERN.match(data, 0, 200)
    if not signature:
        return ""
    if signature["zip"]:
        name_length = int.from_bytes(data[26:28], "little")
        entry_name = data[30 : 30 + name_length].decode("latin-1")
        return ZIP_FORMATS_BY_ENTRY_FORMAT.get(infer_format(entry_name), "zip")
    return next(format for format, text in signature.groupdict().items() if text)


def _select_reader(
    data: bytes, format: str
) -> Callable[[bytes, ReadingOptions, bool], RawPointData]:
    """Return the reader of `format`, after checking `format` against the signature of `data`."""
    detected_format = _detect_format(data)
    if detected_format == "usdz":
        format = "usdz"
    elif detected_format == "zip" and format in ("npz", "usdz"):
        detected_format = format
    elif (detected_format == "zip" and format in ("", *READERS_BY_FORMAT)) or (
        detected_format in ("zip", "npz") and format == "zip"
    ):
        npz_remedy = " If NumPy wrote it, set format=npz." if detected_format == "npz" else ""
        raise BadInputError(
            "the file is a zip archive, not a single scan",
            remedy=f"Extract it, and send each scan separately.{npz_remedy}",
        )
    if format not in READERS_BY_FORMAT:
        is_supported = detected_format in SUPPORTED_FORMATS
        suggested_formats = detected_format if is_supported else ", ".join(SUPPORTED_FORMATS)
        raise BadInputError(
            f"scan format '{format}' is not supported" if format else "the scan format is unknown",
            remedy=f"Send one of {suggested_formats}, named by the extension or by `format`.",
        )
    if not data:
        raise ValueError("the file is empty")
    if detected_format and READERS_BY_FORMAT[detected_format] != READERS_BY_FORMAT[format]:
        raise BadInputError(
            f"the scan cannot be read as .{format}: it has the signature of .{detected_format}",
            remedy=f"Change the file extension, or set format={detected_format}.",
        )
    module_name, function_name = READERS_BY_FORMAT[format]
    return getattr(import_module(f"coteach3d.core.io.scans.{module_name}"), function_name)


def _check_columns_option(raw_points: RawPointData, options: ReadingOptions) -> RawPointData:
    """Return `raw_points`, unless `options.columns` is set and the scan names its own fields."""
    if options.columns and raw_points.has_named_fields:
        raise BadInputError(
            "`columns` cannot apply to a scan that has named fields", remedy="Remove `columns`."
        )
    return raw_points


def read_scan(
    data: bytes,
    format: str,
    file_name: str,
    options: ReadingOptions = DEFAULT_SCAN_OPTIONS,
    with_colour: bool = False,
) -> Scan:
    """Parse `data` as `format`. `file_name` is used in error messages.

    `options` may be those of a dataset, so an option for another format is ignored.
    Colour and intensity are read only if `with_colour` is set.
    """
    return _build_scan(
        lambda: _select_reader(data, format)(data, options, with_colour),
        len(data),
        f".{format}",
        file_name,
        with_colour,
    )


def load_scan(
    source: Path | bytes,
    options: ScanOptions = DEFAULT_SCAN_OPTIONS,
    name: str = "",
    with_colour: bool = False,
) -> Scan:
    """Read `source` as `options.format`, or else by the extension of `name` or of the path.

    An option that cannot apply to the scan is rejected.
    """
    if isinstance(source, Path):
        name = name or source.name
        source = make_file_member(source, source.parent).read(MAX_SCAN_BYTES)
    format = (options.format or infer_format(name)).lower().removeprefix(".")

    def read_points() -> RawPointData:
        reader = _select_reader(source, format)
        check_format_options(options, format, f"a .{format} scan")
        return _check_columns_option(reader(source, options, with_colour), options)

    return _build_scan(read_points, len(source), f".{format}", name, with_colour)


def array_to_scan(array: ndarray, options: ReadingOptions = DEFAULT_SCAN_OPTIONS) -> Scan:
    """Convert `array` [N, C >= 3] to a Scan, with the same validation as for a file."""
    check_format_options(options, "npy", "an array of points")
    return _build_scan(
        lambda: _check_columns_option(array_to_raw_points(array, options.columns), options),
        array.nbytes,
        "points",
        "",
        with_colour=False,
    )
