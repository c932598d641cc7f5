"""A small end-to-end benchmark over HTTP: base training and an increment on simulated rooms."""

from functools import cached_property
from statistics import fmean

import numpy as np
import pytest

from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.simulation.scanner import simulate_scans
from support.service import wait_for_success

pytestmark = pytest.mark.slow

OLD_CLASSES = ["bed", "sofa"]
NEW_CLASSES = ["bookshelf", "table"]
BASE_STEPS = 1000
INCREMENT_STEPS = 400


def assert_same_old_class_boxes(response, base_response):
    """Compare the boxes of OLD_CLASSES. The tolerance covers only rounding in box voting."""
    boxes = [box for box in response["boxes"] if box["label"] in OLD_CLASSES]
    base_boxes = base_response["boxes"]
    assert [box["label"] for box in boxes] == [box["label"] for box in base_boxes]
    for field_name in ("score", "center", "size", "yaw"):
        np.testing.assert_allclose(
            [box[field_name] for box in boxes],
            [box[field_name] for box in base_boxes],
            rtol=0,
            atol=1e-4,
        )


class Experiment:
    """A base on OLD_CLASSES, and the datasets for its increments, which the tests share."""

    def __init__(self, client, directory):
        self._client = client
        self._train_set = write_dataset(
            directory / "rooms.zip", simulate_scans(160, 1, OLD_CLASSES + NEW_CLASSES)
        )
        self.test_samples = list(simulate_scans(80, 3, OLD_CLASSES + NEW_CLASSES))
        self._test_set = write_dataset(directory / "test_set.zip", self.test_samples)
        self.base_job = wait_for_success(
            client, client.train(self._train_set, OLD_CLASSES, init="scratch", steps=BASE_STEPS)
        )

    def train_increment(self, **options):
        options |= {"steps": INCREMENT_STEPS, "parent": self.base_job["version"]}
        job = self._client.learn(self._train_set, NEW_CLASSES, **options)
        return wait_for_success(self._client, job)

    @cached_property
    def increment_job(self):
        """The increment with default options. The first access trains it."""
        return self.train_increment()

    def evaluate_job(self, job):
        """Return the old classes' mAP and the overall mAP of the version that `job` created."""
        evaluation_job = self._client.evaluate(job["version"], self._test_set)
        report = wait_for_success(self._client, evaluation_job)["metrics"]
        old_class_ap = fmean(report["classes"][class_name]["ap25"] for class_name in OLD_CLASSES)
        return old_class_ap, report["map25"]


@pytest.fixture(scope="module")
def experiment(client, tmp_path_factory):
    return Experiment(client, tmp_path_factory.mktemp("experiment"))


def test_service_trains_increments_detects_and_rolls_back(
    client, experiment, tmp_path, assert_parent_weights_frozen
):
    base_job = experiment.base_job
    test_samples = experiment.test_samples
    scan_paths = [tmp_path / f"{index}.npy" for index in range(len(test_samples))]
    for path, sample in zip(scan_paths, test_samples, strict=True):
        np.save(path, sample.scan.xyz)

    base_old_class_ap, _ = experiment.evaluate_job(base_job)
    assert base_job["promoted"]
    assert base_old_class_ap >= 25
    base_responses = [client.detect(path, min_score=0.1) for path in scan_paths]

    increment_job = experiment.increment_job
    increment_old_class_ap, _ = experiment.evaluate_job(increment_job)
    assert_parent_weights_frozen(increment_job)
    assert increment_old_class_ap >= 0.8 * base_old_class_ap
    increment_responses = [client.detect(path, min_score=0.1) for path in scan_paths]
    assert {response["version"] for response in increment_responses} == {increment_job["version"]}
    for response, base_response in zip(increment_responses, base_responses, strict=True):
        assert_same_old_class_boxes(response, base_response)
    detected_classes = {
        box["label"]
        for response, sample in zip(increment_responses, test_samples, strict=True)
        for box in response["boxes"][: len(sample.boxes)]
        for gt_box in sample.boxes
        if box["label"] == gt_box.label
        and np.linalg.norm(np.subtract(box["center"], gt_box.center)) < 0.5
    }
    assert detected_classes == {*OLD_CLASSES, *NEW_CLASSES}

    assert client.rollback(expected_active=increment_job["version"]) == base_job["version"]
    assert [client.detect(path, min_score=0.1) for path in scan_paths] == base_responses


def test_default_method_beats_finetune_and_freeze(experiment):
    _, increment_mean_ap = experiment.evaluate_job(experiment.increment_job)
    for method in ("finetune", "freeze"):
        baseline_job = experiment.train_increment(method=method, promote="never")
        assert increment_mean_ap > experiment.evaluate_job(baseline_job)[1], method
