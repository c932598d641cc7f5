"""libpq's URL forms, options and TLS, and response timeouts, against real PostgreSQL servers."""

import os
import signal
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import exc, text

from coteach3d.cli.local_service import find_free_port
from coteach3d.cli.processes import load_settings
from coteach3d.core.errors import BadInputError, OutageError
from coteach3d.core.registry.db import postgres as postgres_module
from coteach3d.core.registry.db.postgres import open_postgres_engine
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings, parse_database_url
from support.certificates import write_certificate
from support.servers import Postgres

S3_ENDPOINT = f"http://127.0.0.1:{find_free_port()}"  # required with a database URL, but unused


class TlsPostgres(Postgres):
    """Offers TLS, and requests a cleartext password for the database `template1`."""

    def __init__(self):
        super().__init__()
        self.certificate_path, self._key_path = write_certificate(self.directory)
        rules_path = self.directory / "data/pg_hba.conf"
        rules_path.write_text(f"host template1 all all password\n{rules_path.read_text()}")

    def build_command(self):
        file_options = [
            f"--ssl_cert_file={self.certificate_path}",
            f"--ssl_key_file={self._key_path}",
        ]
        return [*super().build_command(), "--ssl=on", *file_options]


@pytest.fixture(scope="module")
def tls_server():
    with TlsPostgres() as server:
        yield server


def get_connection_parameters(database_url):
    """Connect, and return the libpq options of the connection."""
    engine = open_postgres_engine(database_url)
    try:
        with engine.connect() as connection:
            pgconn = connection.connection.driver_connection.pgconn
            return {item.keyword.decode(): item.val.decode() for item in pgconn.info if item.val}
    finally:
        engine.dispose()


@contextmanager
def create_role(server, is_read_only):
    with psycopg.connect(server.get_url("postgres"), autocommit=True) as connection:
        connection.execute("CREATE ROLE member LOGIN PASSWORD 'a/%z b'")
        connection.execute(f"ALTER ROLE member SET default_transaction_read_only = {is_read_only}")
        try:
            yield
        finally:
            connection.execute("DROP ROLE member")


@pytest.mark.parametrize(
    "location",
    [
        "127.0.0.1:{0},127.0.0.1:{1},127.0.0.1:{2}/postgres",
        "127.0.0.1:{0},[::1]:{0},127.0.0.1:{1},127.0.0.1:{2}/postgres",
        "/postgres?host=127.0.0.1,127.0.0.1,127.0.0.1&port={0},{1},{2}",
    ],
)
def test_host_list_selects_the_writable_server(postgres, tls_server, location):
    location = location.format(find_free_port(), tls_server.port, postgres.port)
    settings = Settings(
        database_url=f"postgresql://member:a%2F%z b@{location}", s3_endpoint=S3_ENDPOINT
    )
    with create_role(tls_server, is_read_only=True), create_role(postgres, is_read_only=False):
        parameters = get_connection_parameters(settings.database_url.get_secret_value())
    assert parameters["port"] == str(postgres.port)


def test_url_overrides_variables_which_override_defaults(postgres, monkeypatch, tmp_path):
    def get_timeouts(query=""):
        parameters = get_connection_parameters(postgres.get_url("postgres") + query)
        return parameters["connect_timeout"], parameters["keepalives_idle"]

    assert get_timeouts() == ("3", "5")
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "20")
    assert get_timeouts() == ("20", "5")
    (tmp_path / "services").write_text("[registry]\nkeepalives_idle=30\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv("PGSERVICE", "registry")
    assert get_timeouts() == ("20", "30")
    assert get_timeouts("?connect_timeout=40&keepalives_idle=50") == ("40", "50")


def test_variable_with_libpq_default_overrides_ours(postgres, monkeypatch):
    address = f"127.0.0.1:{postgres.port}"
    database_url = postgres.get_url("postgres").replace(address, f"{address},{address}")
    assert get_connection_parameters(database_url)["target_session_attrs"] == "read-write"
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "any")
    assert get_connection_parameters(database_url)["target_session_attrs"] == "any"


