"""E57 reader, using libE57Format. It merges all scans of a file, each transformed by its pose."""

import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from defusedxml import ElementTree
from numpy import ndarray

from coteach3d.core.geometry.rotations import quaternion_to_matrix
from coteach3d.core.io.limits import MAX_LABEL_BYTES
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.decoders import require_decoder
from coteach3d.core.io.scans.raw_points import (
    RGB_COLUMNS,
    RawPointData,
    check_declared_count,
    check_point_limit,
)

PAGE_BYTES = 1024
CHECKSUM_BYTES = 4  # at the end of each page
DECODER_SCRIPT = Path(__file__).with_name("e57_decoder.py")
AXES_BY_COORDINATE_SYSTEM = {
    "cartesian": ("X", "Y", "Z"),
    "spherical": ("Range", "Azimuth", "Elevation"),
}
POINT_BYTES = 160  # at the peak: the decoded fields, and several copies of the coordinates
COLUMN_BY_ATTRIBUTE_FIELD = {
    **{f"color{name.title()}": name for name in RGB_COLUMNS},
    "intensity": "intensity",
}


def _parse_scan_elements(data: bytes) -> list[Any]:
    """Return each scan's XML element. This runs before libE57Format, which expands entities."""
    if not data.startswith(b"ASTM-E57") or len(data) < PAGE_BYTES:
        raise ValueError("the E57 header is missing or truncated")
    file_bytes, xml_offset, xml_bytes = struct.unpack_from("<3Q", data, 16)
    if file_bytes != len(data):
        raise ValueError(
            f"the header declares {file_bytes:,} bytes, but the file has {len(data):,}"
        )
    if xml_bytes > MAX_LABEL_BYTES:
        raise ValueError(
            f"the declared XML size {xml_bytes:,} exceeds the limit of {MAX_LABEL_BYTES:,} bytes"
        )
    end_offset = min(len(data), xml_offset + 2 * xml_bytes + PAGE_BYTES)
    page_offsets = range(xml_offset - xml_offset % PAGE_BYTES, end_offset, PAGE_BYTES)
    payload = b"".join(
        data[offset : offset + PAGE_BYTES - CHECKSUM_BYTES] for offset in page_offsets
    )
    xml = payload[xml_offset % PAGE_BYTES :][:xml_bytes]
    return ElementTree.fromstring(xml, forbid_dtd=True).findall("{*}data3D/*")


def _read_number(scan_element: Any, path: str, default: float) -> float:
    """Return the scaled number at `path` under `scan_element`, or `default`."""
    node = scan_element.find("/".join(f"{{*}}{part}" for part in path.split("/")))
    return default if node is None else float(node.text or 0) * float(node.get("scale", 1))


def _select_fields(scan_element: Any, with_colour: bool) -> list[str]:
    """Return the field names to decode from `scan_element`, with the three coordinates first."""
    stored_fields = {
        node.tag.rpartition("}")[2] for node in scan_element.find("{*}points/{*}prototype")
    }
    coordinate_system = "cartesian" if "cartesianX" in stored_fields else "spherical"
    coordinate_fields = [
        coordinate_system + axis for axis in AXES_BY_COORDINATE_SYSTEM[coordinate_system]
    ]
    optional_fields = [
        f"{coordinate_system}InvalidState",
        *(COLUMN_BY_ATTRIBUTE_FIELD if with_colour else ()),
    ]
    return coordinate_fields + [name for name in optional_fields if name in stored_fields]


def _run_decoder(data: bytes, requests: list[tuple[int, list[str]]]) -> ndarray:
    """Decode the (scan index, field names) `requests`. Return their rows as flat float64."""
    require_decoder("pye57")
    with tempfile.NamedTemporaryFile(suffix=".e57") as file:  # libE57Format reads only from a path
        file.write(data)
        file.flush()
        command = [sys.executable, "-P", str(DECODER_SCRIPT), file.name]
        result = subprocess.run(command, input=json.dumps(requests).encode(), capture_output=True)
    if result.returncode:
        raise ValueError(result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return np.frombuffer(result.stdout)


def _convert_fields(scan_element: Any, fields: dict[str, ndarray]) -> dict[str, ndarray]:
    """Convert the scan's [N] `fields` to columns: world xyz in metres, attributes in [0, 1]."""
    x, y, z, *_ = fields.values()
    if "sphericalRange" in fields:
        distance, azimuth, elevation, *_ = fields.values()
        horizontal_distance = distance * np.cos(elevation)
        x = horizontal_distance * np.cos(azimuth)
        y = horizontal_distance * np.sin(azimuth)
        z = distance * np.sin(elevation)
    quaternion = [
        _read_number(scan_element, f"pose/rotation/{component}", component == "w")
        for component in "wxyz"
    ]
    xyz = quaternion_to_matrix(*quaternion) @ np.stack([x, y, z])
    xyz += [[_read_number(scan_element, f"pose/translation/{axis}", 0)] for axis in "xyz"]
    columns = dict(zip("xyz", xyz, strict=True))
    for field_name, values in fields.items():
        if field_name.endswith("InvalidState"):
            xyz[:, values != 0] = np.nan
        elif field_name in COLUMN_BY_ATTRIBUTE_FIELD:
            limits_path = (
                f"{'intensity' if field_name == 'intensity' else 'color'}Limits/{field_name}"
            )
            min_value = _read_number(scan_element, f"{limits_path}Minimum", 0)
            max_value = _read_number(scan_element, f"{limits_path}Maximum", 0)
            normalised_values = (
                ((values - min_value) / (max_value - min_value)).clip(0, 1)
                if max_value > min_value
                else values
            )
            columns[COLUMN_BY_ATTRIBUTE_FIELD[field_name]] = normalised_values.astype(np.float32)
    return columns


def read_e57(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    scan_elements = _parse_scan_elements(data)
    point_counts = [
        int(scan_element.find("{*}points").get("recordCount")) for scan_element in scan_elements
    ]
    check_point_limit(sum(map(abs, point_counts)), POINT_BYTES)
    requests = [
        (scan_index, _select_fields(scan_element, with_colour))
        for scan_index, scan_element in enumerate(scan_elements)
        if point_counts[scan_index]
    ]
    if not requests:
        return RawPointData(dict.fromkeys("xyz", np.empty(0)))
    values = _run_decoder(data, requests)
    scan_columns = []
    for scan_index, field_names in requests:
        scan_values, values = np.split(values, [point_counts[scan_index] * len(field_names)])
        check_declared_count(point_counts[scan_index], len(scan_values) // len(field_names))
        fields = dict(zip(field_names, scan_values.reshape(-1, len(field_names)).T, strict=True))
        scan_columns.append(_convert_fields(scan_elements[scan_index], fields))
    merged_columns = {
        column_name: np.concatenate([columns[column_name] for columns in scan_columns])
        for column_name in scan_columns[0]
        if all(column_name in columns for columns in scan_columns)
    }
    return RawPointData(merged_columns, "m")
