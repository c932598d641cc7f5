import subprocess

import pytest
import torch

from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.core.model.serialization import load_model
from support.models import load_starter_model

pytestmark = pytest.mark.slow


def run_cli(*arguments):
    return subprocess.check_output([*CLI_COMMAND, *map(str, arguments)], text=True)


def test_train_starter_builds_shipped_architecture(tmp_path):
    run_cli("train-starter", tmp_path / "starter.safetensors", "--steps", 3)
    model = load_model((tmp_path / "starter.safetensors").read_bytes(), torch.device("cpu"))
    assert model.class_names == load_starter_model().class_names
    assert model.detector.get_architecture() == load_starter_model().detector.get_architecture()
