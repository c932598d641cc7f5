"""Model files stay usable after the widths of their preset change."""

import json

import pytest
import safetensors.torch

from coteach3d.core.detectors.resolution import Resolution
from coteach3d.core.errors import BadInputError
from coteach3d.core.model.checksum import METADATA_KEY
from coteach3d.core.model.factory import PRESETS, build_detector, reset_classes
from coteach3d.core.model.released_presets import RELEASED_CONFIGS
from coteach3d.core.model.serialization import read_manifest
from coteach3d.core.model.validation import validate_model_file
from coteach3d.core.starter import read_starter_file
from support.models import load_starter_model


@pytest.mark.parametrize("preset_key", PRESETS, ids="-".join)
def test_current_preset_is_recorded(preset_key):
    config, _ = PRESETS[preset_key]
    recorded_config = config.model_validate(RELEASED_CONFIGS[preset_key][-1])
    assert recorded_config == config, "append the new config to RELEASED_CONFIGS"


def test_model_is_valid_and_initialises_a_base_after_its_preset_changes(monkeypatch):
    resolution = Resolution(voxel_scale=2, point_count_scale=2.25, radius_scale=3)
    model = load_starter_model()
    expected_architecture = reset_classes(model, resolution).detector.get_architecture()
    config, preprocessing = PRESETS["votenet", "small"]
    wider_config = config.model_copy(update={"seed_width": 192, "vote_width": 96})
    monkeypatch.setitem(PRESETS, ("votenet", "small"), (wider_config, preprocessing))
    assert validate_model_file(read_starter_file(), "model")["preset"] == "small"
    assert reset_classes(model, resolution).detector.get_architecture() == expected_architecture


def test_validation_rejects_widths_of_no_release():
    manifest = read_manifest(read_starter_file()).model_dump(mode="json") | {"refiner": None}
    manifest["architecture"]["config"]["levels"][0]["widths"] = [1024, 64]
    weights = build_detector(manifest["architecture"]).state_dict()
    content = safetensors.torch.save(weights, {METADATA_KEY: json.dumps(manifest)})
    with pytest.raises(BadInputError, match="match no release of that preset"):
        validate_model_file(content, "model")
