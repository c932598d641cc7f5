"""Jobs with 2D supervision, through the real API and a real attempt."""

import io
import json
import math
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

from coteach3d.api.app import create_app
from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.model.serialization import load_model
from coteach3d.core.registry import backup, generated_labels, jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.settings import Settings
from coteach3d.worker.attempt import run_attempt
from coteach3d.worker.jobs import weak_labels
from support.models import load_starter_model
from support.service import run_test_service
from support.views import make_piano_files, write_views_zip

TWO_STEP_OPTIONS = {"steps": 2, "settings": json.dumps({"batch_size": 2}), "promote": "always"}


class InProcessService:
    def __init__(self, http, settings):
        self.http = http
        self.settings = settings
        self.registry = Registry(settings)

    def submit_job(self, dataset, path="/classes", **options):
        options = {"classes": "piano", "supervision": "2d", **TWO_STEP_OPTIONS} | options
        return self.http.post(path, files={"file": dataset.read_bytes()}, data=options)

    def run_job(self, response):
        assert response.status_code == 202, response.text
        while True:
            with self.registry.write_transaction() as db:
                if not (lease := jobs.claim_job(db, self.settings)):
                    break
            run_attempt(self.registry, lease, self.settings)
        return self.http.get(f"/jobs/{response.json()['id']}").json()


@pytest.fixture
def service(tmp_path):
    settings = Settings(data_dir=tmp_path / "data", lease_seconds=3600)  # no runner renews it
    with TestClient(create_app(settings), "http://127.0.0.1") as http:
        yield InProcessService(http, settings)


def test_2d_job_resumes_labelling_and_exports_its_labels(service, tmp_path, monkeypatch):
    lift_boxes = weak_labels.lift_boxes_to_3d
    lifted_names = []

    def lift_boxes_or_fail(sample, *arguments):
        lifted_names.append(sample.name)
        if len(lifted_names) == 2:
            raise OSError("the worker was interrupted")
        return lift_boxes(sample, *arguments)

    monkeypatch.setattr(weak_labels, "lift_boxes_to_3d", lift_boxes_or_fail)
    response = service.submit_job(write_views_zip(tmp_path, make_piano_files(8)))
    labels_url = f"/jobs/{response.json()['id']}/labels"
    assert service.http.get(labels_url).status_code == 409
    job = service.run_job(response)
    assert (job["status"], job["attempts"], job["version"]) == ("succeeded", 2, 2), job["error"]
    assert lifted_names.count("00000.json") == 1
    verdicts = job["metrics"]["gate"]["classes"]
    judged_by = {class_name: verdict["judged_by"] for class_name, verdict in verdicts.items()}
    assert (judged_by["piano"], judged_by["bed"]) == (["2d boxes"], ["3d boxes"])
    assert any("held-out 2D boxes" in warning for warning in job["warnings"])

    labels_path = tmp_path / "labels.zip"
    labels_path.write_bytes(service.http.get(labels_url).content)
    with open_dataset(labels_path) as members:
        boxes = [box for scan in read_dataset(members) for box in scan.boxes]
    assert len(boxes) == job["metrics"]["labels"]["piano"]["boxes_3d"] >= 6
    response = service.submit_job(labels_path, supervision="3d", existing="extend", replay=True)
    next_job = service.run_job(response)
    assert next_job["metrics"]["gate"]["classes"]["piano"]["judged_by"] == ["2d boxes", "3d boxes"]
    assert not any("replayed" in warning for warning in next_job["warnings"])

    backup.create_backup(service.settings, tmp_path / "backup")
    backup_registry = Registry(Settings(data_dir=tmp_path / "backup"))
    expected_labels = generated_labels.load_generated_labels(service.registry, job["id"])
    assert generated_labels.load_generated_labels(backup_registry, job["id"]) == expected_labels
    assert service.http.delete(f"/datasets/{job['dataset']}").status_code == 204
    files.collect_garbage(service.registry)
    assert service.http.get(labels_url).status_code == 404
    assert not [path for path in service.settings.data_dir.rglob("labels/*") if path.is_file()]


def test_invalid_2d_request_is_rejected_before_queueing(service, tmp_path):
    valid_dataset = write_views_zip(tmp_path, make_piano_files(1))
    miscalibrated_dataset = write_views_zip(
        tmp_path, make_piano_files(1, camera_from_scan=np.diag([1, -1, -1]).tolist())
    )
    for response, cause in (
        (service.submit_job(miscalibrated_dataset), "wrong calibration"),
        (service.submit_job(valid_dataset, "/models"), "supervision"),
        (service.submit_job(valid_dataset, labelled="bed"), "`labelled` is not allowed"),
    ):
        assert response.status_code == 422
        assert cause in response.json()["detail"]
    assert service.submit_job(valid_dataset, dry_run=True).json()["ok"]
    assert len(service.submit_job(miscalibrated_dataset, dry_run=True).json()["problems"]) == 1
    assert service.http.get("/jobs").json()["jobs"] == []


