"""In-process detection with an exported model file, without the service."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field, ValidationError

from coteach3d.core.errors import BadInputError
from coteach3d.core.inference.pipeline import Detections, detect_objects, make_empty_detections
from coteach3d.core.io.labels.schema import format_validation_errors
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import BlankScanError, array_to_scan, load_scan
from coteach3d.core.model.serialization import load_model
from coteach3d.core.model.validation import MAX_MODEL_BYTES, validate_model_file
from coteach3d.core.ops.devices import choose_device, select_kernels
from coteach3d.core.schemas.detection import DEFAULT_MIN_SCORE
from coteach3d.core.schemas.option_names import StrictOptions
from coteach3d.core.settings import DEVICE_NAME_PATTERN
from coteach3d.core.starter import read_starter_file
from coteach3d.core.verification.detection import create_verified_engine

_MATMUL_BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_TORCH_LOCK = threading.Lock()  # an engine is not thread-safe, and precision is process-wide


class _DetectOptions(StrictOptions, ScanOptions):
    min_score: float = Field(DEFAULT_MIN_SCORE, ge=0, le=1)


def _get_matmul_precisions() -> list[str]:
    return [backend.fp32_precision for backend in _MATMUL_BACKENDS]


def _set_matmul_precisions(precisions: Sequence[str]) -> None:
    for backend, precision in zip(_MATMUL_BACKENDS, precisions, strict=True):
        backend.fp32_precision = precision


@contextmanager
def _isolate_torch_state() -> Iterator[None]:
    """Hold the lock, and restore the caller's matmul precisions on exit."""
    with _TORCH_LOCK:
        caller_precisions = _get_matmul_precisions()
        try:
            yield
        finally:
            _set_matmul_precisions(caller_precisions)


def _read_model_file(path: str | os.PathLike[str]) -> bytes:
    with Path(path).open("rb") as file:
        content = file.read(min(MAX_MODEL_BYTES, os.fstat(file.fileno()).st_size))
    validate_model_file(content, os.fspath(path))
    return content


def _convert_to_array(points: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(points)
    except ValueError as error:
        raise BadInputError(
            "the scan's rows differ in length", remedy="Pass an array of shape [N, 3]."
        ) from error


class Detector:
    """Detects objects in this process.

    `model` is the path of a file from `coteach3d export`; the default is the starter model.
    `device` is `auto`, `cpu` or `cuda[:n]`; the default is COTEACH3D_DEVICE, or else `auto`.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, device: str | None = None
    ) -> None:
        device = device or os.environ.get("COTEACH3D_DEVICE") or "auto"
        if not re.fullmatch(DEVICE_NAME_PATTERN, device):
            raise BadInputError(
                f"the device name {device!r} is invalid",
                remedy="Set `device` to auto, cpu or cuda[:n].",
            )
        torch_device = choose_device(device)
        # Building a network draws random weights, which must not advance the caller's RNG.
        with _isolate_torch_state(), torch.random.fork_rng(devices=[]):
            model_bytes = read_starter_file() if model is None else _read_model_file(model)
            select_kernels(torch_device)
            self._matmul_precisions = _get_matmul_precisions()
            self._engine, _ = create_verified_engine(load_model(model_bytes, torch_device))

    @property
    def classes(self) -> list[str]:
        return list(self._engine.class_names)

    def detect(
        self, scan: str | os.PathLike[str] | bytes | ArrayLike, **options: Any
    ) -> Detections:
        """Detect objects in `scan`. `options` are those of `Client.detect`, except `version`."""
        provided_options = {name: value for name, value in options.items() if value is not None}
        try:
            detect_options = _DetectOptions(**provided_options)
        except ValidationError as error:
            raise BadInputError(format_validation_errors(error.errors())) from error
        try:
            if isinstance(scan, str | os.PathLike | bytes):
                source = scan if isinstance(scan, bytes) else Path(scan)
                loaded_scan = load_scan(source, detect_options)
            else:
                loaded_scan = array_to_scan(_convert_to_array(scan), detect_options)
        except BlankScanError:
            return make_empty_detections(detect_options)
        with _isolate_torch_state():
            _set_matmul_precisions(self._matmul_precisions)
            return detect_objects(
                self._engine, loaded_scan, detect_options, detect_options.min_score
            )
