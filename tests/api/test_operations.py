"""Operator tasks on a running service: export, import, pagination, monitoring and backup."""

import http.client
import json
import random
import socket
import subprocess

import pytest
import safetensors.torch
from prometheus_client.parser import text_string_to_metric_families

from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.core.errors import BadInputError
from coteach3d.core.inference.engine import Engine
from coteach3d.core.model.serialization import load_model, read_manifest
from coteach3d.core.model.validation import validate_model_file
from coteach3d.core.starter import read_starter_file
from support.models import load_starter_model
from support.service import run_test_service, wait_until


def import_model(client, content):
    return client.http.post("/models/import", files={"file": ("model.safetensors", content)})


def test_export_and_import_preserve_detections(client, bedroom_scan):
    response = import_model(client, client.http.get("/models/1/export").content)
    version = response.json()
    original_version = client.http.get("/models/1").json()
    assert (response.status_code, version["imported"], client.list_models()["active"]) == (
        201,
        True,
        1,
    )
    assert (version["sha256"], version["classes"]) == (
        original_version["sha256"],
        original_version["classes"],
    )
    version_number = version["version"]
    assert client.detect(bedroom_scan, version=version_number) == client.detect(bedroom_scan) | {
        "version": version_number
    }
    assert client.http.delete(f"/models/{version_number}").status_code == 204
    deleted_response = client.http.post(
        "/detect", params={"version": version_number}, files={"file": bedroom_scan.open("rb")}
    )
    assert (deleted_response.status_code, deleted_response.json()["cause"]) == (
        404,
        f"version {version_number} was deleted",
    )
    assert import_model(client, b"not a model").status_code == 422


def list_node_paths(node, path=()):
    if isinstance(node, dict | list) and node:
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from list_node_paths(node[key], (*path, key))
    yield path


def test_modified_manifest_is_rejected_or_runs():
    weights = safetensors.torch.load(read_starter_file())
    rng = random.Random(0)
    manifest = read_manifest(read_starter_file()).model_dump(mode="json") | {
        "metrics": {},
        "settings": {},
    }
    rejected_count = 0
    assert validate_model_file(read_starter_file(), "model")["classes"] == manifest["classes"]
    for path in filter(None, list_node_paths(manifest)):
        node = modified_manifest = json.loads(json.dumps(manifest))
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = rng.choice([-1, 0, 3, 5000, 10**12, float("nan"), "", None, [], {}])
        content = safetensors.torch.save(weights, {"coteach3d": json.dumps(modified_manifest)})
        try:
            json.dumps(validate_model_file(content, "model"), allow_nan=False)
        except BadInputError:
            rejected_count += 1
        else:
            Engine(load_model(content, load_starter_model().device)).warm_up()
    assert rejected_count > 100
    for truncated_length in (0, 7, 100, len(read_starter_file()) - 1):
        with pytest.raises(BadInputError):
            validate_model_file(read_starter_file()[:truncated_length], "model")


def read_all_pages(client, path, field_name):
    cursor = {}
    while True:
        page = client.http.get(path, params={"limit": 2, **cursor}).json()
        assert len(page[field_name]) <= 2
        yield from page[field_name]
        if page["next"] is None:
            return
        cursor = {"after": page["next"]}


def test_list_routes_are_paginated(client, train_dataset):
    for padding_length in range(3):
        version_number = import_model(client, read_starter_file()).json()["version"]
        client.activate(version_number, 1)
        assert client.list_models()["rollback_to"] == 1
        client.rollback(version_number)
        files = {"file": ("d.zip", train_dataset.read_bytes() + bytes(padding_length))}
        job = client.http.post("/models/1/evaluate", files=files).json()
        client.cancel_job(job["id"])
    for field_name in ("jobs", "versions", "history", "datasets"):
        path = "/models" if field_name == "versions" else f"/{field_name}"
        all_items = client.http.get(path).json()[field_name]
        assert len(all_items) >= 3 and list(read_all_pages(client, path, field_name)) == all_items
    assert client.http.get("/jobs?status=queued").json()["jobs"] == []
    assert client.http.delete(f"/datasets/{job['dataset']}").status_code == 204
    assert job["dataset"] not in [
        dataset["sha256"] for dataset in read_all_pages(client, "/datasets", "datasets")
    ]


