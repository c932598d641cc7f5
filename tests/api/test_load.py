"""A real server under large, stalled and abandoned requests."""

import gzip
import io
import json
import os
import re
import select
import signal
import socket
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest

from coteach3d.api.http_protocol import MAX_HEADER_BYTES
from coteach3d.core.io.labels.schema import ScoredBox, boxes_to_array
from coteach3d.core.io.limits import MAX_POINTS
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.local import Detector
from support.service import NO_WORKER_COMMAND, is_process_alive, run_test_service, wait_until

TIMEOUT_SECONDS = 60
ENVIRONMENT = {"COTEACH3D_STALL_TIMEOUT_SECONDS": "2", "COTEACH3D_MEMORY_LIMIT": "2GB"}


@pytest.fixture(scope="module")
def service(service_directory):
    with run_test_service(service_directory, ENVIRONMENT, NO_WORKER_COMMAND) as running_service:
        yield running_service


@pytest.fixture(scope="module")
def large_xyz(bedroom_scan):
    """The bedroom with each point repeated, so that it is too large for the serving process."""
    xyz = np.load(bedroom_scan)[:, :3].astype(np.float32)
    return np.tile(xyz, (1 + 1_500_000 // len(xyz), 1))


def open_connection(service, data=b""):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(service.url).port))
    connection.settimeout(TIMEOUT_SECONDS)
    connection.sendall(data)
    return connection


def make_header(path, body_bytes):
    return (
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {body_bytes}\r\n\r\n".encode()
    )


def read_until_closed(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def get_metric(client, name):
    return float(re.search(rf"^coteach3d_{name} (\S+)", client.http.get("/metrics").text, re.M)[1])


def list_task_pids(service):
    children = psutil.Process(service.process.pid).children()
    return [child.pid for child in children if "task_process" in " ".join(child.cmdline())]


def test_stalled_connections_are_closed(service):
    expected_statuses_by_request = {
        b"": [],
        b"\r\n": [],
        b"GET /healthz HTTP/1.1\r\nHo": [b"408"],
        make_header("/detect?format=npy", 1000) + b"half": [b"408"],
        make_header("/v2/models/coteach3d/infer", 1000) + b"half": [b"408"],
        make_header("/unknown", 1000) + b"half": [b"404"],
        b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\nGET /hea": [b"200", b"408"],
    }
    with ExitStack() as stack:
        connections = {
            request: stack.enter_context(open_connection(service, request))
            for request in expected_statuses_by_request
        }
        for request, expected_statuses in expected_statuses_by_request.items():
            response = read_until_closed(connections[request])
            assert re.findall(rb"HTTP/1\.1 (\d+)", response) == expected_statuses, request
            if b"408" in expected_statuses:
                problem = json.loads(response.rpartition(b"\r\n\r\n")[2])
                assert problem["type"].endswith(":request-timeout")
                assert ("error" in problem) == (b"/v2" in request)


def test_upload_is_closed_only_below_the_minimum_rate(service, bedroom_scan):
    body = bedroom_scan.read_bytes()
    header = make_header("/detect?format=npy", len(body))
    with (
        open_connection(service, header) as slow_connection,
        open_connection(service, header) as stalled_connection,
    ):
        offset = 0
        while not select.select([stalled_connection], [], [], 0.1)[0]:
            assert offset < len(body) - 300
            stalled_connection.sendall(b"0")
            slow_connection.sendall(body[offset : offset + 300])
            offset += 300
        assert stalled_connection.recv(12) == b"HTTP/1.1 408"
        slow_connection.sendall(body[offset:])
        assert slow_connection.recv(12) == b"HTTP/1.1 200"


def test_oversized_header_is_rejected(service):
    with open_connection(service, b"GET /healthz HTTP/1.1\r\nCookie: ") as connection:
        sent_bytes = 0
        while not select.select([connection], [], [], 0.01)[0]:
            assert sent_bytes < 20 * MAX_HEADER_BYTES
            sent_bytes += connection.send(b"a" * 50_000)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_large_scan_gives_the_same_boxes_by_every_route(service, client, large_xyz, bedroom_scan):
    body = encode_npy(large_xyz)
    client.http.post("/detect?format=npy", content=bedroom_scan.read_bytes()).raise_for_status()
    assert not list_task_pids(service)
    boxes = client.http.post("/detect?format=npy", content=body).json()["boxes"]
    assert list_task_pids(service)
    expected_boxes = Detector(device="cpu").detect(large_xyz).boxes
    assert "bed" in [box.label for box in expected_boxes]
    np.testing.assert_allclose(
        boxes_to_array([ScoredBox(**box) for box in boxes]),
        boxes_to_array(expected_boxes),
        atol=1e-3,
    )
    assert client.http.post("/detect", files={"file": ("a.npy", body)}).json()["boxes"] == boxes
    tensor = {"name": "points", "shape": large_xyz.shape, "datatype": "FP32"}
    tensor["parameters"] = {"binary_data_size": large_xyz.nbytes}
    header = json.dumps({"id": "a", "inputs": [tensor], "outputs": [{"name": "labels"}]}).encode()
    response = client.http.post(
        "/v2/models/coteach3d/infer",
        content=gzip.compress(header + large_xyz.tobytes(), 1),
        headers={"Inference-Header-Content-Length": str(len(header)), "Content-Encoding": "gzip"},
    ).json()
    assert response["id"] == "a"
    assert [output["data"] for output in response["outputs"]] == [[box["label"] for box in boxes]]
    assert client.http.post("/preview?format=npy", content=body).json()["total"] == len(large_xyz)


def test_large_bad_scan_keeps_its_error(client, large_xyz):
    response = client.http.post("/detect", files={"file": ("a.npy", encode_npy(large_xyz)[:-1])})
    assert response.status_code == 422
    assert response.json()["file"] == "a.npy"
    assert "the header declares the shape" in response.json()["cause"]


@pytest.mark.parametrize("path", ["/detect", "/preview"])
def test_small_file_that_expands_beyond_the_memory_is_rejected(client, path):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, points=np.broadcast_to(np.int8(0), (MAX_POINTS, 3)))
    response = client.http.post(f"{path}?format=npz", content=buffer.getvalue())
    assert response.status_code == 503
    assert response.json()["type"].endswith(":insufficient-memory")
    assert "retry-after" not in response.headers


def test_disconnect_stops_the_work(service, client, large_xyz):
    body = encode_npy(large_xyz)
    client.http.post("/detect?format=npy", content=body).raise_for_status()
    (pid,) = list_task_pids(service)
    os.kill(pid, signal.SIGSTOP)  # the task then cannot end by itself
    with open_connection(service, make_header("/detect?format=npy", len(body)) + body):
        wait_until(lambda: get_metric(client, "reserved_memory_bytes"))
        assert get_metric(client, "detections_in_hand") == 1
    wait_until(lambda: not is_process_alive(pid), TIMEOUT_SECONDS)
    wait_until(lambda: not get_metric(client, "reserved_memory_bytes"), TIMEOUT_SECONDS)
    assert get_metric(client, "detections_in_hand") == 0


@pytest.mark.parametrize(("method", "path"), [("GET", "/v2/unknown"), ("DELETE", "/v2")])
def test_every_error_under_v2_has_an_error_member(client, method, path):
    response = client.http.request(method, path)
    assert response.is_client_error
    assert response.json()["error"]
