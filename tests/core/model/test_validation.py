"""Tests that `validate_model_file` names the invalid field, its value and the expected value."""

import json
import math
import re

import pytest
import safetensors.torch
import torch

from coteach3d.core.errors import BadInputError
from coteach3d.core.model.serialization import METADATA_KEY, read_manifest
from coteach3d.core.model.validation import validate_model_file
from coteach3d.core.starter import read_starter_file

WEIGHT_KEY = "heads.0.vote.bias"  # [4] float32


@pytest.fixture
def manifest():
    return read_manifest(read_starter_file()).model_dump(mode="json")


@pytest.fixture
def weights():
    return safetensors.torch.load(read_starter_file())


def dump_model_file(manifest, weights):
    return safetensors.torch.save(weights, {METADATA_KEY: json.dumps(manifest)})


def assert_rejected(manifest, weights, expected_message):
    with pytest.raises(BadInputError, match=re.escape(expected_message)):
        validate_model_file(dump_model_file(manifest, weights), "model")


@pytest.mark.parametrize(
    ("field_name", "minimum", "maximum"),
    [("points", 1024, 200_000), ("voxel_mm", 1, 1000), ("reach", 1, 100), ("range", 1, 100_000)],
)
def test_validation_enforces_preprocessing_range(manifest, weights, field_name, minimum, maximum):
    value_type = float if field_name in ("reach", "range") else int
    for value in (minimum, maximum):
        manifest["preprocessing"][field_name] = value
        validated_manifest = validate_model_file(dump_model_file(manifest, weights), "model")
        assert validated_manifest["preprocessing"][field_name] == value
    for value in map(value_type, (minimum - 1, maximum + 1)):
        manifest["preprocessing"][field_name] = value
        expected_message = f"preprocessing.{field_name} is {value}; expected {minimum} to {maximum}"
        assert_rejected(manifest, weights, expected_message)


def test_validation_rejects_nan_reach(manifest, weights):
    manifest["preprocessing"]["reach"] = math.nan
    assert_rejected(manifest, weights, "preprocessing.reach is nan; expected 1 to 100")


@pytest.mark.parametrize(
    ("field_name", "value", "expected_message"),
    [
        ("name", "", "classes[1].name is '': String should have at least 1 character"),
        ("name", " lamp", "classes[1].name is ' lamp'; expected 'lamp'"),
        ("count", -1, "classes[1].count is -1; expected a finite value of at least 0"),
        ("mean_size", [1, 1, math.inf], "classes[1].mean_size[2] is inf; expected a finite value"),
    ],
)
def test_validation_rejects_invalid_class_field(
    manifest, weights, field_name, value, expected_message
):
    manifest["classes"][1][field_name] = value
    assert_rejected(manifest, weights, expected_message)


def test_validation_rejects_duplicate_class_name(manifest, weights):
    manifest["classes"][0]["name"] = "lamp"
    manifest["classes"][1]["name"] = "Lamp"
    expected_message = "classes[1].name is 'Lamp'; expected a name distinct from classes[0].name"
    assert_rejected(manifest, weights, expected_message)


def test_validation_rejects_wrong_class_count(manifest, weights):
    class_count = len(manifest["classes"])
    del manifest["classes"][1:]
    assert_rejected(manifest, weights, f"classes has 1 entries; expected {class_count}")
    manifest["classes"] = []
    assert_rejected(manifest, weights, "classes has 0 entries; expected at least 1")


def test_validation_rejects_wrong_preset(manifest, weights):
    assert_rejected(manifest | {"preset": "paper"}, weights, "preset is 'paper'")


@pytest.mark.parametrize(
    ("weight", "expected_message"),
    [
        (torch.zeros(5), "has shape [5]; expected [4]"),
        (torch.zeros(4).double(), "has dtype torch.float64; expected torch.float32"),
        (torch.tensor([0, 0, math.nan, math.inf]), "has 2 non-finite values; expected 0"),
    ],
)
def test_validation_rejects_invalid_weight(manifest, weights, weight, expected_message):
    assert_rejected(
        manifest, weights | {WEIGHT_KEY: weight}, f"weight '{WEIGHT_KEY}' {expected_message}"
    )


def test_validation_rejects_extra_and_missing_weights(manifest, weights):
    expected_message = "weight 'extra' is not in the architecture"
    assert_rejected(manifest, weights | {"extra": torch.zeros(1)}, expected_message)
    del weights[WEIGHT_KEY]
    assert_rejected(manifest, weights, f"weight '{WEIGHT_KEY}' is missing")


def test_validation_rejects_header_longer_than_file():
    with pytest.raises(BadInputError, match=r"header length is 9 bytes; .* at most 2"):
        validate_model_file((9).to_bytes(8, "little") + b"{}", "model")
