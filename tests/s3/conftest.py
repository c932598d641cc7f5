"""A real S3 server behind a recording proxy, and no access to any other host."""

import os
import socket

import pytest

from coteach3d.core.registry.storage import s3_transport
from coteach3d.core.registry.storage.s3 import S3, S3Store
from coteach3d.core.settings import Settings
from support.s3_proxy import run_proxy
from support.servers import RegionalMinioServer


@pytest.fixture(autouse=True)
def isolate_from_aws(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "SSL_CERT_")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    resolve_address = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve_address(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setattr(s3_transport, "BACKOFF_SECONDS", 0)


@pytest.fixture(scope="session")
def server():
    with RegionalMinioServer() as minio_server:
        yield minio_server


@pytest.fixture
def proxy(server):
    with run_proxy(server.port) as running_proxy:
        yield running_proxy


@pytest.fixture
def make_settings(server, proxy, tmp_path):
    """A factory for settings that select one bucket, which does not exist yet."""
    values = server.make_isolated_settings() | {"s3_endpoint": proxy.url, "data_dir": tmp_path}
    return lambda **overrides: Settings(**values | overrides)


@pytest.fixture
def bucket(make_settings):
    return make_settings().s3_bucket


@pytest.fixture
def make_store(make_settings):
    return lambda **overrides: S3Store(S3(make_settings(**overrides)))


@pytest.fixture
def store(make_store):
    s3_store = make_store()
    s3_store.ensure_exists()
    return s3_store
