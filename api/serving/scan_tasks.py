"""The tasks that read a request's scan, for `TaskPool`. This module must not import torch."""

import io
import time
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import numpy as np

from coteach3d.api.schemas.detect_request import DetectRequest
from coteach3d.core.inference.preparation import PreparedScan, prepare_scan
from coteach3d.core.io.frames import resolve_frame
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import BlankScanError, load_scan
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.runtime.memory import require_memory, require_text_memory
from coteach3d.core.visualization.preview import Preview, build_preview

MAX_PREVIEW_POINTS = 150_000
PREVIEW_BYTES_PER_POINT = 30  # of JSON
PREVIEW_EXPANSION = 12


class ScanInput[Metadata](NamedTuple):
    options: DetectRequest
    read_scan: Callable[[], Scan]
    metadata: Metadata  # what the route needs from the body for its response


class PreparedInput[Metadata](NamedTuple):
    options: DetectRequest
    prepared_scan: PreparedScan | None  # None if the scan is blank
    metadata: Metadata
    seconds_by_stage: dict[str, float]


def read_whole_file(content: BinaryIO) -> bytes:
    require_memory(content.seek(0, io.SEEK_END))
    content.seek(0)
    return content.read()


def open_uploaded_scan(content: BinaryIO, name: str, options: DetectRequest) -> ScanInput[None]:
    return ScanInput(options, lambda: load_scan(read_whole_file(content), options, name), None)


def prepare_input[Metadata](
    open_input: Callable[[], ScanInput[Metadata]], preprocessing: PreprocessingConfig
) -> PreparedInput[Metadata]:
    """Parse and preprocess the scan of `open_input`."""
    start_time = time.perf_counter()
    options, read_scan, metadata = open_input()
    try:
        scan = read_scan()
    except BlankScanError:
        return PreparedInput(options, None, metadata, {"parse": time.perf_counter() - start_time})
    del read_scan  # it may hold the whole body
    parse_end_time = time.perf_counter()
    prepared_scan = prepare_scan(scan, options, preprocessing)
    seconds_by_stage = {
        "parse": parse_end_time - start_time,
        "prepare": time.perf_counter() - parse_end_time,
    }
    return PreparedInput(options, prepared_scan, metadata, seconds_by_stage)


def build_preview_json(content: BinaryIO, name: str, options: ScanOptions) -> str:
    try:
        scan = load_scan(read_whole_file(content), options, name, with_colour=True)
    except BlankScanError:
        identity = np.eye(4).tolist()
        return Preview(
            name=name, total=0, points=[], colours=None, boxes=[], view_from_scan=identity
        ).model_dump_json()
    point_count = min(len(scan.xyz), MAX_PREVIEW_POINTS)
    require_text_memory(PREVIEW_BYTES_PER_POINT * point_count, PREVIEW_EXPANSION)
    frame, _ = resolve_frame(scan, options)
    return build_preview(LabelledScan(name, scan, [], frame), MAX_PREVIEW_POINTS).model_dump_json()
