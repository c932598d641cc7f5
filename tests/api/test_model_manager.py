"""The model cache, and read-your-writes between the registry and detection."""

import pytest
import torch
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app, prepare_registry
from coteach3d.api.serving.model_manager import MODEL_CACHE_SIZE, ModelManager
from coteach3d.core.model.serialization import read_manifest
from coteach3d.core.registry import activations, deletion, versions
from coteach3d.core.settings import Settings
from coteach3d.core.starter import read_starter_file

VERSION_COUNT = MODEL_CACHE_SIZE + 1


@pytest.fixture(autouse=True)
def stub_engine_loading(monkeypatch):
    monkeypatch.setattr(ModelManager, "load_engine", lambda *_: (object(), None))


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path, poll_seconds=3600)  # no background sync during a test


@pytest.fixture
def registry(settings):
    registry = prepare_registry(settings)
    model_file = read_starter_file()
    manifest = read_manifest(model_file).model_dump(mode="json")
    for _ in range(VERSION_COUNT - 1):
        versions.add_imported_version(registry, model_file, manifest)
    return registry


@pytest.fixture
def manager(registry):
    return ModelManager(registry, torch.device("cpu"), None, None)


def test_cache_evicts_the_least_recently_used_model(manager):
    manager.sync_active_version()
    models = {
        version: manager.load_version_by_number(version) for version in range(1, VERSION_COUNT)
    }
    assert manager.load_version_by_number(1) is models[1]
    manager.sync_active_version()  # must not count as a use
    manager.load_version_by_number(VERSION_COUNT)
    assert manager.load_version_by_number(1) is models[1]
    assert manager.load_version_by_number(2) is not models[2]


def test_sync_evicts_a_deleted_version(manager, registry):
    manager.load_version_by_number(2)
    retained_model = manager.load_version_by_number(3)
    deletion.delete_version(registry, 2)
    manager.sync_active_version()
    assert manager._get_cached_model(2) is None
    assert manager._get_cached_model(3) is retained_model


@pytest.mark.parametrize(
    ("method", "path", "expected_version"),
    [
        ("GET", "/healthz", 1),  # does not sync
        ("GET", "/jobs", 3),
        ("GET", "/jobs/{job_id}", 3),
        ("GET", "/models", 3),
        ("DELETE", "/models/4", 3),
        ("POST", "/models/4/activate", 4),
        ("POST", "/rollback", 2),
    ],
)
def test_route_syncs_the_active_version_before_responding(
    settings, registry, method, path, expected_version
):
    app = create_app(settings)
    served_versions = []

    async def run_recording_app(scope, receive, send):
        async def record_and_send(message):
            if message["type"] == "http.response.start":
                served_versions.append(scope["state"]["app_state"].model_manager.active_version)
            await send(message)

        await app(scope, receive, record_and_send)

    with TestClient(run_recording_app, base_url="http://127.0.0.1") as client:
        job = client.post("/classes/retire", json={"classes": ["bed"]}).json()
        for version_number in (2, 3):  # as another replica would
            with registry.write_transaction() as db:
                activations.activate_version(db, versions.get_version(db, version_number), "test")
        client.request(method, path.format(job_id=job["id"])).raise_for_status()
    assert served_versions == [1, expected_version]
