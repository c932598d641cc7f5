"""Parser for the elements of PLY files.

Mesh libraries reject files that scanners write: polygons of mixed size, or a vertex that spans
two lines.
"""

import re
import struct
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from coteach3d.core.io.scans.raw_points import parse_numbers

MAX_HEADER_BYTES = 1 << 20
HEADER_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?ply\s.*?[\r\n]end_header[ \t]*(\r?\n|\r)", re.DOTALL
)
ENCODINGS = ("ascii", "binary_little_endian", "binary_big_endian")
TYPE_CODE_BY_LEGACY_NAME = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}


@dataclass(frozen=True, slots=True)
class _Property:
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None = None  # set for a list property


@dataclass(frozen=True, slots=True)
class _Element:
    name: str
    row_count: int
    properties: list[_Property] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ElementData:
    records: ndarray  # [row_count] structured, with the scalar properties
    lists: dict[str, tuple[ndarray, ndarray]]  # by name: concatenated values, [row_count] lengths


def _resolve_dtype(type_name: str, encoding: str) -> np.dtype:
    if encoding == "ascii":  # the whole body is parsed to float64 first
        return np.dtype(np.float64)
    dtype = np.dtype(TYPE_CODE_BY_LEGACY_NAME.get(type_name, type_name))
    return dtype.newbyteorder(">" if "big" in encoding else "<")


def _parse_header(header: str) -> tuple[str, list[_Element]]:
    """Return the encoding and the elements that `header` declares."""
    encoding = ""
    elements = []
    for line in header.lower().splitlines():
        match line.split():
            case ["format", format_name, _] if format_name in ENCODINGS:
                encoding = format_name
            case ["element", element_name, row_count] if encoding and row_count.isdecimal():
                elements.append(_Element(element_name, int(row_count)))
            case ["property", "list", length_type_name, type_name, property_name] if elements:
                dtype = _resolve_dtype(type_name, encoding)
                length_dtype = _resolve_dtype(length_type_name, encoding)
                elements[-1].properties.append(_Property(property_name, dtype, length_dtype))
            case ["property", type_name, property_name] if elements:
                elements[-1].properties.append(
                    _Property(property_name, _resolve_dtype(type_name, encoding))
                )
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"the header has the malformed line {line[:80]!r}")
    return encoding, elements


def _make_truncation_error(element: _Element) -> ValueError:
    return ValueError(
        f"the header declares {element.row_count} {element.name} rows, but the body has fewer"
    )


def _locate_properties(element: _Element, body: memoryview, row_count: int) -> ndarray:
    """Return the [row_count * property count + 1] byte offsets of each property, and of the end."""
    layout = [
        (
            prop.dtype.itemsize,
            prop.length_dtype
            and struct.Struct(prop.length_dtype.str[0].replace("|", "<") + prop.length_dtype.char),
        )
        for prop in element.properties
    ]
    offset = 0
    offsets = array("q", [offset])
    try:
        for _ in range(row_count):
            for item_size, length_struct in layout:
                if length_struct is None:
                    offset += item_size
                else:
                    length = int(length_struct.unpack_from(body, offset)[0])
                    offset += length_struct.size + (length * item_size if length > 0 else 0)
                offsets.append(offset)
    except (struct.error, OverflowError) as error:
        raise _make_truncation_error(element) from error
    if offset > len(body):
        raise _make_truncation_error(element)
    return np.frombuffer(offsets, np.int64)


def _read_fixed_rows(element: _Element, body: memoryview) -> tuple[ElementData, int] | None:
    """Return `element` and its byte length, or None if its lists vary in length between rows."""
    sizes = np.diff(_locate_properties(element, body, 1)).tolist()
    fields: list[tuple] = []
    for prop, size in zip(element.properties, sizes, strict=True):
        if prop.length_dtype is None:
            fields.append((prop.name, prop.dtype))
        else:
            length = (size - prop.length_dtype.itemsize) // prop.dtype.itemsize
            fields += [
                (f"{prop.name} length", prop.length_dtype),
                (prop.name, prop.dtype, (length,)),
            ]
    byte_count = element.row_count * sum(sizes)
    list_names = [prop.name for prop in element.properties if prop.length_dtype is not None]
    if byte_count > len(body):
        if not list_names:
            raise _make_truncation_error(element)
        return None
    rows = np.ndarray(element.row_count, fields, body)
    if any((rows[f"{name} length"] != rows[name].shape[1]).any() for name in list_names):
        return None
    lists = {
        name: (rows[name].ravel(), np.broadcast_to(rows[name].shape[1], len(rows)))
        for name in list_names
    }
    scalar_names = [prop.name for prop in element.properties if prop.length_dtype is None]
    return ElementData(rows[scalar_names] if list_names else rows, lists), byte_count


def _gather_values(body: memoryview, dtype: np.dtype, offsets: ndarray) -> ndarray:
    """Return the [N] values of `dtype` at the unaligned byte `offsets` [N] of `body`."""
    return np.ndarray(max(len(body) - dtype.itemsize + 1, 0), dtype, body, strides=(1,))[offsets]


def _read_variable_rows(element: _Element, body: memoryview) -> tuple[ElementData, int]:
    """Return `element` and its byte length."""
    offsets = _locate_properties(element, body, element.row_count)
    starts, ends = (
        bounds.reshape(element.row_count, -1).T for bounds in (offsets[:-1], offsets[1:])
    )
    scalar_fields = [
        (prop.name, prop.dtype) for prop in element.properties if prop.length_dtype is None
    ]
    data = ElementData(np.empty(element.row_count, scalar_fields), {})
    for prop, start, end in zip(element.properties, starts, ends, strict=True):
        if prop.length_dtype is None:
            data.records[prop.name] = _gather_values(body, prop.dtype, start)
        else:
            item_size = prop.dtype.itemsize
            lengths = (end - start - prop.length_dtype.itemsize) // item_size
            value_offsets = np.repeat(end - np.cumsum(lengths) * item_size, lengths)
            value_offsets += np.arange(len(value_offsets)) * item_size
            data.lists[prop.name] = _gather_values(body, prop.dtype, value_offsets), lengths
    return data, int(offsets[-1])


def read_elements(data: bytes, names: Collection[str]) -> dict[str, ElementData]:
    """Return the elements in `names` that have rows. The body after the last one is not read."""
    header = HEADER_PATTERN.match(data, 0, MAX_HEADER_BYTES)
    if not header:
        raise ValueError("the PLY header is missing or truncated")
    encoding, elements = _parse_header(header[0].decode("latin-1"))
    if not any(element.name == "vertex" for element in elements):
        raise ValueError("the header has no vertex element")
    elements = [element for element in elements if element.row_count and element.properties]
    body = memoryview(data)[header.end() :]
    if encoding == "ascii":
        body = parse_numbers(bytes(body)).view(np.uint8).data
    data_by_name: dict[str, ElementData] = {}
    unread_names = {element.name for element in elements if element.name in names}
    while unread_names:
        element = elements.pop(0)
        element_data, byte_count = _read_fixed_rows(element, body) or _read_variable_rows(
            element, body
        )
        body = body[byte_count:]
        if element.name in unread_names:
            unread_names.remove(element.name)
            data_by_name[element.name] = element_data
        # In ascii, unread numbers mean that the columns do not match the header.
        if encoding == "ascii" and body and not elements:
            raise ValueError(
                f"the header declares {element.row_count} {element.name} rows, "
                "but the body has more"
            )
    return data_by_name