def test_base_job_finetunes_the_refiner_without_images(service, train_dataset):
    job = service.run_job(service.submit_job(train_dataset, "/models", supervision="3d", steps=5))
    model_file = service.http.get(f"/models/{job['version']}/export").content
    weights = load_model(model_file, torch.device("cpu")).refiner
    starter_weights = load_starter_model().refiner
    assert weights.keys() == starter_weights.keys()
    max_weight_change = max(
        (weights[weight_key] - starter_weights[weight_key]).abs().max() for weight_key in weights
    )
    assert 0 < max_weight_change < 0.1
    assert service.http.post("/models/import", files={"file": model_file}).status_code == 201


def write_real_dataset(real_data_directory, output_directory, class_name, frame_count):
    """Write `frame_count` frames with `class_name`: images and calibration, but no boxes."""
    rooms_directory = real_data_directory / "rooms"
    frames = json.loads((rooms_directory / "frames.json").read_text())
    matching_frames = {
        frame_name: frame
        for frame_name, frame in frames.items()
        if class_name in [box["label"] for box in frame.get("boxes", ())]
    }
    output_directory.mkdir()
    for frame_name, frame in list(matching_frames.items())[:frame_count]:
        depth = np.asarray(Image.open(rooms_directory / "depth" / f"{frame_name}.png")) / 1000
        v, u = np.nonzero(depth)
        rays = np.c_[u, v, np.ones_like(u)] @ np.linalg.inv(frame["intrinsics"]).T
        np.save(
            output_directory / f"{frame_name}.npy", rays * depth[v, u, None] @ frame["rotation"]
        )
        shutil.copy(rooms_directory / "image" / f"{frame_name}.jpg", output_directory)
        view = {"image": f"{frame_name}.jpg", "intrinsics": frame["intrinsics"]}
        views = [view | {"camera_from_scan": frame["rotation"]}]
        (output_directory / f"{frame_name}.json").write_text(json.dumps({"views": views}))
    return Path(shutil.make_archive(output_directory, "zip", output_directory)), matching_frames


@pytest.mark.slow
def test_real_image_model_finds_a_class_by_name(service, real_data_directory, tmp_path):
    dataset, frames = write_real_dataset(real_data_directory, tmp_path / "frames", "bed", 5)
    job = service.run_job(service.submit_job(dataset, classes="bed", existing="extend"))
    assert job["status"] == "succeeded", job["error"]
    assert "transfer" in job["curve"][-1]["losses"]
    archive = zipfile.ZipFile(io.BytesIO(service.http.get(f"/jobs/{job['id']}/labels").content))
    center_errors = [
        min(
            math.dist(box["center"], gt_box["center"])
            for gt_box in frames[member_name[:-5]]["boxes"]
        )
        for member_name in archive.namelist()
        if member_name.endswith(".json") and member_name != "dataset.json"
        for box in json.loads(archive.read(member_name))["boxes"]
    ]
    assert sum(error < 0.6 for error in center_errors) >= 3

    job = service.run_job(service.submit_job(dataset, classes="giraffe"))
    assert (job["status"], job["step"]) == ("failed", 0)
    assert "class 'giraffe' is never found" in job["error"]


@pytest.mark.slow
def test_cli_trains_from_images_with_two_processes(tmp_path):
    def run_command(*arguments):
        subprocess.run([*CLI_COMMAND, *map(str, arguments)], check=True)

    run_command("simulate", tmp_path / "pianos", "--scans", 6, "--show", "piano", "--images")
    environment = {"COTEACH3D_TRAINING_PROCESSES": "2", "COTEACH3D_DEVICE": "cpu"}
    with run_test_service(tmp_path / "data", environment) as server:
        options = ("--classes=piano", "--supervision=2d", "--steps=2", "--promote=never")
        run_command("learn", tmp_path / "pianos", *options, "--url", server.url)
        (job,) = server.client.list_jobs()
    assert (job["status"], job["attempts"], job["device"]) == ("succeeded", 1, "cpu x 2")
    assert job["metrics"]["labels"]["piano"]["boxes_3d"] >= 5
