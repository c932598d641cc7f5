"""A model file with any changed byte is rejected."""

import random

import pytest
import safetensors
import safetensors.torch
import torch

from coteach3d.api.app import prepare_registry
from coteach3d.core.errors import BadInputError
from coteach3d.core.local import Detector
from coteach3d.core.model.checksum import (
    LENGTH_BYTES,
    METADATA_KEY,
    add_checksum,
    get_header_length,
    read_header,
)
from coteach3d.core.model.serialization import REFINER_PREFIX, dump_model
from coteach3d.core.model.validation import validate_model_file
from coteach3d.core.settings import Settings
from support.models import load_starter_model


@pytest.fixture(scope="module")
def model_file():
    content = dump_model(load_starter_model(), {"seed": 0}, {})
    validate_model_file(content, "model")
    return content


def assert_rejects_changed_byte(content, offset, xor_mask, expected_message=None):
    changed_byte = bytes([content[offset] ^ xor_mask])
    with pytest.raises(BadInputError, match=expected_message):
        validate_model_file(content[:offset] + changed_byte + content[offset + 1 :], "model")


def test_validation_rejects_each_flipped_bit_of_the_checksum_and_its_key(model_file):
    for offset in range(model_file.index(METADATA_KEY.encode()) + len(METADATA_KEY) + 3):
        for bit_index in range(8):
            assert_rejects_changed_byte(model_file, offset, 1 << bit_index)


def test_validation_rejects_a_random_changed_byte(model_file):
    rng = random.Random(0)
    header_end = LENGTH_BYTES + get_header_length(model_file)
    for offset in (*rng.sample(range(header_end), 200), *rng.sample(range(len(model_file)), 50)):
        assert_rejects_changed_byte(model_file, offset, rng.randrange(1, 256))


def test_validation_rejects_a_plausible_change_in_each_part(model_file):
    header = read_header(model_file)
    header_end = LENGTH_BYTES + get_header_length(model_file)
    refiner_key = next(key for key in header if key.startswith(REFINER_PREFIX))
    offsets = [
        header_end + header[key]["data_offsets"][0] for key in (refiner_key, "heads.0.vote.bias")
    ]
    offsets.append(model_file.index(b"chair"))
    for offset in offsets:
        assert_rejects_changed_byte(model_file, offset, 1, "fails its checksum")


def test_local_detector_rejects_a_zeroed_block(model_file, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(model_file[:500_000] + bytes(1 << 16) + model_file[500_000 + (1 << 16) :])
    with pytest.raises(BadInputError, match=r"model\.safetensors: .* fails its checksum"):
        Detector(path, device="cpu")


@pytest.mark.parametrize("manifest", ["{}", '{"name": "\N{SNOWMAN}"}', "x" * 7])
def test_add_checksum_is_idempotent_and_keeps_the_content(manifest, tmp_path):
    weight = torch.arange(3.0)
    content = add_checksum(safetensors.torch.save({"weight": weight}, {METADATA_KEY: manifest}))
    assert add_checksum(content) == content
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()[METADATA_KEY] == manifest
        assert torch.equal(file.get_tensor("weight"), weight)


def test_new_registry_stores_the_starter_with_a_checksum(tmp_path):
    prepare_registry(Settings(data_dir=tmp_path)).engine.dispose()
    (path,) = (tmp_path / "objects/models").iterdir()
    assert_rejects_changed_byte(path.read_bytes(), 500_000, 1, "fails its checksum")
