"""Incremental training from the starter, and the promotion gate, over HTTP."""

import subprocess

import pytest

from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES
from support.service import (
    SHORT_INTERVAL_ENVIRONMENT,
    SMALL_BATCH_SETTINGS,
    run_test_service,
    wait_for_success,
)

TWO_STEP_OPTIONS = {"steps": 2, "settings": SMALL_BATCH_SETTINGS}


@pytest.fixture(scope="module")
def plant_dataset(service_directory):
    return write_dataset(
        service_directory / "plants.zip", simulate_scans(24, 1, STARTER_CLASSES, ["plant"])
    )


@pytest.fixture(scope="module")
def plant_job(client, plant_dataset):
    return wait_for_success(client, client.learn(plant_dataset, ["plant"], steps=150))


@pytest.fixture(autouse=True)
def activate_plant_version(client, plant_job):
    client.activate(plant_job["version"], client.list_models()["active"])


@pytest.fixture
def isolated_client(activate_plant_version, service_directory, tmp_path):
    """Serve a copy of the module's registry, for a test that deletes what the others need."""
    for command in (
        ("backup", tmp_path / "backup", "--data-dir", service_directory / "data"),
        ("restore", tmp_path / "backup", "--data-dir", tmp_path / "data"),
    ):
        subprocess.run([*CLI_COMMAND, *command], check=True)
    with run_test_service(tmp_path, SHORT_INTERVAL_ENVIRONMENT) as isolated_service:
        yield isolated_service.client


def get_verdicts(job):
    return job["metrics"]["gate"]["classes"]


def get_job_version(client, job):
    return client.http.get(f"/models/{job['version']}").json()


def test_increment_learns_a_class_from_few_scans_without_forgetting(client, plant_job):
    assert (plant_job["promoted"], plant_job["reason"]) == (True, "activated: it passed the gate")
    assert get_verdicts(plant_job)["plant"]["outcome"] == "learnt"
    for class_name in STARTER_CLASSES:
        verdict = get_verdicts(plant_job)[class_name]
        assert verdict["candidate"]["ap25"] == pytest.approx(verdict["before"]["1"]["ap25"], abs=1)
    version = get_job_version(client, plant_job)
    assert version["metrics"] == plant_job["metrics"]
    (check_set,) = version["check_sets"]
    assert (check_set["source"], check_set["scans"]) == ("held out", 6)


def test_gate_rejects_a_version_that_forgot_and_gives_the_reason(client, plant_job, train_dataset):
    settings = {**SMALL_BATCH_SETTINGS, "learning_rate": 0.01}
    job = wait_for_success(
        client,
        client.learn(train_dataset, ["piano"], method="finetune", steps=30, settings=settings),
    )
    assert (job["promoted"], client.list_models()["active"]) == (False, plant_job["version"])
    assert "kept inactive: it failed the gate: the old classes together" in job["reason"]
    assert get_verdicts(job)["bed"]["before"].keys() == {"1", str(plant_job["version"])}


def test_extend_adds_scans_with_replay_and_old_class_labels(client, plant_job, train_dataset):
    options = {"existing": "extend", "replay": True, "labelled": "Chair", "promote": "never"}
    job = wait_for_success(
        client, client.learn(train_dataset, ["PLANT"], **options, **TWO_STEP_OPTIONS)
    )
    parent_version = get_job_version(client, plant_job)
    extended_version = get_job_version(client, job)
    assert extended_version["classes"] == parent_version["classes"]
    assert extended_version["class_counts"]["plant"] > parent_version["class_counts"]["plant"]
    assert extended_version["check_sets"][0]["boxes"].keys() == {"plant", "chair"}
    assert get_verdicts(job)["plant"]["outcome"] == "held"
    assert not any("replay" in warning for warning in job["warnings"])


@pytest.mark.slow
def test_retired_class_is_not_detected_and_can_be_relearnt(
    client, plant_job, train_dataset, bedroom_scan
):
    retirement_job = wait_for_success(client, client.retire(["Bed", "plant"]))
    assert retirement_job["promoted"]
    assert get_job_version(client, retirement_job)["classes"] == [
        class_name for class_name in STARTER_CLASSES if class_name != "bed"
    ]
    assert "bed" not in [box["label"] for box in client.detect(bedroom_scan, min_score=0)["boxes"]]
    relearning_job = wait_for_success(
        client, client.learn(train_dataset, ["plant"], **TWO_STEP_OPTIONS)
    )
    assert get_verdicts(relearning_job)["plant"]["before"] == {}
    assert client.rollback(expected_active=retirement_job["version"]) == plant_job["version"]


@pytest.mark.slow
def test_gate_blocks_a_class_without_a_check_set_until_validation_covers_it(
    isolated_client, service_directory, plant_job
):
    client = isolated_client
    deletion_response = client.delete_check_set(plant_job["version"])
    assert deletion_response["unjudged"][str(plant_job["version"])] == ["plant"]
    retirement_job = wait_for_success(client, client.retire(["bed"]))
    assert (retirement_job["promoted"], get_verdicts(retirement_job)["plant"]["outcome"]) == (
        False,
        "no evidence",
    )

    piano_dataset = write_dataset(
        service_directory / "pianos.zip", simulate_scans(4, 2, STARTER_CLASSES, ["piano"])
    )
    validation_dataset = write_dataset(
        service_directory / "both.zip", simulate_scans(6, 3, STARTER_CLASSES, ["plant", "piano"])
    )
    job = wait_for_success(
        client,
        client.learn(piano_dataset, ["piano"], validation=validation_dataset, **TWO_STEP_OPTIONS),
    )
    assert get_verdicts(job)["plant"]["outcome"] == "held"
    assert [check_set["source"] for check_set in get_job_version(client, job)["check_sets"]] == [
        "validation"
    ]
