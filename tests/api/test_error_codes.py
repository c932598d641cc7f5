"""The stable code in each problem document's `type`."""

import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.cli.errors import format_error
from coteach3d.client.errors import parse_error_response
from coteach3d.core.errors import ErrorCode
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.settings import Settings
from support.files import RANDOM_POINTS

ADMIN_KEY = "an-admin-key-for-this-test"
DETECT_KEY = "a-detect-key-for-this-test"
SCAN_REQUEST_OPTIONS = {"files": {"file": ("scan.npy", encode_npy(RANDOM_POINTS))}}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    settings = Settings(data_dir=data_directory, admin_keys=ADMIN_KEY, detect_keys=DETECT_KEY)
    with TestClient(create_app(settings), headers={"Authorization": f"Bearer {ADMIN_KEY}"}) as http:
        yield http


@pytest.mark.parametrize(
    ("request_line", "request_options", "error_code", "cli_remedy"),
    [
        ("GET /jobs", {"headers": {"Authorization": "Bearer x"}}, "key-required", "COTEACH3D_KEY"),
        (
            "GET /jobs",
            {"headers": {"Authorization": f"Bearer {DETECT_KEY}"}},
            "admin-key-required",
            "an admin key",
        ),
        ("GET /models/9", {}, "version-not-found", "`coteach3d models`"),
        ("GET /jobs/absent", {}, "job-not-found", "`coteach3d jobs`"),
        (f"DELETE /datasets/{'0' * 64}", {}, "dataset-not-found", "`coteach3d datasets`"),
        ("POST /rollback", {}, "no-rollback-target", "`coteach3d activate`"),
        ("POST /rollback?expected_active=9", {}, "active-version-changed", "`coteach3d models`"),
        ("POST /classes?classes=bed", SCAN_REQUEST_OPTIONS, "class-exists", "--existing extend"),
        (
            "POST /models?classes=a&init=1&preset=paper",
            SCAN_REQUEST_OPTIONS,
            "incompatible-init",
            "--init scratch",
        ),
        ("POST /models/import", SCAN_REQUEST_OPTIONS, "invalid-model-file", "`coteach3d export`"),
        ("POST /detect?min_score=2", SCAN_REQUEST_OPTIONS, "invalid-option", "--help"),
        ("POST /detect?format=npy", {"content": b"text"}, "bad-input", ""),
        ("GET /absent", {}, "invalid-request", ""),
    ],
)
def test_problem_code_reaches_the_client_and_selects_the_cli_remedy(
    http, request_line, request_options, error_code, cli_remedy
):
    response = http.request(*request_line.split(), **request_options)
    assert response.json()["type"] == f"urn:coteach3d:error:{error_code}"
    error = parse_error_response(response)
    assert error.code == error_code
    assert error.cause in format_error(error)
    assert cli_remedy in format_error(error)


def test_manual_lists_every_error_code():
    manual_text = (Path(__file__).parents[2] / "docs/reference/api.md").read_text()
    assert set(ErrorCode) <= set(re.findall(r"`([a-z-]+)`", manual_text.partition("## Errors")[2]))
