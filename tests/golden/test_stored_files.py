"""Files that commit e42b367 stored load without loss, and reproduce its recorded results."""

import io
import json
import logging
import shutil
import zipfile
from contextlib import contextmanager
from typing import get_args
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from fastapi.testclient import TestClient
from scipy.spatial import KDTree

from coteach3d.api.app import create_app
from coteach3d.core.data.serialization import load_scene_file
from coteach3d.core.frame_estimation.estimate import FrameEstimate
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.datasets import reader
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.local import Detector
from coteach3d.core.model.factory import PRESETS, create_untrained_model
from coteach3d.core.model.serialization import dump_model, load_model, read_manifest
from coteach3d.core.model.upgrades import upgrade_manifest
from coteach3d.core.preprocessing import scans
from coteach3d.core.preprocessing.clouds import PreprocessedCloud
from coteach3d.core.registry import backup, jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.schemas.choices import DetectorName
from coteach3d.core.settings import Settings
from coteach3d.core.starter.build import STARTER_CLASSES
from coteach3d.core.training.trainer import Trainer
from coteach3d.worker.attempt import run_attempt
from support.rooms import count_matches, make_rotation

MIN_SCORE = 0.05  # at which the detections were recorded
MIN_CONFIDENT_SCORE = 0.8
for_each_detector = pytest.mark.parametrize("detector_name", get_args(DetectorName))


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    """The files were recorded without bfloat16, which only some CPUs have."""
    monkeypatch.setattr("coteach3d.core.ops.devices.enable_reduced_precision", lambda: None)