@pytest.mark.parametrize("query", ["", "?sslmode=require", "?sslmode=disable"])
def test_unverified_server_receives_no_cleartext_password(tls_server, query):
    with pytest.raises(exc.OperationalError, match="server requested a cleartext password"):
        get_connection_parameters(tls_server.get_url("template1") + query)


def test_cleartext_password_is_sent_if_verified_or_requested(tls_server, monkeypatch):
    database_url = tls_server.get_url("template1")
    assert get_connection_parameters(f"{database_url}?require_auth=password")["user"] == "tests"
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    monkeypatch.setenv("PGSSLROOTCERT", str(tls_server.certificate_path))
    assert get_connection_parameters(database_url)["user"] == "tests"


def test_verify_full_checks_certificate_and_host_name(tls_server, tmp_path):
    url_prefix = tls_server.get_url("postgres") + "?sslmode=verify-full&sslrootcert="
    trusted_url = f"{url_prefix}{tls_server.certificate_path}"
    assert get_connection_parameters(trusted_url)["sslmode"] == "verify-full"
    with pytest.raises(exc.OperationalError, match="does not match host name"):
        get_connection_parameters(trusted_url.replace("127.0.0.1", "localhost"))
    with pytest.raises(exc.OperationalError, match="certificate verify failed"):
        get_connection_parameters(f"{url_prefix}{write_certificate(tmp_path)[0]}")


def test_transaction_on_frozen_server_raises_outage_and_is_rolled_back(
    postgres, tmp_path, monkeypatch
):
    settings = Settings(
        data_dir=tmp_path, s3_endpoint=S3_ENDPOINT, **postgres.make_isolated_settings()
    )
    registry = Registry(settings, upgrade=False)
    with (
        pytest.raises(OutageError, match=r"no response within 0\.2 s"),
        registry.write_transaction() as db,
    ):
        db.execute(text("CREATE TABLE uncommitted ()"))
        backend_pid = db.scalar(text("SELECT pg_backend_pid()"))
        os.kill(backend_pid, signal.SIGSTOP)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(postgres_module, "RESPONSE_TIMEOUT_SECONDS", 0.2)
                db.execute(text("SELECT 1"))
        finally:
            os.kill(backend_pid, signal.SIGCONT)
    with registry.write_transaction() as db:
        assert db.scalar(text("SELECT to_regclass('uncommitted')")) is None
    registry.engine.dispose()


def test_database_url_accepts_a_socket_directory():
    assert parse_database_url("postgres://me@%2Frun%2Fpostgresql/registry") == {
        "user": "me",
        "host": "/run/postgresql",
        "dbname": "registry",
    }


@pytest.mark.parametrize(
    ("location", "expected_cause"),
    [
        ("one:5432,two:secret/db", "each port"),
        ("one/db?conect_timeout=9", 'invalid URI query parameter: "conect_timeout"'),
        ("one/db?password=secret%zz", "invalid percent-encoded token"),
        ("[::1/db?password=secret", "end of string reached"),
    ],
)
def test_invalid_database_url_error_names_cause(location, expected_cause):
    with pytest.raises(BadInputError, match=expected_cause) as exception_info:
        load_settings(database_url=f"postgresql://me:secret@{location}", s3_endpoint=S3_ENDPOINT)
    assert "secret" not in str(exception_info.value)


def test_secrets_include_every_password_in_the_urls_and_variables(monkeypatch):
    variable_names = ("PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    for variable_name in variable_names:
        monkeypatch.setenv(variable_name, variable_name)
    settings = Settings(
        database_url="postgresql://me:a%2F1@one:5432,[::1]:5433/db?password=b%2F2&sslpassword=c3",
        broker_url="rediss://me:d4@redis:6379?ssl_password=e+5",
        s3_endpoint=S3_ENDPOINT,
    )
    url_secrets = {"a%2F1", "a/1", "b%2F2", "b/2", "c3", "d4", "e+5", "e 5"}
    assert settings.get_secrets() == {*url_secrets, *variable_names}
