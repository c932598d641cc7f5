"""The division of a dataset's check between the request and the job, and the job's parse count."""

import json
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.core.data import scan_cache
from coteach3d.core.errors import ProblemError
from coteach3d.core.io.datasets import reader
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from coteach3d.core.validation import work_limits
from coteach3d.worker.attempt import run_attempt
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs import base, train
from support.files import CRATE_BOX, RANDOM_POINTS, make_crate_files, make_zip_bytes
from support.views import make_piano_files

EMPTY_BOX = CRATE_BOX | {"center": [9, 9, 9]}
BED_LABELS = {"boxes": [CRATE_BOX | {"label": "bed"}]}
CRATE_OPTIONS = {"classes": "crate"}
PIANO_OPTIONS = {"classes": "piano", "supervision": "2d"}
ONE_STEP_OPTIONS = {"steps": 1, "settings": json.dumps({"batch_size": 2}), "promote": "never"}
DUPLICATE_KEY_JSON = f'{{"boxes": [], "boxes": [{json.dumps(CRATE_BOX)}]}}'
EVALUATION_PATH = "/models/1/evaluate"


class TrainingReached(BaseException):
    """Ends an attempt after its first phase."""


class Service:
    def __init__(self, http, settings):
        self.http = http
        self.settings = settings
        self.registry = Registry(settings)
        self._last_files = self._last_archive = None

    def get_archive(self, files):
        """Zip `files`. Consecutive equal datasets share one archive, and so its timestamps."""
        if files != self._last_files:
            self._last_files, self._last_archive = files, make_zip_bytes(files)
        return self._last_archive

    def submit_job(self, path, options, files, validation_files=None):
        parts = {"file": self.get_archive(files)}
        if validation_files:
            parts["validation"] = self.get_archive(validation_files)
        return self.http.post(path, files=parts, data=options)

    def run_job(self, response):
        """Run one attempt of the job of `response`, and return the job."""
        job_id = response.raise_for_status().json()["id"]
        with self.registry.write_transaction() as db:
            lease = jobs.claim_job(db, self.settings)
        assert lease.job_id == job_id
        try:
            run_attempt(self.registry, lease, self.settings)
        except TrainingReached:
            self.http.post(f"/jobs/{job_id}/cancel").raise_for_status()
        return self.http.get(f"/jobs/{job_id}").json()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    # No runner renews the lease.
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"), lease_seconds=3600)
    with TestClient(create_app(settings), "http://127.0.0.1") as http:
        http.delete("/models/1/check-set").raise_for_status()  # simulating it is slow
        yield Service(http, settings)


@pytest.fixture
def limit_check_to_one_scan(monkeypatch):
    limits = replace(work_limits.FULL_CHECK_LIMITS, max_scan_count=1)
    return lambda: monkeypatch.setattr(work_limits, "FULL_CHECK_LIMITS", limits)


@pytest.fixture
def training_loop(monkeypatch):
    mock = Mock(side_effect=TrainingReached)
    monkeypatch.setattr(train, "run_training_loop", mock)
    return mock


@pytest.fixture
def count_parses(service, monkeypatch):
    """Return a function that runs a response's job, and counts the parses of each scan file."""

    def run_job_and_count_parses(response, expected_status):
        with monkeypatch.context() as patch:
            patch.setattr(reader, "read_scan", read_scan := Mock(wraps=reader.read_scan))
            job = service.run_job(response)
        assert job["status"] == expected_status, job["reason"]
        return Counter(call.args[2] for call in read_scan.call_args_list)

    return run_job_and_count_parses


def make_validation_files(**overrides):
    return {f"val/{name}": content for name, content in make_crate_files(**overrides).items()}


def make_truncated_image_files():
    files = make_piano_files(2)
    return files | {"00001.jpg": files["00001.jpg"][:1500]}


def make_labelled_view_files():
    """Return two scans whose label files have both views and 3D boxes."""
    files = make_piano_files(2)
    for name in ("00000", "00001"):
        xyz_file = next(file_name for file_name in files if file_name.startswith(f"{name}.n"))
        scan = reader.read_scan(files[xyz_file], xyz_file.rpartition(".")[2], xyz_file)
        labels = {"boxes": [CRATE_BOX | {"center": scan.xyz[0].tolist()}]}
        files[f"{name}.json"] = json.loads(files[f"{name}.json"]) | labels
    return files


