"""LAS and LAZ reader, using laspy, with header validation."""

import io
import struct
from collections import defaultdict

import laspy
import lazrs
import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.las_units import detect_frame
from coteach3d.core.io.scans.raw_points import (
    RGB_COLUMNS,
    RawPointData,
    check_declared_count,
    check_point_limit,
)

CHUNK_BYTES = 32 << 20
NOISE_CLASSES = (7, 18)  # ASPRS low noise and high noise
VLR_HEADER_BYTES = 54  # variable-length record
EVLR_HEADER_BYTES = 60  # extended variable-length record
LAYER_COUNT_BY_POINT_FORMAT = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # per compressed chunk


def _check_records(data: bytes) -> None:
    """Check that the declared VLRs and EVLRs fit in `data`; laspy trusts the header."""
    if not data.startswith(b"LASF") or len(data) < 227:
        raise ValueError("the LAS header is missing or truncated")
    points_offset, vlr_count = struct.unpack_from("<II", data, 96)
    if not vlr_count * VLR_HEADER_BYTES <= points_offset <= len(data):
        raise ValueError(
            f"the header declares {vlr_count:,} variable-length records and points at offset "
            f"{points_offset:,}, which do not fit a file of {len(data):,} bytes"
        )
    offset, evlr_count = struct.unpack_from("<QI", data, 235) if data[25] >= 4 else (0, 0)
    for _ in range(evlr_count):
        offset += EVLR_HEADER_BYTES + int.from_bytes(data[offset + 20 : offset + 28], "little")
        if offset > len(data):
            raise ValueError(
                f"an extended record ends at offset {offset:,} in a file of {len(data):,} bytes"
            )


def _check_chunks(data: bytes, header: laspy.LasHeader) -> None:
    """Validate the LAZ chunk sizes: lazrs allocates them, and aborts the process on failure."""
    points_offset = header.offset_to_point_data
    point_format = header.point_format
    (table_offset,) = struct.unpack_from("<q", data, points_offset)
    if table_offset == -1:  # the writer could not seek, and appended the offset
        (table_offset,) = struct.unpack("<q", data[-8:])
    if not points_offset < table_offset <= len(data) - 8:
        raise ValueError(
            f"the compressed points are truncated: the chunk table offset is {table_offset:,} "
            f"in a file of {len(data):,} bytes"
        )
    laz_vlr = lazrs.LazVlr(header.vlrs.get("LasZipVlr")[0].record_data)
    (chunk_count,) = struct.unpack_from("<I", data, table_offset + 4)
    max_chunk_count = 1 + (table_offset - points_offset) // point_format.size
    if chunk_count > max_chunk_count:
        raise ValueError(
            f"the chunk table declares {chunk_count:,} chunks; expected at most {max_chunk_count:,}"
        )
    if laz_vlr.item_size() != point_format.size:
        raise ValueError(
            f"the LAZ item size is {laz_vlr.item_size()} bytes; expected {point_format.size}"
        )
    stream = io.BytesIO(data)
    stream.seek(points_offset)
    chunks = lazrs.read_chunk_table(stream, laz_vlr)
    point_capacity = sum(point_count for point_count, _ in chunks)
    check_declared_count(header.point_count, min(header.point_count, point_capacity))
    offset = points_offset + 8
    for _, chunk_bytes in chunks:
        if chunk_bytes and point_format.id in LAYER_COUNT_BY_POINT_FORMAT:
            layer_count = (
                LAYER_COUNT_BY_POINT_FORMAT[point_format.id] + point_format.num_extra_bytes
            )
            layer_sizes = struct.unpack_from(
                f"<{layer_count}I", data, offset + point_format.size + 4
            )
            declared_bytes = point_format.size + 4 + 4 * layer_count + sum(layer_sizes)
            if declared_bytes != chunk_bytes:
                raise ValueError(
                    f"the chunk at offset {offset:,} declares {declared_bytes:,} bytes; "
                    f"expected {chunk_bytes:,}"
                )
        offset += chunk_bytes


def _select_valid_points(chunk: laspy.ScaleAwarePointRecord) -> ndarray | slice:
    """Return an index of the points of `chunk` that are neither withheld nor classed as noise."""
    is_invalid = np.isin(np.asarray(chunk.classification), NOISE_CLASSES)
    is_invalid |= np.asarray(chunk.withheld, bool)
    return ~is_invalid if is_invalid.any() else slice(None)


def read_las(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    """Read the valid points, with z converted to the unit of x and y."""
    _check_records(data)
    with laspy.open(io.BytesIO(data), laz_backend=laspy.LazBackend.Lazrs) as reader:
        header = reader.header
        if not header.point_count:
            return RawPointData(dict.fromkeys("xyz", np.empty(0)))
        if not header.are_points_compressed:
            point_capacity = (len(data) - header.offset_to_point_data) // header.point_format.size
            check_declared_count(header.point_count, min(header.point_count, point_capacity))
        check_point_limit(header.point_count)
        frame = detect_frame(header, options.unit)
        dimension_names = set(header.point_format.dimension_names) if with_colour else set()
        column_chunks = defaultdict(list)
        try:
            if header.are_points_compressed:
                _check_chunks(data, header)
            for chunk in reader.chunk_iterator(CHUNK_BYTES // header.point_format.size):
                valid_index = _select_valid_points(chunk)
                for column_name in [*"xyz", *dimension_names & {*RGB_COLUMNS, "intensity"}]:
                    column_chunks[column_name].append(np.array(chunk[column_name])[valid_index])
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # a Rust panic; the type is not importable
                raise ValueError("the compressed points are corrupt") from error
            raise
    columns = {
        column_name: np.concatenate(column_chunks.pop(column_name))
        for column_name in list(column_chunks)
    }
    if not len(columns["z"]):
        raise BadInputError(
            f"all {header.point_count:,} points are withheld, or are noise (class 7 or 18)",
            remedy="Export the scan without the withheld flag and those classes.",
        )
    columns["z"] *= frame.z_scale
    return RawPointData(columns, frame.unit, frame.up)
