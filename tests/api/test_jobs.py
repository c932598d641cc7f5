"""Short jobs, run by a server and its worker."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coteach3d.core.io.labels.schema import Box, boxes_to_array
from support.http_client import ServiceError
from support.service import (
    SMALL_BATCH_SETTINGS,
    list_child_pids,
    wait_for_job,
    wait_for_success,
    wait_until,
)


@pytest.fixture(autouse=True)
def activate_starter(client):
    client.activate(1, client.list_models()["active"])


def submit_increment(client, train_dataset, class_name="plant", **options):
    return client.learn(
        train_dataset, [class_name], **{"steps": 3, "settings": SMALL_BATCH_SETTINGS, **options}
    )


def test_queued_increments_are_chained_and_revalidated(client, train_dataset, bedroom_scan):
    queued_jobs = [
        submit_increment(client, train_dataset, class_name, promote="always")
        for class_name in ("plant", "piano", "plant")
    ]
    first_job, second_job, duplicate_job = (wait_for_job(client, job) for job in queued_jobs)
    assert (first_job["parent"], second_job["parent"]) == (1, first_job["version"])
    assert client.detect(bedroom_scan)["version"] == second_job["version"]
    assert "failed the gate: plant: " not in second_job["reason"], (
        "plant is now an old class, and is retained"
    )
    assert "piano: not learnt" in second_job["reason"]
    version = client.http.get(f"/models/{second_job['version']}").json()
    assert (version["kind"], version["classes"][-2:]) == ("incremental", ["plant", "piano"])
    assert version["settings"]["steps"] == 3
    assert (duplicate_job["status"], duplicate_job["version"]) == ("failed", None)
    assert "already exists" in duplicate_job["error"]


def test_job_reports_progress_and_stops_when_cancelled(service, client, train_dataset):
    initial_models = client.list_models()
    job = submit_increment(client, train_dataset, steps=100_000, method="sdcot++")
    queued_job = submit_increment(client, train_dataset)
    running_job = wait_until(
        lambda: (job_state := client.get_job(job["id"]))["eta_seconds"] and job_state
    )
    assert 0 < running_job["progress"] < 1
    assert running_job["device"]
    assert {"total", "distillation", "consistency"} <= running_job["losses"].keys()
    job_ids = (queued_job["id"], job["id"])
    assert [client.cancel_job(job_id)["status"] for job_id in job_ids] == ["cancelled"] * 2
    (worker_pid,) = list_child_pids(service.process.pid)
    wait_until(lambda: not list_child_pids(worker_pid))
    assert client.list_models() == initial_models


def test_non_finite_loss_fails_only_the_job(client, train_dataset):
    initial_models = client.list_models()
    job = wait_for_job(
        client,
        submit_increment(
            client,
            train_dataset,
            settings={**SMALL_BATCH_SETTINGS, "learning_rate": 1e30},
            promote="always",
        ),
    )
    assert (job["status"], job["attempts"]) == ("failed", 1)
    assert "not finite" in job["error"]
    assert client.list_models() == initial_models


@pytest.mark.parametrize(
    ("options", "init"), [({}, "starter"), ({"init": 1}, 1), ({"preset": "paper"}, "scratch")]
)
def test_base_job_drops_the_classes_of_its_initial_weights(
    client, train_dataset, bedroom_scan, options, init
):
    job = client.train(
        train_dataset, ["plant"], steps=1, settings=SMALL_BATCH_SETTINGS, promote="never", **options
    )
    version_number = wait_for_success(client, job)["version"]
    version = client.http.get(f"/models/{version_number}").json()
    assert (version["kind"], version["parent"], version["classes"]) == ("base", None, ["plant"])
    assert version["settings"]["init"] == init
    assert client.detect(bedroom_scan, version=version_number)["version"] == version_number


def test_activation_under_load_fails_no_request_and_mixes_no_versions(client, bedroom_scan):
    other_version = wait_for_success(client, client.retire(["bed"], promote="never"))["version"]
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(client.detect, bedroom_scan) for _ in range(200)]
        while not futures[-1].done():
            client.activate(other_version, expected_active=1)
            assert client.detect(bedroom_scan)["version"] == other_version
            client.rollback(expected_active=other_version)
            assert client.detect(bedroom_scan)["version"] == 1
    expected_responses = {
        version_number: client.detect(bedroom_scan, version=version_number)
        for version_number in (1, other_version)
    }
    responses = [future.result() for future in futures]
    assert expected_responses[1]["boxes"] != expected_responses[other_version]["boxes"]
    assert {response["version"] for response in responses} == {1, other_version}
    for response in responses:  # batches may round differently
        actual_boxes = [Box(**box) for box in response["boxes"]]
        expected_boxes = [Box(**box) for box in expected_responses[response["version"]]["boxes"]]
        assert [box.label for box in actual_boxes] == [box.label for box in expected_boxes]
        np.testing.assert_allclose(
            boxes_to_array(actual_boxes), boxes_to_array(expected_boxes), atol=1e-3
        )


def test_activation_rejects_corrupt_weights(client, service_directory, train_dataset, bedroom_scan):
    job = submit_increment(client, train_dataset, steps=2, promote="never")
    version_number = wait_for_success(client, job)["version"]
    (weights_path,) = service_directory.rglob(
        client.http.get(f"/models/{version_number}").json()["sha256"] + "*"
    )
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"oops")
    with pytest.raises(ServiceError, match="checksum"):
        client.activate(version_number, expected_active=1)
    assert client.list_models()["active"] == client.detect(bedroom_scan)["version"] == 1