def test_idempotency_key_returns_the_same_job(client, train_dataset):
    def submit_evaluation(content):
        return client.http.post(
            "/models/1/evaluate", content=content, headers={"Idempotency-Key": "k"}
        )

    first_job, repeated_job = (
        submit_evaluation(train_dataset.read_bytes()).json() for _ in range(2)
    )
    client.cancel_job(first_job["id"])
    assert first_job["id"] == repeated_job["id"]
    assert submit_evaluation(train_dataset.read_bytes() + b"other").status_code == 409


def test_request_appears_in_the_log_and_the_metrics(client, service_directory, bedroom_scan):
    def read_metrics():
        families = text_string_to_metric_families(client.http.get("/metrics").text)
        return {
            (sample.name.removeprefix("coteach3d_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    def read_log_records(request_id):
        log_records = map(
            json.loads,
            (service_directory / "service.log").read_text().rpartition("\n")[0].splitlines(),
        )
        return [
            log_record for log_record in log_records if log_record.get("request_id") == request_id
        ]

    initial_metrics = read_metrics()
    for provided_id in ("robot-7.1", 'not "plain"'):
        response = client.http.post(
            "/detect?format=npy",
            content=bedroom_scan.read_bytes(),
            headers={"X-Request-Id": provided_id},
        )
        assert (response.headers["x-request-id"] == provided_id) == (provided_id == "robot-7.1")
        (log_record,) = wait_until(
            lambda response=response: read_log_records(response.headers["x-request-id"])
        )
        assert (log_record["call"], log_record["status"], log_record["level"]) == (
            "POST /detect",
            200,
            "INFO",
        )
    final_metrics = read_metrics()
    stage_series = [
        ("detection_stage_seconds_count", stage)
        for stage in ("parse", "prepare", "network", "reply")
    ]
    for series in (*stage_series, ("request_seconds_count", "POST /detect", "200")):
        assert final_metrics[series] - initial_metrics.get(series, 0) == 2
    assert (final_metrics["serving_version",], final_metrics["database_up",]) == (1, 1)
    wait_until(lambda: read_metrics()["active_version",] == 1)


def test_restored_backup_matches_and_shutdown_completes_in_flight_requests(
    client, service_directory, tmp_path, bedroom_scan
):
    client.activate(
        version_number := import_model(client, read_starter_file()).json()["version"], 1
    )
    for command in (
        ("backup", tmp_path / "backup", "--data-dir", service_directory / "data"),
        ("restore", tmp_path / "backup", "--data-dir", tmp_path / "data"),
    ):
        subprocess.run([*CLI_COMMAND, *command], check=True)
    with run_test_service(tmp_path) as restored_service:
        assert restored_service.client.list_models() == client.list_models()
        address = restored_service.url.removeprefix("http://")
        scan_bytes = bedroom_scan.read_bytes()
        connection = http.client.HTTPConnection(address, timeout=60)
        connection.request(
            "POST", "/detect?format=npy", scan_bytes[:99], {"content-length": len(scan_bytes)}
        )
        restored_service.client.http.get(
            "/healthz"
        )  # ensures that the first connection was accepted
        restored_service.process.terminate()

        def is_port_closed():
            with socket.socket() as probe_socket:
                return probe_socket.connect_ex((connection.host, connection.port)) != 0

        wait_until(is_port_closed)
        connection.send(scan_bytes[99:])
        assert json.load(connection.getresponse()) == client.detect(bedroom_scan)
        connection.close()
        assert restored_service.process.wait(60) == 0
    client.rollback(version_number)
