"""Multipart uploads, read by `read_upload` in an app that has no other route."""

import tempfile
from contextlib import ExitStack

import pytest
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient
from pydantic import BaseModel
from starlette.formparsers import MultiPartParser

from coteach3d.api import spooling
from coteach3d.api.errors import register_exception_handlers
from coteach3d.api.request_body import read_upload
from coteach3d.api.spooling import MAX_IN_MEMORY_BYTES


class EmptyOptions(BaseModel):
    pass


@pytest.fixture
def uploads():
    return []


@pytest.fixture
def http(uploads):
    app = FastAPI()
    register_exception_handlers(app)

    @app.post("/")
    async def count_bytes(request: Request):
        async with read_upload(request, EmptyOptions, 2 * MAX_IN_MEMORY_BYTES) as (_, upload):
            uploads.append(upload)
            return len(upload.content.read())

    return TestClient(app)


def test_import_leaves_starlette_spool_size_unchanged():
    assert MultiPartParser.spool_max_size < MAX_IN_MEMORY_BYTES


def test_read_upload_uses_disk_only_above_the_memory_limit(http, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert http.post("/", files={"file": bytes(MAX_IN_MEMORY_BYTES)}).json() == MAX_IN_MEMORY_BYTES
    with pytest.raises(FileNotFoundError):
        http.post("/", files={"file": bytes(MAX_IN_MEMORY_BYTES + 1)})


def test_read_upload_closes_the_file_on_exit(http, uploads):
    assert http.post("/", files={"file": b"abc"}).json() == 3
    assert uploads[0].content.closed


def test_read_upload_rejects_a_second_file(http):
    response = http.post("/", files={"file": b"a", "validation": b"b"})
    assert response.status_code == 400
    assert "Too many files" in response.json()["cause"]


def test_read_upload_limits_the_total_size_of_text_fields(http):
    fields = {f"field{index}": "a" * 400_000 for index in range(3)}
    response = http.post("/", data=fields, files={"file": b"a"})
    assert response.status_code == 400
    assert "text fields exceed" in response.json()["cause"]


def test_spool_budget_bounds_the_buffers_and_reserves_memory_for_small_uploads():
    budget = spooling.SpoolBudget()
    with ExitStack() as stack:
        spool_sizes = [stack.enter_context(budget.reserve_buffer(0)) for _ in range(200)]
        assert sum(spool_sizes) <= spooling.MAX_TOTAL_IN_MEMORY_BYTES
        assert stack.enter_context(budget.reserve_buffer(500_000)) >= 500_000
    assert budget.reserved_bytes == 0


def test_upload_is_rejected_before_it_fills_the_disk(http, monkeypatch):
    monkeypatch.setattr(spooling, "MIN_FREE_DISK_BYTES", 1 << 60)
    assert http.post("/", content=bytes(MAX_IN_MEMORY_BYTES)).json() == MAX_IN_MEMORY_BYTES
    response = http.post("/", content=bytes(2 * MAX_IN_MEMORY_BYTES))
    assert response.status_code == 503
    assert response.json()["type"].endswith(":disk-full")
