import pytest
import safetensors.torch
import torch

from coteach3d.core.model.serialization import REFINER_PREFIX
from support.service import SHORT_INTERVAL_ENVIRONMENT, run_test_service


@pytest.fixture(scope="module")
def service_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def service(service_directory):
    """Run a server process and its worker on an empty data directory."""
    with run_test_service(service_directory, SHORT_INTERVAL_ENVIRONMENT) as running_service:
        yield running_service


@pytest.fixture(scope="module")
def client(service):
    return service.client


@pytest.fixture
def assert_parent_weights_frozen(client):
    """Return a check that a `branch` job kept its parent's backbone and heads bit for bit."""

    def export_weights(version_number):
        weights = safetensors.torch.load(
            client.http.get(f"/models/{version_number}/export").content
        )
        return {
            weight_key: tensor
            for weight_key, tensor in weights.items()
            if not weight_key.startswith(REFINER_PREFIX)
        }

    def assert_weights_frozen(job):
        parent_weights = export_weights(job["parent"])
        weights = export_weights(job["version"])
        assert any(weight_key.startswith("heads.0.") for weight_key in parent_weights)
        assert parent_weights.keys() < weights.keys()
        changed_keys = [
            weight_key
            for weight_key, tensor in parent_weights.items()
            if not torch.equal(tensor, weights[weight_key])
        ]
        assert changed_keys == []

    return assert_weights_frozen
