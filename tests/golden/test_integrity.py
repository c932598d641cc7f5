"""Checksums, deletion and corruption, in a registry that commit e42b367 wrote."""

import hashlib
import shutil

import pytest
from sqlalchemy import select
from typer.testing import CliRunner

from coteach3d.cli.main import app
from coteach3d.client import Client
from coteach3d.core.registry import deletion, jobs, versions
from coteach3d.core.registry.db.schema import CheckSet, Dataset, Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.submissions import enqueue_job
from coteach3d.core.settings import Settings
from coteach3d.worker import attempt
from support.service import NO_WORKER_COMMAND, run_test_service


def copy_registry(golden_directory, directory):
    """Return the settings and the registry of a copy, whose unfinished job is cancelled."""
    data_directory = shutil.copytree(golden_directory / "data", directory / "data")
    settings = Settings(data_dir=data_directory, device="cpu", lease_seconds=3600)
    registry = Registry(settings)
    with registry.write_transaction() as db:
        for job in jobs.list_unfinished_jobs(db):
            jobs.cancel_job(db, job.id)
    return settings, registry


@pytest.fixture(scope="module")
def service_directory(golden_directory, tmp_path_factory):
    copy_registry(golden_directory, directory := tmp_path_factory.mktemp("service"))
    return directory


@pytest.fixture(scope="module")
def service(service_directory):
    with run_test_service(service_directory, command=NO_WORKER_COMMAND) as running_service:
        yield running_service


def assert_import_rejects_a_zeroed_block(http, content):
    response = http.post(
        "/models/import",
        content=content[:-70_000] + bytes(1 << 16) + content[-70_000 + (1 << 16) :],
    )
    assert response.status_code == 422
    assert "fails its checksum" in response.json()["cause"]


def test_client_adds_a_checksum_to_the_export_of_an_old_version(service, tmp_path):
    with Client(service.url) as client:
        path = client.export(tmp_path / "model.safetensors", 2)
        assert client.export(path, 2) == path
        imported_version = client.import_version(path)
    assert imported_version.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert_import_rejects_a_zeroed_block(service.client.http, path.read_bytes())


def test_old_download_matches_its_sha256_and_gains_a_checksum_on_import(service):
    http = service.client.http
    content = http.get("/models/2/export").content
    assert hashlib.sha256(content).hexdigest() == http.get("/models/2").json()["sha256"]
    version = http.post("/models/import", content=content).json()["version"]
    assert_import_rejects_a_zeroed_block(http, http.get(f"/models/{version}/export").content)


def test_dataset_deletion_lists_the_remaining_check_sets(service):
    http = service.client.http
    job = http.get(f"/jobs/{http.get('/models/2').json()['job']}").json()
    response = http.delete(f"/datasets/{job['dataset']}")  # nothing of it was held out
    assert (response.status_code, response.headers.get("x-remaining-check-sets")) == (204, None)
    response = http.delete(f"/datasets/{job['validation']}")
    assert (response.status_code, response.headers["x-remaining-check-sets"]) == (204, "2")
    assert "DELETE /models/{version}/check-set" in response.headers["x-remedy"]
    sha256 = http.get("/models/3").json()["dataset"]
    result = CliRunner().invoke(app, ["delete", "dataset", sha256, "-y", "--url", service.url])
    assert "`coteach3d delete check-set 3`" in " ".join(result.stdout.split())


def test_truncated_database_gives_503(service, service_directory):
    path = service_directory / "data/registry.sqlite"
    content = path.read_bytes()
    path.write_bytes(b"")
    try:
        response = service.client.http.get("/models")
    finally:
        path.write_bytes(content)
    problem = response.json()
    assert (response.status_code, problem["type"]) == (503, "urn:coteach3d:error:corrupt-data")
    assert problem["file"].endswith("registry.sqlite")
    assert "restore a backup" in problem["remedy"]


def run_first_attempt(settings, registry, **job_columns):
    job = enqueue_job(registry, Job(**{"classes": [], "options": {}, "parent": 2} | job_columns))
    with registry.write_transaction() as db:
        lease = jobs.claim_job(db, settings)
    attempt.run_attempt(registry, lease, settings)
    with registry.read_transaction() as db:
        return jobs.get_job(db, job.id)


RETIREMENT_COLUMNS = {"kind": "incremental", "options": {"retire": ["sofa"]}}


@pytest.mark.parametrize("is_missing", [False, True])
@pytest.mark.parametrize("input_name", ["parent", "dataset", "check set"])
def test_corrupt_input_fails_the_job_once(golden_directory, tmp_path, input_name, is_missing):
    settings, registry = copy_registry(golden_directory, tmp_path)
    with registry.read_transaction() as db:
        parent = versions.get_version(db, 2)
        key, job_columns = {
            "parent": (parent.file, RETIREMENT_COLUMNS),
            "check set": (parent.check_sets[0].file, RETIREMENT_COLUMNS),
            "dataset": (
                db.get_one(Dataset, parent.dataset).file,
                {"kind": "evaluation", "dataset": parent.dataset, "steps": 1},
            ),
        }[input_name]
    path = settings.data_dir / "objects" / key
    path.write_bytes(b"noise")
    if is_missing:
        path.unlink()
    job = run_first_attempt(settings, registry, **job_columns)
    expected_cause = "the file is missing" if is_missing else "it fails its checksum"
    assert (job.status, job.attempts) == ("failed", 1)
    assert job.error.startswith(f"{key}: {expected_cause}")


def test_unparseable_options_fail_the_job_once(golden_directory, tmp_path):
    settings, registry = copy_registry(golden_directory, tmp_path)
    job = run_first_attempt(settings, registry, kind="evaluation", options={"unit": "furlong"})
    assert (job.status, job.attempts) == ("failed", 1)
    assert "unit" in job.error


def test_check_set_deleted_during_its_read_only_interrupts_the_job(
    golden_directory, tmp_path, monkeypatch
):
    settings, registry = copy_registry(golden_directory, tmp_path)
    with registry.read_transaction() as db:
        check_set_key = db.scalar(select(CheckSet.file).where(CheckSet.version == 2))
    open_file = registry.store.open

    def open_deleted_file(key):
        if key == check_set_key:
            deletion.delete_check_set(registry, 2)
        return open_file(key)

    monkeypatch.setattr(registry.store, "open", open_deleted_file)
    job = run_first_attempt(settings, registry, **RETIREMENT_COLUMNS)
    assert (job.status, job.interruptions) == ("queued", 1)
    assert check_set_key in job.reason
