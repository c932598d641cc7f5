import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import numpy as np
import pytest

from coteach3d.api.schemas import detect_request, requests
from coteach3d.cli.local_service import get_isolated_environment
from coteach3d.client import (
    AccessError,
    BadInputError,
    Client,
    ConflictError,
    JobError,
    NotFoundError,
    options,
)
from coteach3d.client import client as client_module


def test_client_imports_neither_torch_nor_numpy():
    script = "import sys, coteach3d.client; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "set()\n"


def test_client_modules_have_no_import_cycle():
    graph = grimp.build_graph("coteach3d.client", cache_dir=None)  # includes TYPE_CHECKING imports
    imports_by_module = {
        module: graph.find_modules_directly_imported_by(module) for module in graph.modules
    }
    assert "coteach3d.client.transport" in imports_by_module["coteach3d.client.jobs"]
    TopologicalSorter(imports_by_module).prepare()  # raises CycleError


def test_detect_returns_same_response_for_path_bytes_and_array(client, bedroom_scan):
    detection = client.detect(bedroom_scan)
    points = np.load(bedroom_scan)
    bed = next(box for box in detection.boxes if box.label == "bed")
    assert (detection.version, bed.rotation) == (1, None)
    assert bed.score > 0.9
    assert detection == client.detect(str(bedroom_scan))
    assert detection == client.detect(bedroom_scan.read_bytes(), format="npy")
    assert detection == client.detect(np.asfortranarray(points)) == client.detect(points.tolist())
    mm_detection = client.detect(
        1000 * points, unit="mm", pose=np.eye(4), min_score=np.float32(0.5)
    )
    assert mm_detection.boxes[0].center == pytest.approx(
        1000 * np.array(detection.boxes[0].center), abs=50
    )


def test_client_errors_have_type_cause_and_remedy(client, tmp_path):
    corrupt_scan = tmp_path / "broken.ply"
    corrupt_scan.write_text("ply")
    with pytest.raises(BadInputError) as error_info:
        client.detect(corrupt_scan)
    assert (error_info.value.file, bool(error_info.value.remedy)) == ("broken.ply", True)
    assert error_info.value.__notes__[0].startswith("HTTP 422, request ")
    with pytest.raises(BadInputError, match="not an array of numbers"):
        client.detect([[1, 2, 3], [4]])
    with pytest.raises(BadInputError, match="no such file"):
        client.learn(tmp_path / "absent", "plant")
    with pytest.raises(BadInputError, match="minscore"):
        client.detect(corrupt_scan, minscore=0.1)
    for job_id in ("0" * 32, "../models", "..", "", "a?b"):
        with pytest.raises(NotFoundError):
            client.job(job_id)


def test_isolated_environment_omits_registry_variables(monkeypatch):
    monkeypatch.setenv("COTEACH3D_DATABASE_URL", "postgresql:///production")
    monkeypatch.setenv("coteach3d_s3_bucket", "production")
    monkeypatch.setenv("COTEACH3D_DEVICE", "cpu")
    assert not any("production" in value for value in get_isolated_environment().values())
    assert get_isolated_environment()["COTEACH3D_DEVICE"] == "cpu"


@pytest.mark.parametrize(
    ("options_type", "request_type"),
    [
        (options.DetectOptions, detect_request.DetectRequest),
        (options.DatasetOptions, requests.DatasetRequest),
        (options.LearnOptions, requests.IncrementRequest),
        (options.TrainOptions, requests.TrainBaseRequest),
    ],
)
def test_typed_options_are_api_fields(options_type, request_type):
    assert options_type.__optional_keys__ - {"validation"} <= request_type.model_fields.keys()


def test_client_sends_key_and_raises_access_error(client, detect_key, bedroom_scan):
    assert Client(key=f"{detect_key}\n").detect(bedroom_scan).boxes
    for api_key in ("", "not-a-key-of-this-service", detect_key):
        with pytest.raises(AccessError):
            Client(key=api_key).models()


def test_client_ignores_environment_proxy_for_loopback(client, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "unusable://proxy.invalid")
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert Client().ready().active == 1


@pytest.mark.slow
def test_increment_is_gated_activated_and_rolled_back(client, increment_job, bedroom_scan):
    version = client.version(increment_job.version)
    assert (increment_job.status, increment_job.promoted, version.classes[-1]) == (
        "succeeded",
        False,
        "plant",
    )
    assert version.gate == increment_job.gate
    assert increment_job.gate.classes["plant"].outcome == "not learnt"

    assert client.activate(increment_job.version, reason="a trial") == increment_job.version
    assert client.detect(bedroom_scan).version == increment_job.version
    assert client.models().rollback_to == 1
    with pytest.raises(ConflictError, match="not 1"):
        client.rollback(expected_active=1)
    assert client.rollback() == 1
    assert "a trial" in list(client.history())[1].reason


@pytest.mark.slow
def test_evaluate_returns_scores(client, train_dataset, increment_job):
    scores = client.evaluate(train_dataset).wait().scores
    assert (scores.scans, scores.map25 > 30) == (4, True)
    with pytest.raises(JobError, match="only an evaluation"):
        _ = increment_job.scores


@pytest.mark.slow
def test_check_creates_no_job(client, train_dataset):
    job_count = len(list(client.jobs()))
    report = client.check(train_dataset, "plant")
    assert (report.ok, report.scans) == (True, 4)
    assert "unicorn" in str(client.check(train_dataset, ["unicorn"], base=True).problems[0])
    assert len(list(client.jobs())) == job_count


def test_wait_leaves_job_on_timeout_and_raises_on_cancellation(client, train_dataset):
    job = client.learn(train_dataset, "plant", steps=10**5, validation=train_dataset)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0)
    assert not client.job(job.id).ended
    client.cancel(job.id)
    with pytest.raises(JobError, match="was cancelled") as error_info:
        job.wait()
    assert error_info.value.job.status == job.status == "cancelled"


def test_list_methods_follow_pagination(client, second_version, train_dataset, monkeypatch):
    client.evaluate(train_dataset).cancel()
    client.evaluate(train_dataset).cancel()
    client.activate(second_version)

    def fetch_lists():
        job_ids = [job.id for job in client.jobs()]
        return job_ids, client.models().versions, list(client.history()), list(client.datasets())

    expected_lists = fetch_lists()
    assert min(map(len, expected_lists[:3])) > 1
    monkeypatch.setattr(client_module, "PAGE_SIZE", 1)
    assert fetch_lists() == expected_lists
    assert list(client.jobs("cancelled"))
    assert not list(client.jobs("running"))


@pytest.mark.slow
def test_version_is_exported_imported_and_deleted(client, increment_job, bedroom_scan, tmp_path):
    model_path = client.export(tmp_path / "new" / "plants.safetensors", increment_job.version)
    assert client.export(model_path, increment_job.version) == model_path
    with pytest.raises(BadInputError, match="another file"):
        client.export(model_path, 1)
    assert list(model_path.parent.iterdir()) == [model_path]

    imported_version = client.import_version(model_path).version
    expected_boxes = client.detect(bedroom_scan, version=increment_job.version).boxes
    assert client.detect(bedroom_scan, version=imported_version).boxes == expected_boxes
    client.delete_version(imported_version)
    with pytest.raises(NotFoundError):
        client.version(imported_version)
    with pytest.raises(ConflictError):
        client.delete_version(1)