# Each function returns the path, the options and the datasets of a request.
INVALID_REQUESTS = {
    "unreadable scan": lambda: ("/classes", CRATE_OPTIONS, make_crate_files(b_ply=b"ply")),
    "duplicate key": lambda: (
        "/classes",
        CRATE_OPTIONS,
        make_crate_files(b_json=DUPLICATE_KEY_JSON),
    ),
    "missing class": lambda: ("/classes", {"classes": "crate,bin"}, make_crate_files()),
    "base": lambda: ("/models", CRATE_OPTIONS, make_crate_files(b_json=DUPLICATE_KEY_JSON)),
    "validation dataset": lambda: (
        "/classes",
        CRATE_OPTIONS,
        make_crate_files(b_ply=None, b_json=None),
        make_validation_files(b_json=DUPLICATE_KEY_JSON),
    ),
    "evaluation": lambda: (EVALUATION_PATH, {}, make_crate_files()),
    "2d image": lambda: ("/classes", PIANO_OPTIONS, make_truncated_image_files()),
    "2d class": lambda: ("/classes", PIANO_OPTIONS | {"classes": "harp"}, make_piano_files(2)),
}


@pytest.mark.parametrize("make_request", INVALID_REQUESTS.values(), ids=INVALID_REQUESTS)
def test_job_fails_once_with_the_error_of_a_full_check(
    service, limit_check_to_one_scan, training_loop, make_request
):
    response = service.submit_job(*make_request())
    assert response.status_code == 422
    problem = response.json()
    error = ProblemError(problem["cause"], file=problem.get("file"), remedy=problem.get("remedy"))
    limit_check_to_one_scan()
    job = service.run_job(service.submit_job(*make_request()))
    assert (job["status"], job["attempts"], job["error"]) == ("failed", 1, str(error))


@pytest.mark.parametrize(
    "files",
    [make_crate_files(a_npy=b"?"), make_crate_files(b_json=None)],
    ids=["first scan", "structure"],
)
def test_partial_check_rejects_what_it_reads(service, limit_check_to_one_scan, files):
    limit_check_to_one_scan()
    assert service.submit_job("/classes", CRATE_OPTIONS, files).status_code == 422


def test_dry_run_has_no_work_limit(service, limit_check_to_one_scan):
    limit_check_to_one_scan()
    options = CRATE_OPTIONS | {"dry_run": True}
    report = service.submit_job("/classes", options, make_crate_files(b_ply=b"ply")).json()
    assert [problem["file"] for problem in report["problems"]] == ["b.ply"]


def test_job_derives_the_warnings_and_steps_of_a_full_check(
    service, limit_check_to_one_scan, training_loop
):
    labels = {"boxes": [CRATE_BOX, EMPTY_BOX]}
    # The first scan alone has no box of the class.
    files = make_crate_files(a_json={"boxes": []}, b_json=labels, more_zip=b"")
    request = ("/classes", CRATE_OPTIONS, files, make_validation_files(b_json=labels))
    checked_job = service.submit_job(*request).json()
    service.http.post(f"/jobs/{checked_job['id']}/cancel").raise_for_status()
    assert len(checked_job["warnings"]) == 3
    limit_check_to_one_scan()
    response = service.submit_job(*request)
    assert (response.json()["steps"], response.json()["warnings"]) == (None, [])
    job = service.run_job(response)
    assert [
        warning for warning in job["warnings"] if "was not promoted" not in warning
    ] == checked_job["warnings"]
    assert training_loop.call_args.args[1].steps == checked_job["steps"]


def test_evaluation_reports_the_warnings_steps_and_metrics_of_a_full_check(
    service, limit_check_to_one_scan
):
    request = (EVALUATION_PATH, {}, make_crate_files(b_json=BED_LABELS))
    checked_job = service.run_job(service.submit_job(*request))
    assert (checked_job["steps"], len(checked_job["warnings"])) == (2, 1)
    limit_check_to_one_scan()
    response = service.submit_job(*request)
    assert response.json()["steps"] is None
    job = service.run_job(response)
    for field_name in ("status", "step", "steps", "warnings", "metrics"):
        assert job[field_name] == checked_job[field_name]


