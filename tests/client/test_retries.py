"""Client retries, against the real service behind a fault-injecting gateway."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from coteach3d.cli.local_service import find_free_port
from coteach3d.client import BadInputError, Client, UnavailableError, UnreachableError, retries

DROP_RESPONSE = "drop response"  # forward the request, then close the connection


class FaultInjectingHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.command, self.path, body))
        has_fault = self.server.faults and self.command == self.server.fault_method
        fault = self.server.faults.pop(0) if has_fault else None
        if isinstance(fault, httpx.Response):
            response = fault
        else:
            headers = dict(self.headers)
            response = self.server.upstream.request(
                self.command, self.path, content=body, headers=headers
            )
        if fault != DROP_RESPONSE:
            self.send_response_only(response.status_code)
            for header_name, value in response.headers.items():
                self.send_header(header_name, value)
            self.end_headers()
            self.wfile.write(response.content)

    do_GET = do_POST = forward_request


@pytest.fixture
def gateway(service, client, monkeypatch):
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.01)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as server,
        httpx.Client(base_url=service.url, timeout=120, trust_env=False) as server.upstream,
        Client(f"127.0.0.1:{server.server_port}") as server.client,
    ):
        server.faults = []
        server.fault_method = "POST"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_submission_creates_one_job_when_response_is_lost(gateway, client, train_dataset):
    initial_job_ids = {job.id for job in client.jobs()}
    gateway.faults = [DROP_RESPONSE, httpx.Response(502), DROP_RESPONSE]
    job = gateway.client.learn(train_dataset, "plant", steps=10**5)
    assert {job.id for job in client.jobs()} - initial_job_ids == {job.id}
    assert len(gateway.requests) == 4


def test_rollback_is_not_retried_when_response_is_lost(gateway, client, second_version):
    client.activate(second_version)
    gateway.faults = [DROP_RESPONSE]
    with pytest.raises(UnreachableError, match="may have taken effect"):
        gateway.client.rollback()
    (request_body,) = [body for method, _, body in gateway.requests if method == "POST"]
    assert b'"expected_active":%d' % second_version in request_body
    assert client.active() == 1


def test_client_honours_retry_after(gateway, bedroom_scan):
    gateway.faults = [httpx.Response(503, headers={"Retry-After": "1"})]
    start_time = time.monotonic()
    assert gateway.client.detect(bedroom_scan).boxes
    assert time.monotonic() - start_time >= 1

    gateway.faults = [httpx.Response(503, headers={"Retry-After": "3600"})]
    with pytest.raises(UnavailableError, match="answered 503"):
        gateway.client.detect(bedroom_scan)


def test_client_does_not_retry_bad_input(gateway):
    with pytest.raises(BadInputError):
        gateway.client.detect(b"nonsense", format="npy")
    assert len(gateway.requests) == 1


def test_watch_retries_through_outage(gateway, client, train_dataset):
    no_retry_client = Client(gateway.client.url, retry_seconds=0)
    job = no_retry_client.job(client.evaluate(train_dataset).cancel().id)
    gateway.fault_method = "GET"
    gateway.faults = [httpx.Response(502)] * 2 + [DROP_RESPONSE]
    assert [snapshot.status for snapshot in job.watch()] == ["cancelled"]
    assert not gateway.faults


def test_client_reports_non_api_response(gateway):
    gateway.fault_method = "GET"
    gateway.faults = [httpx.Response(200, html="<h1>Sign in</h1>")]
    with pytest.raises(Exception, match="not coteach3d's"):
        gateway.client.models()


def test_client_does_not_retry_address_that_never_responded(monkeypatch):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    with pytest.raises(UnreachableError, match="coteach3d serve"):
        Client(f"127.0.0.1:{find_free_port()}").models()
