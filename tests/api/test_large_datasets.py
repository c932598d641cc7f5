"""Datasets that the API checks in a child process, or has no memory to check."""

from unittest.mock import Mock

import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.api.jobs.validation import FULL_CHECK_REASON
from coteach3d.api.serving import memory_budget
from coteach3d.core.io.datasets import reader
from coteach3d.core.settings import Settings
from support.files import make_crate_files, make_zip_bytes

FILLER_FILES = {f"notes/{index}.md": b"" for index in range(2000)}
INVALID_FILES = make_crate_files(b_ply=b"ply")


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"))
    with TestClient(create_app(settings), "http://127.0.0.1") as http:
        yield http


def post_dataset(http, files, **options):
    parts = {"file": make_zip_bytes(files | FILLER_FILES)}
    return http.post("/classes", files=parts, data={"classes": "crate", **options})


def test_serving_process_does_not_read_an_archive_of_many_files(http, monkeypatch):
    monkeypatch.setattr(reader, "build_index", build_index := Mock())
    job = post_dataset(http, make_crate_files()).json()
    assert (job["status"], job["steps"], job["reason"]) == ("queued", 500, None)
    response = post_dataset(http, INVALID_FILES)
    assert (response.status_code, response.json()["file"]) == (422, "b.ply")
    report = post_dataset(http, INVALID_FILES, dry_run=True).json()
    assert [problem["file"] for problem in report["problems"]] == ["b.ply"]
    assert report["picture"].startswith("data:image/png;base64,")
    build_index.assert_not_called()


def test_without_memory_the_job_is_accepted_and_the_dry_run_is_refused(http, monkeypatch):
    monkeypatch.setattr(memory_budget, "PROCESS_BYTES", 1 << 50)
    response = post_dataset(http, INVALID_FILES)
    assert (response.status_code, response.json()["reason"]) == (202, FULL_CHECK_REASON)
    response = post_dataset(http, INVALID_FILES, dry_run=True)
    assert response.status_code == 503
    assert response.json()["type"].endswith(":insufficient-memory")