def test_job_reports_reading_progress_while_preparing(service, monkeypatch, training_loop):
    response = service.submit_job("/classes", CRATE_OPTIONS, make_crate_files())
    states = []
    report_progress = JobContext._report_reading_progress

    def record_progress(context, message):
        report_progress(context, message)
        job = service.http.get(f"/jobs/{context.job.id}").json()
        states.append((job["phase"], job["reason"]))

    monkeypatch.setattr(JobContext, "_report_reading_progress", record_progress)
    service.run_job(response)
    assert states[0] == ("preparing", "reading a dataset: 0 of 2 scans finished")
    assert states[-1] == ("preparing", None)


VALID_REQUESTS = {
    "increment": lambda: ("/classes", CRATE_OPTIONS, make_crate_files(), make_validation_files()),
    "one archive twice": lambda: ("/classes", CRATE_OPTIONS, *[make_crate_files()] * 2),
    "base": lambda: ("/models", CRATE_OPTIONS, make_labelled_view_files()),
    "2d": lambda: (
        "/classes",
        PIANO_OPTIONS,
        make_piano_files(2),
        make_validation_files(a_json=BED_LABELS),
    ),
    "evaluation": lambda: (EVALUATION_PATH, {}, make_crate_files(b_json=BED_LABELS)),
}


@pytest.mark.parametrize("request_name", VALID_REQUESTS)
def test_attempt_parses_each_scan_once(
    service, count_parses, limit_check_to_one_scan, training_loop, request_name
):
    limit_check_to_one_scan()
    path, options, *datasets = VALID_REQUESTS[request_name]()
    scan_names = {name for files in datasets for name in files if name.endswith(("npy", "ply"))}
    response = service.submit_job(path, options, *datasets)
    parse_counts = count_parses(response, "succeeded" if path == EVALUATION_PATH else "cancelled")
    assert parse_counts == dict.fromkeys(scan_names, 1)


def test_base_parses_again_if_the_disk_cannot_hold_its_scans(
    service, count_parses, training_loop, monkeypatch
):
    monkeypatch.setattr(scan_cache, "MIN_FREE_DISK_BYTES", 1 << 62)
    response = service.submit_job("/models", CRATE_OPTIONS, make_crate_files())
    assert count_parses(response, "cancelled") == {"a.npy": 3, "b.ply": 3}


@pytest.mark.slow
def test_cache_does_not_change_a_base_model(service, monkeypatch):
    monkeypatch.setattr(base, "finetune_refiner", finetune := Mock(wraps=base.finetune_refiner))
    request = ("/models", CRATE_OPTIONS | ONE_STEP_OPTIONS, make_labelled_view_files())
    cached_job = service.run_job(service.submit_job(*request))
    monkeypatch.setattr(scan_cache, "MIN_FREE_DISK_BYTES", 1 << 62)
    uncached_job = service.run_job(service.submit_job(*request))
    cached_version, uncached_version = (
        service.http.get(f"/models/{job['version']}").json() for job in (cached_job, uncached_job)
    )
    assert cached_version["sha256"] == uncached_version["sha256"]
    cached_cameras, uncached_cameras = (
        {name: [camera.pack() for camera in cameras] for name, cameras in call.args[4].items()}
        for call in finetune.call_args_list
    )
    assert [len(cameras) for cameras in cached_cameras.values()] == [1, 1]
    np.testing.assert_equal(cached_cameras, uncached_cameras)


@pytest.mark.slow
def test_replay_of_the_same_dataset_parses_it_once(service, count_parses):
    files = make_crate_files(b_ply=None, b_npy=encode_npy(RANDOM_POINTS))
    options = CRATE_OPTIONS | ONE_STEP_OPTIONS
    parent = service.run_job(service.submit_job("/classes", options, files))["version"]
    options |= {"parent": parent, "existing": "extend", "replay": True}
    response = service.submit_job("/classes", options, files)
    assert count_parses(response, "succeeded") == {"a.npy": 1, "b.npy": 1}
