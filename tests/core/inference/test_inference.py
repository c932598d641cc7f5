"""Tests of the inference pipeline, device selection and point sampling."""

import numpy as np
import pytest
import torch

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.errors import UnavailableError
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import (
    Prediction,
    detect_objects,
    postprocess_prediction,
)
from coteach3d.core.inference.preparation import PreparedScan
from coteach3d.core.inference.tile_merging import RawDetections
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.types import Scan
from coteach3d.core.ops.backends import use_backend
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_scan
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter import build, read_starter_file
from support.models import load_starter_model

MODEL = load_starter_model()
ROOM_XYZ = next(simulate_scans(1, 0, build.STARTER_CLASSES, ["bed"])).scan.xyz


def detect_boxes(xyz, model=MODEL, **options):
    return detect_objects(Engine(model), Scan(xyz), ReadingOptions(**options), 0.3).boxes


def test_starter_model_is_small_and_accurate_on_unseen_rooms():
    assert len(read_starter_file()) <= 5_000_000
    assert MODEL.class_names == build.STARTER_CLASSES
    scene_set, _ = load_scenes(
        simulate_scans(56, 7, MODEL.class_names), MODEL.class_names, MODEL.preprocessing
    )
    assert evaluate_model(MODEL, scene_set).map25 > 70


def test_detection_is_invariant_to_point_order():
    assert detect_boxes(ROOM_XYZ)
    assert detect_boxes(np.random.default_rng(0).permutation(ROOM_XYZ)) == detect_boxes(ROOM_XYZ)


def test_detection_keeps_millimetre_precision_when_georeferenced():
    shift = np.array([500_000.25, 5_400_000.5, 312.0])
    shifted_boxes = boxes_to_array(detect_boxes(ROOM_XYZ + shift))
    shifted_boxes[:, :3] -= shift
    np.testing.assert_allclose(shifted_boxes, boxes_to_array(detect_boxes(ROOM_XYZ)), atol=1e-3)


def test_detection_returns_boxes_in_scan_frame():
    def to_camera_frame(xyz):
        return np.stack([xyz[:, 0], -xyz[:, 2], xyz[:, 1]], axis=1) * 1000

    expected = boxes_to_array(detect_boxes(ROOM_XYZ))
    actual = boxes_to_array(detect_boxes(to_camera_frame(ROOM_XYZ), unit="mm", up="-y"))
    np.testing.assert_allclose(actual[:, :3], to_camera_frame(expected[:, :3]), atol=1)
    np.testing.assert_allclose(actual[:, 3:6], expected[:, 3:6] * 1000, atol=1)
    np.testing.assert_allclose(actual[:, 6], expected[:, 6], atol=1e-3)


@pytest.mark.parametrize("xyz", [ROOM_XYZ[:1], ROOM_XYZ[:3], np.zeros((900, 3)), ROOM_XYZ * 1e9])
def test_detection_returns_no_boxes_for_degenerate_scans(xyz):
    assert detect_boxes(xyz) == []


@pytest.mark.parametrize(
    ("min_score", "expected_indices"),
    [(0, [1, 3, 2, 0]), (0.7, [1, 3]), (0.75, [1, 3]), (1, [])],  # 0.7 is lower in float32
)
def test_postprocess_prediction_filters_and_sorts_by_score(min_score, expected_indices):
    boxes = np.ones((4, 7), np.float32)
    boxes[:, 0] = range(4)
    scores = np.zeros((4, len(MODEL.classes)), np.float32)
    scores[range(4), range(4)] = [0.25, 0.75, 0.7, 0.75]
    cloud = PreprocessedCloud(np.zeros((1, 3), np.float32), np.array([10.0, 0, 0]), Frame())
    prediction = Prediction(MODEL, cloud, [RawDetections(boxes, scores)])
    detections = postprocess_prediction(PreparedScan(cloud, []), prediction, min_score)
    assert [(box.label, box.center[0], box.score) for box in detections.boxes] == [
        (MODEL.class_names[index], 10 + index, float(scores[index, index]))
        for index in expected_indices
    ]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "gpu"])
def test_detection_matches_across_backends(backend):
    model = load_starter_model()
    if backend == "gpu":
        pytest.importorskip("triton")
        model.detector.to(choose_device("auto"))
    with use_backend(backend):
        boxes = detect_boxes(ROOM_XYZ, model)
    tolerance = 1e-3 if backend == "reference" else 0.05  # a GPU multiplies in half precision
    np.testing.assert_allclose(
        boxes_to_array(boxes), boxes_to_array(detect_boxes(ROOM_XYZ)), atol=tolerance
    )


def test_choose_device_rejects_missing_gpu():
    with pytest.raises(UnavailableError, match="cuda:99"):
        choose_device("cuda:99")
    assert choose_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")


def test_configure_device_rejects_unavailable_kernels():
    with pytest.raises(UnavailableError, match="pointnet2_ops cannot be used"):
        configure_device(torch.device("cpu"), "pointnet2_ops")


@pytest.mark.parametrize("seed", range(5))
def test_preprocess_scan_keeps_voxel_means(seed):
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(-0.09, 0.09, (rng.integers(1000, 3000), 3))
    preprocessing = PreprocessingConfig(points=5000, voxel_mm=30, normalise_heading=False)
    cloud = preprocess_scan(xyz, Frame(), preprocessing)
    cells = np.round((xyz - xyz.mean(0)) / 0.03)  # the centroid is in the middle of a voxel
    expected = [xyz[(cells == cell).all(1)].mean(0) for cell in np.unique(cells, axis=0)]
    distances = np.abs((cloud.points + cloud.origin)[:, None] - expected).max(-1)
    assert distances.shape == (len(expected),) * 2
    assert distances.min(0).max() < 1e-6


@pytest.mark.parametrize(("point_count", "start_index"), [(1, 0), (3, 2), (40, 39), (100, 70)])
def test_sample_points_wraps_around_cloud(point_count, start_index):
    cloud = preprocess_scan(
        np.arange(3.0 * point_count).reshape(-1, 3), Frame(), MODEL.preprocessing
    )
    cloud.sample_points_into(sample := np.empty((64, 3), np.float32), start_index)
    np.testing.assert_array_equal(sample, cloud.points[(start_index + np.arange(64)) % point_count])