@pytest.fixture
def use_recorded_input(golden_directory, monkeypatch):
    """Preprocess `scan.npy` to the network input that was recorded, which every model shared."""
    xyz = np.load(golden_directory / "scan.npy")
    (points,) = np.load(golden_directory / "models/votenet.npz")["points"]
    # The origin was the median in x and y. The voxels that hold one point give its height.
    origin_xy = np.sort(xyz[:, :2], axis=0)[len(xyz) // 2]
    distances, indices = KDTree(xyz[:, :2]).query(points[:, :2] + origin_xy)
    origin = np.r_[origin_xy, np.median((xyz[indices, 2] - points[:, 2])[distances < 1e-5])]
    preprocess_scan = scans.preprocess_scan

    def get_recorded_cloud(scan_xyz, frame, *arguments):
        if np.array_equal(scan_xyz, xyz):
            return PreprocessedCloud(points, origin, frame)
        return preprocess_scan(scan_xyz, frame, *arguments)

    monkeypatch.setattr(scans, "preprocess_scan", get_recorded_cloud)


def read_json(path):
    return json.loads(path.read_text())


def assert_contains(actual, expected, tolerance=0.0, path="document"):
    """Assert that JSON data are equal, except that an object in `actual` may have more keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=0, abs=tolerance), path
    else:
        assert actual == expected, path


@for_each_detector
@pytest.mark.usefixtures("use_recorded_input")
def test_model_gives_the_recorded_detections(golden_directory, detector_name):
    detector = Detector(golden_directory / f"models/{detector_name}.safetensors", device="cpu")
    detections = detector.detect(golden_directory / "scan.npy", min_score=MIN_SCORE)
    expected = read_json(golden_directory / f"models/{detector_name}.json")
    assert {box["label"] for box in expected["boxes"]} >= {"bed", "plant"}  # base and branch
    assert_contains(detections.model_dump(mode="json"), expected, tolerance=1e-3)


def assert_finds_the_boxes(boxes, recorded_boxes):
    """Assert that each of `recorded_boxes` has one of `boxes` with its label and an IoU of 0.5."""
    expected_boxes = [Box(**box) for box in recorded_boxes]
    assert count_matches(boxes, expected_boxes, min_iou=0.5) == len(expected_boxes) > 0


@for_each_detector
def test_model_finds_the_best_recorded_object_in_the_scan(golden_directory, detector_name):
    detector = Detector(golden_directory / f"models/{detector_name}.safetensors", device="cpu")
    best_box, *_ = read_json(golden_directory / f"models/{detector_name}.json")["boxes"]
    detections = detector.detect(golden_directory / "scan.npy", min_score=best_box["score"] - 0.2)
    assert_finds_the_boxes(detections.boxes, [best_box])


@for_each_detector
@torch.no_grad()
def test_network_gives_the_recorded_proposals(golden_directory, detector_name):
    content = (golden_directory / f"models/{detector_name}.safetensors").read_bytes()
    network = load_model(content, torch.device("cpu")).detector
    expected = np.load(golden_directory / f"models/{detector_name}.npz")
    proposals = network.decode(network(torch.from_numpy(expected["points"])))
    np.testing.assert_allclose(proposals.boxes.pack(), expected["boxes"], atol=1e-3)
    np.testing.assert_allclose(proposals.quality, expected["quality"], atol=1e-4)
    np.testing.assert_allclose(
        proposals.class_probability, expected["class_probability"], atol=1e-4
    )


def read_stored_manifest(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["coteach3d"])


@for_each_detector
def test_model_is_rewritten_with_its_preset_and_nothing_lost(
    golden_directory, tmp_path, detector_name
):
    path = golden_directory / f"models/{detector_name}.safetensors"
    content = path.read_bytes()
    manifest = read_manifest(content)
    model = load_model(content, torch.device("cpu"))
    rewritten_path = tmp_path / "model.safetensors"
    rewritten_path.write_bytes(dump_model(model, manifest.settings, manifest.metrics))
    assert "preset" not in read_stored_manifest(path)
    assert_contains(
        read_stored_manifest(rewritten_path), read_stored_manifest(path) | {"preset": "small"}
    )
    weights = (safetensors.torch.load_file(file) for file in (rewritten_path, path))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(("detector_name", "preset"), PRESETS)
def test_upgrade_infers_each_preset(detector_name, preset):
    with torch.device("meta"):
        architecture = create_untrained_model(detector_name, preset).detector.get_architecture()
    manifest = {"architecture": architecture, "preprocessing": {}, "settings": {}}
    assert upgrade_manifest(manifest)["preset"] == preset


@pytest.mark.parametrize(
    ("head_count", "rotation_degrees", "preprocessing", "expected"),
    [
        (1, 180, {}, True),
        (1, 180, {"range": None}, True),
        (1, 30, {}, False),
        (1, None, {}, False),
        (2, 180, {}, False),
        (1, 180, {"range": 70.0}, False),
        (1, 180, {"normalise_heading": False}, False),
        (2, 30, {"normalise_heading": True}, True),
    ],
)
def test_upgrade_normalises_heading_only_for_one_head_trained_at_every_heading(
    golden_directory, head_count, rotation_degrees, preprocessing, expected
):
    manifest = read_stored_manifest(golden_directory / "models/votenet.safetensors")
    del manifest["architecture"]["config"]["heads"][head_count:]
    augmentation = {"augmentation": {"rotation_degrees": rotation_degrees}}
    manifest["settings"] = augmentation if rotation_degrees else {}
    manifest["preprocessing"] = preprocessing
    upgraded_manifest = upgrade_manifest(manifest)
    assert upgraded_manifest["preprocessing"] == preprocessing | {"normalise_heading": expected}
    assert upgrade_manifest(upgraded_manifest) == upgraded_manifest


def test_upgrade_normalises_heading_of_the_stored_starter_alone(golden_directory):
    paths = (golden_directory / "data/objects/models").iterdir()
    models = [load_model(path.read_bytes(), torch.device("cpu")) for path in paths]
    assert len(models) == 4
    assert [model.class_names for model in models if model.preprocessing.normalise_heading] == [
        STARTER_CLASSES
    ]


def test_tiled_check_set_opens(golden_directory):
    check_set = load_scene_file((golden_directory / "check_sets/tiled.safetensors").read_bytes())
    expected = np.load(golden_directory / "check_sets/tiled.npz")
    (scene,) = check_set.scenes
    assert (check_set.class_names, scene.name) == (["bed", "table"], "hall.json")
    np.testing.assert_array_equal(scene.boxes, expected["boxes"])
    np.testing.assert_array_equal(scene.labels, expected["labels"])
    tiles = scene.cloud.tiles
    np.testing.assert_array_equal([tile.origin for tile in tiles], expected["tile_origins"])
    np.testing.assert_array_equal([tile.points[0] for tile in tiles], expected["first_points"])


@contextmanager
def open_service(settings):
    with TestClient(create_app(settings), "http://127.0.0.1") as http:
        yield http


def read_zip(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {member_name: archive.read(member_name) for member_name in archive.namelist()}


def post_scan(http, golden_directory, **query):
    content = (golden_directory / "scan.npy").read_bytes()
    return http.post("/detect", params={"format": "npy", **query}, content=content).json()


def assert_serves_the_recorded_labels(http, golden_directory):
    weak_job_id = next(
        version_entry["job"]
        for version_entry in read_json(golden_directory / "responses.json")["/models"]["versions"]
        if version_entry["version"] == 3
    )
    labels = read_zip(http.get(f"/jobs/{weak_job_id}/labels").raise_for_status().content)
    expected_labels = read_zip((golden_directory / "generated-labels.zip").read_bytes())
    assert labels.keys() == expected_labels.keys() | {"dataset.json"}
    for member_name, content in expected_labels.items():
        if member_name.endswith(".json"):
            label_file = json.loads(labels[member_name])
            assert_contains(label_file, json.loads(content), 1e-9, member_name)
            assert "pose" not in label_file, member_name
        else:
            assert labels[member_name] == content, member_name


def assert_serves_the_recorded_responses(http, golden_directory):
    for path, expected in read_json(golden_directory / "responses.json").items():
        assert_contains(http.get(path).json(), expected, path=path)
    for version, expected in read_json(golden_directory / "detections.json").items():
        detections = post_scan(http, golden_directory, version=version, min_score=MIN_SCORE)
        assert_contains(detections, expected, tolerance=1e-3, path=f"version {version}")
    assert_serves_the_recorded_labels(http, golden_directory)
    assert http.post("/rollback").json() == {"active": 2}


@pytest.fixture
def settings(golden_directory, tmp_path):
    data_directory = shutil.copytree(golden_directory / "data", tmp_path / "data")
    return Settings(data_dir=data_directory, device="cpu", lease_seconds=3600)


@pytest.mark.usefixtures("use_recorded_input")
def test_registry_serves_the_recorded_responses(golden_directory, settings):
    with open_service(settings) as http:
        assert_serves_the_recorded_responses(http, golden_directory)
        assert {version["preset"] for version in http.get("/models").json()["versions"]} == {
            "small"
        }


def test_stored_versions_find_the_confident_recorded_objects_in_the_scan(
    golden_directory, settings
):
    with open_service(settings) as http:
        for version, recording in read_json(golden_directory / "detections.json").items():
            boxes = post_scan(http, golden_directory, version=version)["boxes"]
            assert_finds_the_boxes(
                [Box(**box) for box in boxes],
                [box for box in recording["boxes"] if box["score"] > MIN_CONFIDENT_SCORE],
            )


def test_generated_labels_keep_their_boxes_when_scans_are_estimated_as_tilted(
    golden_directory, settings, monkeypatch
):
    """The stored scans are level, so a stub makes the estimate a tilt, in feet."""
    pose = tuple(map(tuple, make_rotation("x", 9).tolist()))
    tilted_frame = Frame("ft", "z", pose, estimated=("unit", "up", "pose"))
    estimate_frame = Mock(return_value=FrameEstimate(tilted_frame, []))
    monkeypatch.setattr(reader, "estimate_frame", estimate_frame)
    with open_service(settings) as http:
        assert_serves_the_recorded_labels(http, golden_directory)
    estimate_frame.assert_called()


@pytest.mark.usefixtures("use_recorded_input")
@pytest.mark.parametrize("server_names", [(), ("postgres", "minio")], ids=["embedded", "cluster"])
def test_restored_backup_serves_the_recorded_responses(
    golden_directory, tmp_path, request, server_names
):
    overrides = {}
    for server_name in server_names:
        overrides |= request.getfixturevalue(server_name).make_isolated_settings()
    settings = Settings(data_dir=tmp_path, device="cpu", **overrides)
    assert backup.restore_backup(settings, golden_directory / "backup") == []
    with open_service(settings) as http:
        assert_serves_the_recorded_responses(http, golden_directory)


def run_next_job(settings):
    registry = Registry(settings)
    with registry.write_transaction() as db:
        lease = jobs.claim_job(db, settings)
    run_attempt(registry, lease, settings)
    with registry.read_transaction() as db:
        return jobs.get_job(db, lease.job_id)


def test_unfinished_job_resumes_from_its_checkpoint(settings, monkeypatch, caplog):
    def load_and_compare_checkpoint(trainer, checkpoint):
        load_checkpoint(trainer, checkpoint)
        states = (
            torch.load(io.BytesIO(content)) for content in (trainer.dump_checkpoint(), checkpoint)
        )
        torch.testing.assert_close(*states, rtol=0, atol=0)

    load_checkpoint = Trainer.load_checkpoint
    monkeypatch.setattr(Trainer, "load_checkpoint", load_and_compare_checkpoint)
    (path,) = (settings.data_dir / "objects/checkpoints").iterdir()
    stored_step = torch.load(path)["step"]
    with open_service(settings) as http:
        http.delete("/models/1/check-set").raise_for_status()  # simulating it is slow
    with caplog.at_level(logging.INFO, "coteach3d"):
        job = run_next_job(settings)
    assert (job.status, job.step, job.version) == ("succeeded", 60, 6), job.reason or job.error
    assert f"resuming from step {stored_step}" in caplog.text
    assert 0 < stored_step < 60


def test_gate_scores_the_stored_3d_and_2d_check_sets(golden_directory, settings):
    responses = read_json(golden_directory / "responses.json")
    (unfinished_job,) = (
        response for response in responses.values() if response.get("status") == "queued"
    )
    (retirement_job,) = (
        response for response in responses.values() if response.get("version") == 4
    )
    with open_service(settings) as http:
        http.post(f"/jobs/{unfinished_job['id']}/cancel").raise_for_status()
        request = {"classes": ["sofa"], "promote": "never"}
        http.post("/classes/retire", json=request).raise_for_status()
    gate_report = run_next_job(settings).metrics["gate"]
    expected = retirement_job["metrics"]["gate"]
    stored_classes = {name: expected["classes"].pop(name) for name in ("plant", "piano")}
    assert_contains(gate_report, expected | {"classes": stored_classes}, tolerance=0.5)
    # The starter's check set is not stored: it is simulated, and so preprocessed, by this release.
    ap_changes = []
    for class_name, recorded_class in expected["classes"].items():
        class_report = gate_report["classes"][class_name]
        candidate, recorded_candidate = class_report["candidate"], recorded_class["candidate"]
        assert class_report["outcome"] == recorded_class["outcome"], class_name
        assert candidate["boxes"] == recorded_candidate["boxes"], class_name
        ap_changes.append([candidate[key] - recorded_candidate[key] for key in ("ap25", "ap50")])
    assert len(ap_changes) == len(STARTER_CLASSES) - 1
    assert np.mean(ap_changes, axis=0).min() > -2
