"""Requests that need no training, against a server process."""

import http.client
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.core.io.labels.schema import LabelFile
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.starter import build
from support.files import CRATE_BOX, RANDOM_POINTS, make_crate_files, make_ply_bytes, make_zip_bytes
from support.service import run_test_service

CURL_HEADERS = {"content-type": "application/x-www-form-urlencoded"}
SCAN_FILES = {"file": ("scan.npy", encode_npy(RANDOM_POINTS))}


def make_dataset_request(files=None, **fields):
    return {
        "files": {"file": ("d.zip", make_zip_bytes(files or make_crate_files()))},
        "data": {"classes": "crate", **fields},
    }


def make_validation_request(content):
    request = make_dataset_request()
    request["files"]["validation"] = ("v.zip", content)
    return request


def test_service_detects_with_an_empty_data_directory(client, bedroom_scan):
    response = client.detect(bedroom_scan)
    assert (response["version"], response["warnings"]) == (1, [])
    assert "bed" in [box["label"] for box in response["boxes"]]
    assert len(LabelFile.model_validate(response).boxes) == len(response["boxes"])
    assert client.http.get("/readyz").json()["active"] == 1
    assert client.http.get("/readyz").json()["kernels"] in ("numba", "triton")
    (starter,) = client.list_models()["versions"]
    assert starter == client.http.get("/models/1").json()
    assert (starter["kind"], starter["parent"]) == ("base", None)


def test_detect_response_is_independent_of_the_body_encoding(client, bedroom_scan):
    expected = client.detect(bedroom_scan, min_score=0.1)
    ply_bytes = make_ply_bytes(np.load(bedroom_scan))
    for request in (
        {"content": bedroom_scan.read_bytes(), "params": {"format": "npy", "min_score": 0.1}},
        {
            "content": iter([ply_bytes[:99], ply_bytes[99:]]),
            "params": {"format": "ply", "min_score": 0.1},
        },
        {"files": {"file": ("Scan.PLY", ply_bytes)}, "params": {"min_score": 0.1, "version": 1}},
    ):
        assert client.http.post("/detect", **request).json() == expected


def test_min_score_filters_a_ranked_list(client, bedroom_scan):
    all_boxes = client.detect(bedroom_scan, min_score=0)["boxes"]
    top_score = all_boxes[0]["score"]
    assert len(all_boxes) > 1
    assert client.detect(bedroom_scan, min_score=top_score)["boxes"] == all_boxes[:1]


def test_detect_warns_about_a_scan_in_millimetres(client, bedroom_scan, tmp_path):
    np.save(scan_path := tmp_path / "mm.npy", np.load(bedroom_scan) * 1000)
    assert "check `unit`" in client.detect(scan_path, unit="m")["warnings"][0]
    response = client.detect(scan_path, unit="mm")
    assert (response["unit"], response["warnings"]) == ("mm", [])
    assert max(response["boxes"][0]["size"]) > 300


