"""Each detector, and outdoor LiDAR, over HTTP, setting only the steps and the batch size."""

from statistics import fmean

import pytest

from coteach3d.core.io.archives import write_files
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.model.factory import DETECTOR_CLASSES_BY_NAME
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.simulation.streets import generate_street_files
from support.service import SMALL_BATCH_SETTINGS, wait_for_success

OLD_CLASSES = ["bed", "sofa"]
NEW_CLASSES = ["toilet"]
BATCH_SETTINGS = {"batch_size": 4}


def evaluate_mean_ap(client, job, test_set, class_names):
    report = wait_for_success(client, client.evaluate(job["version"], test_set))["metrics"]
    return fmean(report["classes"][class_name]["ap25"] for class_name in class_names)


@pytest.mark.slow
@pytest.mark.parametrize("detector", DETECTOR_CLASSES_BY_NAME)
def test_detector_learns_a_new_class_and_retains_old_classes(
    client, tmp_path, detector, assert_parent_weights_frozen
):
    base_set, increment_set, test_set = (
        write_dataset(
            tmp_path / f"{seed}.zip",
            simulate_scans(scan_count, seed, OLD_CLASSES + NEW_CLASSES, required_classes),
        )
        for seed, (scan_count, required_classes) in enumerate(
            [(100, OLD_CLASSES), (40, NEW_CLASSES), (45, OLD_CLASSES + NEW_CLASSES)]
        )
    )
    base_options = {
        "detector": detector,
        "init": "scratch",
        "steps": 400,
        "settings": BATCH_SETTINGS,
    }
    base_job = wait_for_success(client, client.train(base_set, OLD_CLASSES, **base_options))
    base_ap = evaluate_mean_ap(client, base_job, test_set, OLD_CLASSES)
    assert base_ap >= 25
    increment_job = wait_for_success(
        client,
        client.learn(
            increment_set,
            NEW_CLASSES,
            parent=base_job["version"],
            steps=200,
            settings=BATCH_SETTINGS,
        ),
    )
    assert_parent_weights_frozen(increment_job)
    assert evaluate_mean_ap(client, increment_job, test_set, OLD_CLASSES) >= 0.97 * base_ap
    assert evaluate_mean_ap(client, increment_job, test_set, NEW_CLASSES) >= 25


@pytest.mark.slow
@pytest.mark.parametrize("detector", ["3detr-m", "cagroup3d"])
def test_version_inherits_the_detector_in_each_job_type(
    client, train_dataset, bedroom_scan, detector
):
    two_step_options = {"steps": 2, "settings": SMALL_BATCH_SETTINGS, "promote": "never"}
    jobs = [
        wait_for_success(
            client, client.train(train_dataset, ["plant"], detector=detector, **two_step_options)
        )
    ]
    base_version = jobs[0]["version"]
    jobs += [
        wait_for_success(
            client,
            client.learn(
                train_dataset, ["piano"], parent=base_version, method="sdcot++", **two_step_options
            ),
        ),
        wait_for_success(
            client, client.train(train_dataset, ["piano"], init=base_version, **two_step_options)
        ),
    ]
    for job in jobs:
        version = client.http.get(f"/models/{job['version']}").json()
        assert version["architecture"]["detector"] == detector
        assert client.detect(bedroom_scan, version=job["version"])["version"] == job["version"]


@pytest.mark.slow
def test_street_scans_train_with_default_settings(client, tmp_path, assert_parent_weights_frozen):
    train_set, test_set = (
        write_files(tmp_path / f"{scan_count}.zip", generate_street_files(scan_count, scan_count))
        for scan_count in (120, 40)
    )
    base_job = wait_for_success(
        client, client.train(train_set, ["Car", "Cyclist"], steps=300, settings=BATCH_SETTINGS)
    )
    base_ap = evaluate_mean_ap(client, base_job, test_set, ["Car"])
    assert base_ap >= 25
    increment_job = wait_for_success(
        client,
        client.learn(
            train_set, ["Van"], parent=base_job["version"], steps=400, settings=BATCH_SETTINGS
        ),
    )
    assert_parent_weights_frozen(increment_job)
    assert evaluate_mean_ap(client, increment_job, test_set, ["Car"]) >= 0.97 * base_ap
    assert evaluate_mean_ap(client, increment_job, test_set, ["Van"]) >= 25
