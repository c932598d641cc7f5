"""Reader for the Point Cloud Library's PCD format: ascii, binary and binary_compressed.

pypcd4 is not used, because it accepts truncated binary files, allocates whatever size a header
declares, and requires python-neo-lzf, which has no wheel for Python 3.15.
"""

import re
import struct
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import TooLargeError
from coteach3d.core.io.limits import MAX_SCAN_BYTES
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.decoders import require_decoder
from coteach3d.core.io.scans.raw_points import (
    RawPointData,
    check_declared_count,
    check_point_limit,
    find_column_indices,
    parse_numbers,
)
from coteach3d.core.runtime.memory import hold_memory

MAX_HEADER_BYTES = 1 << 16
DATA_LINE_PATTERN = re.compile(rb"[\r\n][ \t]*DATA[ \t]+\w+[ \t]*(\r?\n|\r|\Z)", re.IGNORECASE)
MAX_COMPRESSION_RATIO = 90  # LZF's longest match encodes 264 bytes in 3


@dataclass(frozen=True, slots=True)
class _Field:
    dtype: np.dtype
    column_index: int  # of its first value, in an ascii row
    byte_offset: int  # in a binary record
    value_count: int


@dataclass(frozen=True, slots=True)
class _Header:
    fields: dict[str, _Field]  # only the recognised fields, by canonical column name
    column_count: int
    record_bytes: int
    point_count: int
    encoding: str


def _parse_header(text: str) -> _Header:
    entries = {
        tokens[0]: tokens[1:] for line in text.lower().splitlines() if (tokens := line.split())
    }
    if missing_keys := [key for key in ("fields", "size", "type", "width") if not entries.get(key)]:
        raise ValueError(f"the header has no {missing_keys[0].upper()} line")
    field_names = entries["fields"]
    descriptors = {
        "SIZE": entries["size"],
        "TYPE": entries["type"],
        "COUNT": entries.get("count", ["1"] * len(field_names)),
    }
    for key, values in descriptors.items():
        if len(values) != len(field_names):
            raise ValueError(f"{key} has {len(values)} values, but FIELDS has {len(field_names)}")
    fields = []
    column_count = 0
    record_bytes = 0
    for value_size, type_code, value_count in zip(*descriptors.values(), strict=True):
        if type_code not in ("f", "i", "u") or not (value_size + value_count).isdecimal():
            raise ValueError(
                f"a field has TYPE {type_code}, SIZE {value_size} and COUNT {value_count}; "
                "expected F, I or U, and two non-negative integers"
            )
        dtype = np.dtype(f"<{type_code}{value_size}")
        fields.append(_Field(dtype, column_count, record_bytes, int(value_count)))
        column_count += int(value_count)
        record_bytes += int(value_count) * int(value_size)
    grid_size = int(entries["width"][0]) * int((entries.get("height") or ["1"])[0])
    recognised_fields = {
        column: fields[index]
        for column, index in find_column_indices(field_names).items()
        if fields[index].value_count
    }
    if not recognised_fields:
        raise ValueError("the points have no x or y or z")
    point_count = int((entries.get("points") or [str(grid_size)])[0])
    return _Header(recognised_fields, column_count, record_bytes, point_count, entries["data"][0])


def _decode_ascii(header: _Header, body: bytes) -> dict[str, ndarray]:
    numbers = parse_numbers(body)
    check_declared_count(header.point_count, len(numbers) // header.column_count)
    rows = numbers.reshape(-1, header.column_count)
    columns = {
        column_name: rows[:, field.column_index] for column_name, field in header.fields.items()
    }
    if "rgb" in columns:  # the packed bits are printed as an integer or as a very small float
        packed_rgb = np.nan_to_num(columns["rgb"])
        columns["rgb"] = packed_rgb.astype("<u4" if packed_rgb.max(initial=0) >= 1 else "<f4")
    return columns


def _decode_binary(header: _Header, body: memoryview) -> dict[str, ndarray]:
    point_capacity = len(body) // header.record_bytes
    check_declared_count(header.point_count, min(header.point_count, point_capacity))
    strides = (header.record_bytes,)
    return {
        column_name: np.ndarray(header.point_count, field.dtype, body, field.byte_offset, strides)
        for column_name, field in header.fields.items()
    }


def _decode_compressed(header: _Header, body: memoryview) -> dict[str, ndarray]:
    """Decompress the LZF `body`, which stores each field contiguously, into [N] columns."""
    compressed_bytes, expanded_bytes = (
        struct.unpack_from("<II", body) if len(body) >= 8 else (len(body), 0)
    )
    if (
        compressed_bytes > len(body) - 8
        or expanded_bytes > MAX_COMPRESSION_RATIO * compressed_bytes
    ):
        raise ValueError(
            f"the compressed points are truncated: a body of {len(body):,} bytes declares "
            f"{compressed_bytes:,} compressed and {expanded_bytes:,} expanded bytes"
        )
    check_declared_count(header.point_count, expanded_bytes // header.record_bytes)
    if expanded_bytes > MAX_SCAN_BYTES:
        raise TooLargeError(
            f"the expanded size {expanded_bytes:,} exceeds the limit of {MAX_SCAN_BYTES:,} bytes",
            remedy="Split or downsample the scan.",
        )
    with hold_memory(compressed_bytes + 2 * expanded_bytes):
        check_point_limit(header.point_count)
    require_decoder("lzf")
    import lzf

    decompressed_bytes = lzf.decompress(bytes(body[8 : 8 + compressed_bytes]), expanded_bytes)
    if len(decompressed_bytes or b"") != expanded_bytes:
        raise ValueError(f"the compressed points do not expand to {expanded_bytes:,} bytes")
    return {
        column_name: np.frombuffer(
            decompressed_bytes,
            field.dtype,
            header.point_count * field.value_count,
            field.byte_offset * header.point_count,
        )[:: field.value_count]
        for column_name, field in header.fields.items()
    }


def read_pcd(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    if not (data_line := DATA_LINE_PATTERN.search(data, 0, MAX_HEADER_BYTES)):
        raise ValueError("the PCD header is missing or truncated")
    header = _parse_header(data[: data_line.end()].decode("utf-8-sig", "replace"))
    body = memoryview(data)[data_line.end() :]
    match header.encoding:
        case "ascii":
            return RawPointData(_decode_ascii(header, bytes(body)))
        case "binary" | "binary_compressed" if not header.point_count:
            return RawPointData(dict.fromkeys("xyz", np.empty(0)))
        case "binary":
            return RawPointData(_decode_binary(header, body))
        case "binary_compressed":
            return RawPointData(_decode_compressed(header, body))
    raise ValueError(f"DATA is {header.encoding}; expected ascii, binary or binary_compressed")
