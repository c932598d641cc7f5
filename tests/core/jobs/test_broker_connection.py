"""TLS verification and the choice of broker, against a real Redis."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from coteach3d.cli.doctor.storage import check_broker
from coteach3d.cli.local_service import find_free_port
from coteach3d.cli.processes import load_settings
from coteach3d.core.errors import BadInputError
from coteach3d.core.jobs.notifier import QUEUE_NAME, WorkerNotifier
from coteach3d.core.settings import Settings
from support.certificates import write_certificate
from support.servers import Redis
from support.service import wait_until

OTHER_PASSWORD = "password-of-another-server"  # Redis records each use of it in its ACL log
# A consumer cannot be stopped, so it runs in a process of its own.
CONSUMER_SCRIPT = """
import sys, types
from coteach3d.core.runtime.logs import configure_logging
from coteach3d.core.settings import Settings
from coteach3d.worker.celery_consumer import start_consumer

configure_logging(Settings(broker_url=sys.argv[1]))
runner = types.SimpleNamespace(run_pending_jobs=lambda: print("polled the queue", flush=True))
start_consumer(sys.argv[1], runner)
sys.stdin.read()
"""


class TlsRedis(Redis):
    """Accepts TLS on `tls_port`. Tests inspect it through its plaintext port."""

    def __init__(self):
        super().__init__()
        self.tls_port = find_free_port()
        self.certificate_path, self._key_path = write_certificate(self.directory)

    def build_command(self):
        return [
            *super().build_command(),
            *("--tls-port", str(self.tls_port), "--tls-auth-clients", "no"),
            *("--tls-cert-file", self.certificate_path, "--tls-key-file", self._key_path),
        ]

    def get_tls_url(self, password, host="127.0.0.1", query="?ssl_ca_certs={ca_path}"):
        query = query.format(ca_path=self.certificate_path)
        return f"rediss://:{password}@{host}:{self.tls_port}/0{query}"


@pytest.fixture(scope="module")
def running_server():
    with TlsRedis() as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.client.flushall()
    running_server.client.acl_log_reset()
    return running_server


@contextmanager
def run_consumer(broker_url, log_path):
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(
            [sys.executable, "-c", CONSUMER_SCRIPT, broker_url],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
        ) as process,
    ):

        def wait_for_output(expected_text):
            wait_until(lambda: expected_text in log_path.read_text() or process.poll() is not None)
            assert expected_text in log_path.read_text()

        try:
            yield wait_for_output
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("host", "query", "expected_cause"),
    [
        ("127.0.0.1", "", "self-signed certificate"),
        ("127.0.0.1", "?ssl_check_hostname=false", "self-signed certificate"),
        ("localhost", "?ssl_ca_certs={ca_path}", "Hostname mismatch"),
    ],
)
def test_unverified_broker_receives_no_password(server, caplog, host, query, expected_cause):
    settings = Settings(broker_url=server.get_tls_url(OTHER_PASSWORD, host, query))
    result = check_broker(settings)
    assert result.status == "failed"
    assert expected_cause in result.detail
    WorkerNotifier(settings).notify_workers()
    wait_until(lambda: "worker notification failed" in caplog.text)
    assert expected_cause in caplog.records[-1].getMessage()
    assert server.client.acl_log() == []


def test_broker_receives_password_if_verification_is_disabled(server):
    """The control for the test above."""
    broker_url = server.get_tls_url(OTHER_PASSWORD, query="?ssl_cert_reqs=none")
    check_broker(Settings(broker_url=broker_url))
    assert {entry["reason"] for entry in server.client.acl_log()} == {"auth"}


def test_consumer_logs_certificate_error_and_sends_no_password(server, tmp_path):
    with run_consumer(
        server.get_tls_url(OTHER_PASSWORD, query=""), tmp_path / "log"
    ) as wait_for_output:
        wait_for_output("self-signed certificate")
    assert server.client.acl_log() == []
    assert OTHER_PASSWORD not in (tmp_path / "log").read_text()


def test_message_uses_private_ca_and_ignores_celery_variables(server, tmp_path, monkeypatch):
    other_url = server.url.removesuffix("/0") + "/1"
    url_names = ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND")
    module_names = ("CELERY_CONFIG_MODULE", "CELERY_LOADER", "DJANGO_SETTINGS_MODULE")
    environment = {f"CELERY_{name}": other_url for name in url_names}
    environment |= dict.fromkeys(module_names, "missing_module")

    def set_variables():
        for variable_name, value in environment.items():
            monkeypatch.setenv(variable_name, value)

    broker_url = server.get_tls_url(server.password)
    settings = Settings(broker_url=broker_url)
    set_variables()
    assert check_broker(settings).status == "ok"
    set_variables()
    WorkerNotifier(settings).notify_workers()
    wait_until(lambda: server.client.llen(QUEUE_NAME))
    set_variables()
    with run_consumer(broker_url, tmp_path / "log") as wait_for_output:
        wait_for_output("polled the queue")
    assert set(server.client.info("keyspace")) == {"db0"}
    assert (tmp_path / "log").read_text() == "polled the queue\n"


@pytest.mark.parametrize(
    ("broker_url", "expected_cause"),
    [
        ("rediss://:secret@host?ssl_ca_cert=a", "unknown URL option ssl_ca_cert; .* ssl_ca_certs"),
        ("rediss://:secret@host?ssl_ca_certs=/missing.pem", "/missing.pem, which is not a file"),
        ("rediss://:secret@host?ssl_cert_reqs=yes", "ssl_cert_reqs must match required"),
        ("redis://:secret@host?ssl_cert_reqs=required", "starts with rediss://"),
        ("redis://:top;secret@host", "percent-encoded, as %3B"),
    ],
)
def test_invalid_broker_url_error_names_cause(broker_url, expected_cause):
    with pytest.raises(BadInputError, match=expected_cause) as exception_info:
        load_settings(broker_url=broker_url)
    assert "secret" not in str(exception_info.value)
