"""Fuzz tests: Schemathesis generates requests from the OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.service import run_test_service

pytestmark = pytest.mark.slow


def assert_no_server_errors(client, train_dataset, directory):
    client.evaluate(1, train_dataset)
    url = str(client.http.base_url).rstrip("/")
    authorization = client.http.headers.get("authorization")
    options = ["--checks", "not_a_server_error", "--max-examples", "60", "--seed", "0"]
    options += ["--exclude-path-regex", "events$"]  # event streams never end
    options += ["--header", f"Authorization: {authorization}"] if authorization else []
    options += ["--url", url]
    document = client.http.get("/openapi.json").text
    # Schemathesis fails to generate invalid forms with binary fields, so declare those as text.
    text_field_document = document.replace('"format":"binary"', '"title":"text"')
    assert text_field_document != document
    for mode, text in (("positive", document), ("negative", text_field_document)):
        (schema_path := directory / f"{mode}.json").write_text(text)
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            schema_path,
            "--mode",
            mode,
        ]
        result = subprocess.run([*command, *options], cwd=directory, capture_output=True, text=True)
        print(result.stdout[-1500:])
        assert result.returncode == 0, result.stdout[-8000:]


def test_embedded_service_returns_no_server_errors(train_dataset, tmp_path):
    with run_test_service(tmp_path) as service:
        assert_no_server_errors(service.client, train_dataset, tmp_path)


def test_cluster_returns_no_server_errors(postgres, redis, minio, train_dataset, tmp_path):
    with Cluster(tmp_path, postgres, redis, minio) as cluster:
        assert_no_server_errors(*cluster.add_replicas(1), train_dataset, tmp_path)
        assert not [record for record in cluster.read_log_records() if record["level"] == "ERROR"]