INVALID_REQUESTS = [
    ("/detect", {}, 422, "format is unknown"),
    ("/detect", {"files": {"scan": SCAN_FILES["file"]}}, 422, "no file named `file`"),
    ("/detect", {"files": {"file": ("bad.ply", b"ply")}}, 422, "bad.ply"),
    ("/detect", {"files": SCAN_FILES, "data": {"min_score": "nan"}}, 422, "min_score"),
    ("/detect", {"files": SCAN_FILES, "data": {"minscore": "0.1"}}, 422, "minscore"),
    ("/detect", {"files": SCAN_FILES, "data": {"up": "north"}}, 422, "up"),
    ("/detect", {"files": SCAN_FILES, "data": {"version": 10**30}}, 404, "no version"),
    (
        "/detect",
        {"content": b"x", "headers": {"content-type": "multipart/form-data"}},
        400,
        "boundary",
    ),
    ("/detect", {"files": SCAN_FILES, "headers": {"origin": "http://example.com"}}, 403, "Origin"),
    ("/rollback", {"headers": {"host": "example.com"}}, 403, "Host"),
    ("/classes", make_dataset_request(classes="Chair"), 409, "'Chair' already exists"),
    ("/classes", make_dataset_request(classes="crate,barrel"), 422, "no boxes of class 'barrel'"),
    ("/classes", make_dataset_request(classes="crate, CRATE"), 422, "named twice"),
    ("/classes", make_dataset_request(classes=","), 422, "classes"),
    ("/classes", make_dataset_request(make_crate_files(b_ply=b"")), 422, "b.ply"),
    (
        "/classes",
        make_dataset_request(make_crate_files(a_json={"boxes": [CRATE_BOX | {"size": [0, 1, 1]}]})),
        422,
        "a.json",
    ),
    (
        "/classes",
        make_dataset_request({**make_crate_files(), "../x": b""}),
        422,
        "is outside the archive root",
    ),
    ("/classes", make_dataset_request(steps=0), 422, "steps"),
    ("/classes", make_dataset_request(method="magic"), 422, "method"),
    ("/classes", make_dataset_request(parent=7), 404, "no version 7"),
    ("/classes", make_dataset_request(settings="{"), 422, "settings"),
    (
        "/classes",
        make_dataset_request(settings='{"distillation": {"targets": {"mood": 1}}}'),
        422,
        "mood",
    ),
    ("/classes", {"json": {"classes": ["a"], "source": "s3://b/c"}}, 422, "no object storage"),
    ("/classes", make_dataset_request(labelled="unicorn"), 409, "no class 'unicorn'"),
    ("/classes", make_dataset_request(labelled="bed"), 422, "no boxes of class 'bed'"),
    (
        "/classes",
        make_dataset_request(classes="bed", existing="extend", method="freeze"),
        409,
        "freeze",
    ),
    ("/classes", make_dataset_request(validation="held-out.zip"), 422, "validation"),
    ("/classes", make_validation_request(b"no zip"), 422, "in the validation dataset"),
    ("/classes/retire", {"json": {"classes": ["unicorn"]}}, 409, "no class 'unicorn'"),
    ("/classes/retire", {"json": {"classes": build.STARTER_CLASSES}}, 409, "with no class"),
    (
        "/models",
        make_dataset_request(preset="paper", init="starter"),
        422,
        "fit only detector votenet",
    ),
    ("/models", make_dataset_request(detector="3detr", init=1), 422, "fit only detector votenet"),
    ("/models", make_dataset_request(init=7), 404, "no version 7"),
    ("/models/1/evaluate", {"files": make_dataset_request()["files"]}, 422, "no boxes of class"),
    ("/models/7/activate", {}, 404, "no version 7"),
    ("/models/x/activate", {}, 422, "version"),
    ("/models/1/activate", {"json": {"expected_active": 2}}, 409, "1 is active, not 2"),
    ("/models/1/activate", {"data": {"expected_active": 2}}, 409, "1 is active, not 2"),
    ("/rollback", {"params": {"expected_active": 2}}, 409, "1 is active, not 2"),
    ("/rollback", {"content": b'{"expected_active": 2}', "headers": CURL_HEADERS}, 409, "not 2"),
    (
        "/rollback",
        {"content": b"expected_active=", "headers": CURL_HEADERS},
        422,
        "expected_active",
    ),
    (
        "/detect",
        {"files": SCAN_FILES, "data": {"unit": "m"}, "params": {"unit": "mm"}},
        422,
        "twice",
    ),
    (
        "/classes",
        make_dataset_request(classes=["crate", "barrel"]),
        422,
        "no boxes of class 'barrel'",
    ),
    ("/rollback", {"content": b"[1]"}, 422, "request body"),
    ("/rollback", {"content": iter([b" " * 2**19] * 3)}, 413, "limit"),
    ("/rollback", {}, 409, "no earlier version to roll back to"),
    ("/jobs/none/cancel", {}, 404, "no job none"),
    ("/healthz", {}, 405, "Method"),
]


@pytest.mark.parametrize(("path", "request_options", "status_code", "cause"), INVALID_REQUESTS)
def test_invalid_request_returns_a_problem_document_and_changes_nothing(
    client, path, request_options, status_code, cause
):
    response = client.http.post(path, **request_options)
    assert (response.status_code, response.headers["content-type"]) == (
        status_code,
        "application/problem+json",
    )
    assert cause in response.json()["detail"]
    assert response.json()["remedy"]
    assert (client.list_jobs(), client.list_models()["active"]) == ([], 1)


def test_oversized_body_is_rejected_by_content_length(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.http.base_url.port, timeout=60)
    connection.request("POST", "/detect?format=npy", headers={"content-length": str(2**40)})
    assert connection.getresponse().status == 413
    connection.close()


def test_overload_returns_503_with_retry_after(tmp_path, bedroom_scan):
    with run_test_service(tmp_path, {"COTEACH3D_MAX_DETECTIONS": "2"}) as service:
        post_scan = partial(
            service.client.http.post, "/detect?format=npy", content=bedroom_scan.read_bytes()
        )
        with ThreadPoolExecutor(16) as executor:
            responses = list(executor.map(lambda _: post_scan(), range(96)))
        assert {response.status_code for response in responses} == {200, 503}
        assert all(
            response.is_success or response.headers["retry-after"] == "1" for response in responses
        )
        assert post_scan().is_success


def test_openapi_describes_the_uploads(client):
    body = client.http.get("/openapi.json").json()["paths"]["/classes"]["post"]["requestBody"]
    assert body["content"]["multipart/form-data"]["schema"]["required"] == ["file", "classes"]


def test_serve_rejects_a_non_loopback_host_without_keys(tmp_path):
    command = [*CLI_COMMAND, "serve", "--host", "0.0.0.0"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "not a loopback address" in result.stderr


def test_serve_reports_a_port_in_use_before_creating_files(client, tmp_path):
    command = [*CLI_COMMAND, "serve", "--port", str(client.http.base_url.port)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "--port chooses another" in result.stderr
