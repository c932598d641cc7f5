"""Validation of untrusted model files. The kernels do not check the sizes that they receive."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from coteach3d.core.detectors.box_refiner import BoxRefiner
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.errors import BadInputError, ErrorCode, UnavailableError
from coteach3d.core.io.labels.schema import ClassName, format_validation_errors, get_class_key
from coteach3d.core.model.checksum import LENGTH_BYTES, get_header_length, verify_checksum
from coteach3d.core.model.factory import build_meta_detector, matches_preset
from coteach3d.core.model.serialization import REFINER_PREFIX, Manifest, read_manifest
from coteach3d.core.preprocessing.clouds import PreprocessingConfig

MAX_MODEL_BYTES = 1 << 30
MAX_HEADER_BYTES = 16 << 20
MIN_POINT_COUNT = 1024
MAX_POINT_COUNT = 200_000
MAX_VOXEL_SIZE_MM = 1000
MAX_RADIUS_SCALE = 100
MAX_RANGE_METRES = 100_000

_CLASS_NAME_ADAPTER: TypeAdapter[str] = TypeAdapter(ClassName)


def _check_range(field_name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise ValueError unless `minimum <= value <= maximum`. NaN is rejected."""
    if not minimum <= value <= maximum:
        raise ValueError(f"{field_name} is {value}; expected {minimum} to {maximum}")


def _check_non_negative(field_name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{field_name} is {value}; expected a finite value of at least 0")


def _check_header_length(file_content: bytes) -> None:
    header_length = get_header_length(file_content)
    max_length = min(max(len(file_content) - LENGTH_BYTES, 0), MAX_HEADER_BYTES)
    if not 0 < header_length <= max_length:
        raise ValueError(
            f"the safetensors header length is {header_length} bytes; "
            f"expected more than 0 and at most {max_length}"
        )


def _check_class_name(field_name: str, class_name: str) -> None:
    try:
        normalised_name = _CLASS_NAME_ADAPTER.validate_python(class_name)
    except ValidationError as error:
        raise ValueError(
            f"{field_name} is {class_name!r:.100}: {error.errors()[0]['msg']}"
        ) from error
    if normalised_name != class_name:
        raise ValueError(f"{field_name} is {class_name!r:.100}; expected {normalised_name!r}")


def _check_classes(classes: Sequence[ClassInfo]) -> None:
    if not classes:
        raise ValueError("classes has 0 entries; expected at least 1")
    index_by_key: dict[str, int] = {}
    for index, class_info in enumerate(classes):
        _check_class_name(f"classes[{index}].name", class_info.name)
        first_index = index_by_key.setdefault(get_class_key(class_info.name), index)
        if first_index != index:
            raise ValueError(
                f"classes[{index}].name is {class_info.name!r}; "
                f"expected a name distinct from classes[{first_index}].name"
            )
        _check_non_negative(f"classes[{index}].count", class_info.count)
        for axis, side in enumerate(class_info.mean_size):
            _check_non_negative(f"classes[{index}].mean_size[{axis}]", side)


def _check_preprocessing(config: PreprocessingConfig) -> None:
    _check_range("preprocessing.points", config.points, MIN_POINT_COUNT, MAX_POINT_COUNT)
    _check_range("preprocessing.voxel_mm", config.voxel_mm, 1, MAX_VOXEL_SIZE_MM)
    _check_range("preprocessing.reach", config.reach, 1, MAX_RADIUS_SCALE)
    if config.range is not None:
        _check_range("preprocessing.range", config.range, 1, MAX_RANGE_METRES)


def _check_weights(weights: Mapping[str, Tensor], expected_weights: Mapping[str, Tensor]) -> None:
    """Check that `weights` are finite and match `expected_weights` in key, shape and dtype."""
    if missing_keys := expected_weights.keys() - weights.keys():
        raise ValueError(f"weight {min(missing_keys)!r} is missing; the architecture requires it")
    if extra_keys := weights.keys() - expected_weights.keys():
        raise ValueError(f"weight {min(extra_keys)!r:.100} is not in the architecture")
    for weight_key, expected_weight in expected_weights.items():
        weight = weights[weight_key]
        if weight.shape != expected_weight.shape:
            raise ValueError(
                f"weight {weight_key!r} has shape {list(weight.shape)}; "
                f"expected {list(expected_weight.shape)}"
            )
        if weight.dtype != expected_weight.dtype:
            raise ValueError(
                f"weight {weight_key!r} has dtype {weight.dtype}; expected {expected_weight.dtype}"
            )
        if non_finite_count := int((~weight.isfinite()).sum()):
            raise ValueError(
                f"weight {weight_key!r} has {non_finite_count} non-finite values; expected 0"
            )


def _check_network(manifest: Manifest, file_content: bytes) -> None:
    detector = build_meta_detector(manifest.architecture)
    with torch.device("meta"):
        refiner_weights = BoxRefiner().state_dict(prefix=REFINER_PREFIX) if manifest.refiner else {}
    _check_weights(safetensors.torch.load(file_content), detector.state_dict() | refiner_weights)
    if len(manifest.classes) != detector.class_count:
        raise ValueError(
            f"classes has {len(manifest.classes)} entries; "
            f"expected {detector.class_count}, the class count of the architecture"
        )
    if not matches_preset(manifest.architecture, manifest.preset):
        raise ValueError(
            f"preset is {manifest.preset!r}; the weight shapes match no release of that preset"
        )


def validate_model_file(file_content: bytes, file_name: str) -> dict[str, Any]:
    """Validate `file_content` for `load_model`, and return its manifest as JSON data.

    Raise BadInputError, naming `file_name`, if the model file is invalid.
    """
    try:
        _check_header_length(file_content)
        verify_checksum(file_content)
        manifest = read_manifest(file_content)
        _check_classes(manifest.classes)
        _check_preprocessing(manifest.preprocessing)
        _check_network(manifest, file_content)
        return json.loads(manifest.model_dump_json())
    except ValidationError as error:
        cause = format_validation_errors(error.errors())
    except UnavailableError as error:
        cause = error.cause
    except KeyError as error:
        cause = f"the metadata has no key {error}"
    except (ValueError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        cause = str(error)
    raise BadInputError(
        f"the model file is invalid for this release: {cause}",
        file=file_name,
        remedy="Use a file from GET /models/{version}/export, unchanged.",
        code=ErrorCode.INVALID_MODEL_FILE,
    )
