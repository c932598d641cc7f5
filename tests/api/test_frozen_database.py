"""The probes and the routes, while the database accepts connections but does not respond."""

import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import anyio.to_thread
import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.api.serving import model_manager
from coteach3d.core.ops.devices import KernelSelection
from coteach3d.core.registry.db import dialects
from coteach3d.core.registry.db import postgres as postgres_module
from coteach3d.core.settings import Settings
from support.service import wait_until


@pytest.fixture(autouse=True)
def stub_engine_loading(monkeypatch):
    monkeypatch.setattr(
        model_manager.ModelManager, "load_engine", lambda *_: (object(), KernelSelection("plain"))
    )


def create_client(data_directory, **overrides):
    settings = Settings(data_dir=data_directory, poll_seconds=0.05, **overrides)
    return TestClient(create_app(settings), base_url="http://127.0.0.1")


def is_following(client):
    response = client.get("/readyz")
    assert (response.status_code, response.json()["active"]) == (200, 1)
    return response.json()["following"]


@contextmanager
def lock_sqlite(data_directory):
    with closing(sqlite3.connect(data_directory / dialects.SQLITE_FILENAME)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


def assert_outage_response(client):
    response = client.get("/models")
    assert (response.status_code, response.json()["type"]) == (503, "urn:coteach3d:error:outage")


def test_readiness_reports_a_poll_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(dialects, "LOCK_TIMEOUT_SECONDS", 3600)  # so that the poll raises no error
    with create_client(tmp_path) as client:
        assert is_following(client)
        monkeypatch.setattr(model_manager, "SYNC_STALL_SECONDS", 0.5)
        with lock_sqlite(tmp_path):
            wait_until(lambda: not is_following(client))
        wait_until(lambda: is_following(client))


def test_request_to_locked_sqlite_returns_503(tmp_path, monkeypatch):
    monkeypatch.setattr(dialects, "LOCK_TIMEOUT_SECONDS", 0.2)
    with create_client(tmp_path) as client, lock_sqlite(tmp_path):
        assert_outage_response(client)


def test_request_to_frozen_postgres_returns_503(postgres, minio, tmp_path, monkeypatch):
    overrides = postgres.make_isolated_settings() | minio.make_isolated_settings()
    with create_client(tmp_path, **overrides) as client:
        assert is_following(client)
        monkeypatch.setattr(postgres_module, "PING_TIMEOUT_SECONDS", 0.2)
        postgres.signal_process_tree(signal.SIGSTOP)
        try:
            assert_outage_response(client)
            wait_until(lambda: not is_following(client))
        finally:
            postgres.signal_process_tree(signal.SIGCONT)
        wait_until(lambda: is_following(client))
        assert client.get("/models").status_code == 200


def test_probes_respond_while_thread_pool_is_exhausted(tmp_path):
    paths = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/metrics")

    async def occupy_all_threads():
        limiter = anyio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        await limiter.acquire_on_behalf_of(paths)
        return limiter

    with create_client(tmp_path) as client, ThreadPoolExecutor(1) as executor:
        limiter = client.portal.call(occupy_all_threads)
        future = executor.submit(lambda: {client.get(path).status_code for path in paths})
        try:
            assert future.result(timeout=60) == {200}
        finally:
            client.portal.call(limiter.release_on_behalf_of, paths)
