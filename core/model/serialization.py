"""The model file format: safetensors weights, with a checksum and a JSON manifest as metadata."""

import json
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel

from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.errors import UnavailableError
from coteach3d.core.model.checksum import METADATA_KEY, add_checksum, read_header
from coteach3d.core.model.factory import build_detector
from coteach3d.core.model.model import Model
from coteach3d.core.model.upgrades import upgrade_manifest
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.schemas.choices import Preset

REFINER_PREFIX = "refiner."


class Manifest(BaseModel):
    format: Literal[2] = 2  # incremented only by a change that earlier releases cannot ignore
    preset: Preset
    architecture: dict[str, Any]
    classes: tuple[ClassInfo, ...]
    preprocessing: PreprocessingConfig
    settings: dict[str, Any]  # the training config, including the seed
    metrics: dict[str, Any]
    refiner: Literal[1] | None = None  # the format of the refiner's weights, if it has any


def dump_model(model: Model, settings: dict[str, Any], metrics: dict[str, Any]) -> bytes:
    manifest = Manifest(
        preset=model.preset,
        architecture=model.detector.get_architecture(),
        classes=model.classes,
        preprocessing=model.preprocessing,
        settings=settings,
        metrics=metrics,
        refiner=1 if model.refiner else None,
    )
    refiner_weights = {
        REFINER_PREFIX + weight_key: tensor for weight_key, tensor in model.refiner.items()
    }
    state_dict = model.detector.state_dict() | refiner_weights
    weights = {weight_key: tensor.cpu().contiguous() for weight_key, tensor in state_dict.items()}
    return add_checksum(safetensors.torch.save(weights, {METADATA_KEY: manifest.model_dump_json()}))


def parse_manifest(stored_manifest: dict[str, Any]) -> Manifest:
    """Upgrade and validate the manifest of a model file, or the registry's copy of it."""
    expected_format = Manifest.model_fields["format"].default
    if stored_manifest["format"] != expected_format:
        raise UnavailableError(
            f"the model file's format is {stored_manifest['format']}; expected {expected_format}",
            remedy="Use the release that wrote the model file.",
        )
    return Manifest.model_validate(upgrade_manifest(stored_manifest))


def read_manifest(file_content: bytes) -> Manifest:
    return parse_manifest(json.loads(read_header(file_content)["__metadata__"][METADATA_KEY]))


def load_model(file_content: bytes, device: torch.device) -> Model:
    manifest = read_manifest(file_content)
    detector = build_detector(manifest.architecture)
    weights = safetensors.torch.load(file_content)
    refiner_weights = {
        weight_key.removeprefix(REFINER_PREFIX): weights.pop(weight_key)
        for weight_key in sorted(weights)
        if weight_key.startswith(REFINER_PREFIX)
    }
    detector.load_state_dict(weights)
    detector.to(device).train(False)
    return Model(
        detector, manifest.classes, manifest.preprocessing, manifest.preset, refiner_weights
    )
