"""The registry of detectors and presets, and the functions that build models from it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from coteach3d.core.detectors.cagroup3d import config as cagroup
from coteach3d.core.detectors.cagroup3d.model import CAGroup
from coteach3d.core.detectors.config import DetectorConfig
from coteach3d.core.detectors.detr3d import config as detr
from coteach3d.core.detectors.detr3d.model import Detr
from coteach3d.core.detectors.protocol import Detector
from coteach3d.core.detectors.resolution import Resolution
from coteach3d.core.detectors.votenet import config as votenet
from coteach3d.core.detectors.votenet.model import VoteNet
from coteach3d.core.model.model import Model
from coteach3d.core.model.released_presets import RELEASED_CONFIGS
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.schemas.choices import DetectorName, Preset

DETECTOR_CLASSES_BY_NAME: dict[DetectorName, Callable[[Any], Detector]] = {
    "votenet": VoteNet,
    "3detr": Detr,
    "3detr-m": Detr,
    "cagroup3d": CAGroup,
}
_SMALL_PREPROCESSING = PreprocessingConfig(points=4096, voxel_mm=30)
_PAPER_PREPROCESSING = PreprocessingConfig(points=20_000, voxel_mm=10)
PRESETS: dict[tuple[DetectorName, Preset], tuple[DetectorConfig, PreprocessingConfig]] = {
    ("votenet", "small"): (votenet.SMALL_CONFIG, _SMALL_PREPROCESSING),
    ("votenet", "paper"): (votenet.PAPER_CONFIG, _PAPER_PREPROCESSING),
    ("3detr", "small"): (detr.SMALL_CONFIG, _SMALL_PREPROCESSING),
    ("3detr", "paper"): (detr.PAPER_CONFIG, _PAPER_PREPROCESSING),
    ("3detr-m", "small"): (detr.SMALL_MASKED_CONFIG, _SMALL_PREPROCESSING),
    ("3detr-m", "paper"): (detr.PAPER_MASKED_CONFIG, _PAPER_PREPROCESSING),
    ("cagroup3d", "small"): (cagroup.SMALL_CONFIG, _SMALL_PREPROCESSING),
    ("cagroup3d", "paper"): (cagroup.PAPER_CONFIG, _PAPER_PREPROCESSING),
}


def build_detector(architecture: dict[str, Any]) -> Detector:
    """Build a randomly initialised detector from the result of `Detector.get_architecture`."""
    if (detector_name := architecture["detector"]) not in DETECTOR_CLASSES_BY_NAME:
        raise ValueError(
            f"unknown detector {detector_name!r}; expected one of {list(DETECTOR_CLASSES_BY_NAME)}"
        )
    return DETECTOR_CLASSES_BY_NAME[detector_name](
        PRESETS[detector_name, "small"][0].model_validate(architecture["config"])
    )


def build_meta_detector(architecture: dict[str, Any]) -> Detector:
    """Build `architecture` on the meta device, so that untrusted sizes allocate no memory."""
    with torch.device("meta"):
        return build_detector(architecture)


def create_untrained_model(detector_name: DetectorName, preset: Preset) -> Model:
    """Create a randomly initialised model with no classes."""
    config, preprocessing = PRESETS[detector_name, preset]
    network = build_detector({"detector": detector_name, "config": config.model_dump()})
    return Model(network, (), preprocessing, preset)


def _get_weight_shapes(architecture: dict[str, Any]) -> dict[str, torch.Size]:
    detector = build_meta_detector(architecture)
    detector.drop_classes()
    return {weight_key: tensor.shape for weight_key, tensor in detector.state_dict().items()}


def _find_preset_config(architecture: dict[str, Any], preset: Preset) -> DetectorConfig | None:
    """Return the newest config of `preset` with the weight shapes of `architecture`, if any."""
    preset_key = (architecture["detector"], preset)
    current_config, _ = PRESETS[preset_key]
    released_configs = map(current_config.model_validate, reversed(RELEASED_CONFIGS[preset_key]))
    weight_shapes = _get_weight_shapes(architecture)
    for config in (current_config, *released_configs):
        if _get_weight_shapes(architecture | {"config": config.model_dump()}) == weight_shapes:
            return config
    return None


def matches_preset(architecture: dict[str, Any], preset: Preset) -> bool:
    """Return whether `architecture`, excluding classes, has the shapes of `preset` in any release.

    This bounds the layer widths, and so the memory, of an untrusted architecture.
    """
    return _find_preset_config(architecture, preset) is not None


def reset_classes(source_model: Model, resolution: Resolution) -> Model:
    """Return a model with the weights of `source_model`, no classes, and scaled by `resolution`."""
    architecture = source_model.detector.get_architecture()
    _, preset_preprocessing = PRESETS[architecture["detector"], source_model.preset]
    config = _find_preset_config(architecture, source_model.preset)
    assert config, "a stored model has the weight shapes of its preset"
    classless_detector = deepcopy(source_model.detector)
    classless_detector.drop_classes()
    detector = build_detector(
        architecture | {"config": config.scale_to_resolution(resolution).model_dump()}
    )
    detector.load_state_dict(classless_detector.state_dict())
    preprocessing = PreprocessingConfig(
        points=round(preset_preprocessing.points * resolution.point_count_scale),
        voxel_mm=round(preset_preprocessing.voxel_mm * resolution.voxel_scale),
        reach=resolution.radius_scale,
    )
    return Model(detector.to(source_model.device), (), preprocessing, source_model.preset)
