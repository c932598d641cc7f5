"""Tiling of scans that are larger than a room."""

import numpy as np
import pytest

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.serialization import dump_scenes, load_scene_file
from coteach3d.core.data.split import split_scenes
from coteach3d.core.errors import TooLargeError
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.inference.tile_merging import RawDetections, merge_tile_detections
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.io.types import Scan
from coteach3d.core.preprocessing import tiling
from coteach3d.core.preprocessing.scans import preprocess_scan
from coteach3d.core.simulation.halls import merge_room_scans
from coteach3d.core.simulation.scanner import simulate_scans
from support.models import load_starter_model

MODEL = load_starter_model()
PREPROCESSING = MODEL.preprocessing
ROOMS = list(simulate_scans(12, 3, MODEL.class_names))
HALL = merge_room_scans(ROOMS)


def build_scenes(samples, training):
    class_names = sorted({box.label for box in HALL.boxes})
    return load_scenes(samples, class_names, PREPROCESSING, training)


def test_preprocess_scan_does_not_tile_room_with_distant_outliers():
    xyz = np.r_[ROOMS[0].scan.xyz, [[80, 0, 0], [0, -300, 0]]]
    assert not MODEL.preprocess_scan(Scan(xyz), Frame()).tiles


def test_tiled_map_matches_per_room_map_and_survives_serialization():
    hall_set, _ = build_scenes([HALL], training=False)
    room_set, _ = build_scenes(ROOMS, training=False)
    assert len(hall_set.scenes) == 1 < len(hall_set.scenes[0].cloud.tiles)
    report = evaluate_model(MODEL, hall_set)
    assert report.map25 > evaluate_model(MODEL, room_set).map25 - 2
    reloaded_set = load_scene_file(dump_scenes(hall_set, PREPROCESSING.points))
    assert evaluate_model(MODEL, reloaded_set).map25 == pytest.approx(report.map25)


def test_tiled_detection_is_invariant_to_translation_and_point_order():
    xyz = merge_room_scans(ROOMS[:9]).scan.xyz
    offset = np.array([1000.0, -1000, 1000])
    expected_boxes, translated_boxes = (
        boxes_to_array(detect_objects(Engine(MODEL), Scan(points), min_score=0.5).boxes)
        for points in (xyz, np.random.default_rng(0).permutation(xyz) + offset)
    )
    assert len(expected_boxes) > 10
    np.testing.assert_allclose(
        translated_boxes - np.r_[offset, np.zeros(4)], expected_boxes, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("seed", range(5))
def test_merge_tile_detections_keeps_one_box_per_object_at_tile_boundaries(seed):
    """Each tile detects its objects with 2 cm of noise. Half of them lie on core boundaries."""
    rng = np.random.default_rng(seed)
    cloud = preprocess_scan(rng.uniform(0, (20, 20, 1), (20_000, 3)), Frame(), PREPROCESSING)
    grid_xy = np.mgrid[-7.5:7.6:1.25, -7.5:7.6:1.25].reshape(2, -1).T
    gt_xy = grid_xy + rng.normal(0, 0.02, (169, 2))
    gt_boxes = np.c_[gt_xy, np.tile([0.5, 1, 0.8, 1, 0], (169, 1))]
    tile_detections = []
    for tile in cloud.tiles:
        boxes = gt_boxes - np.r_[tile.origin - cloud.origin, np.zeros(4)]
        boxes = boxes[np.abs(boxes[:, :2]).max(1) < tiling.get_tile_size(PREPROCESSING) / 2]
        boxes += rng.normal(0, 0.02, boxes.shape)
        scores = np.tile(np.float32([0.9, 0]), (len(boxes), 1))
        tile_detections.append(RawDetections(boxes.astype(np.float32), scores))
    merged_detections = merge_tile_detections(cloud, tile_detections, PREPROCESSING)
    distances = np.linalg.norm(merged_detections.boxes[:, None, :2] - gt_xy, axis=2)
    assert sorted(distances.argmin(1)) == list(range(169))
    assert distances.min(1).max() < 0.1
    np.testing.assert_allclose(merged_detections.scores[:, 0], 0.9, atol=0.05)


def test_training_tiles_assign_each_box_to_one_core_and_count_it_once():
    tile_set, summary = build_scenes([HALL], training=True)
    core_masks = [
        np.abs(scene.boxes[:, :2]).max(1) < tiling.get_core_size(PREPROCESSING) / 2
        for scene in tile_set.scenes
    ]
    assert np.concatenate(core_masks).sum() == len(HALL.boxes)
    assert sum(class_info.count for class_info in summary.classes) == len(HALL.boxes)


def test_split_scenes_keeps_check_tiles_disjoint_from_training_tiles():
    tile_set, _ = build_scenes([HALL], training=True)
    split = split_scenes(tile_set, ["chair"], seed=0)
    check_origins, train_origins = (
        np.array([scene.cloud.origin[:2] for scene in scene_set.scenes])
        for scene_set in (split.check_set, split.train_set)
    )
    min_distance = np.abs(check_origins[:, None] - train_origins).max(2).min()
    assert min_distance > tiling.get_tile_size(PREPROCESSING) - 1e-6


def test_preprocess_scan_skips_tiling_for_wrong_unit_and_enforces_max_tiles(monkeypatch):
    assert not MODEL.preprocess_scan(Scan(HALL.scan.xyz * 1000), Frame()).tiles
    monkeypatch.setattr(tiling, "MAX_TILES", 5)
    with pytest.raises(TooLargeError, match="`unit`"):
        MODEL.preprocess_scan(HALL.scan, Frame())
