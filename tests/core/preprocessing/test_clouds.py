"""Conversions between a scan's frame and that of a cloud with a heading and a ground."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig
from coteach3d.core.preprocessing.ground import Ground
from coteach3d.core.preprocessing.scans import preprocess_scan
from support.rooms import make_rotation
from support.surfaces import sample_cuboid_room

POSE = tuple(map(tuple, make_rotation("xyz", (20, -35, 70)).tolist()))
FRAMES = [Frame(), Frame("mm", "-y"), Frame("ft", "z", POSE)]
for_each_seed = pytest.mark.parametrize("seed", range(3))


def make_cloud(rng, frame=FRAMES[0], roughness=0.2):
    """Return a cloud of 8 x 8 m whose ground is a slope plus noise of `roughness` metres."""
    origin = rng.normal(0, 100, 3)
    x, y = np.indices((40, 40)) / 2
    heights = 0.2 * x - 0.1 * y + rng.normal(0, roughness, x.shape)
    points = rng.uniform((-4, -4, 0), (4, 4, 2), (500, 3)).astype(np.float32)
    ground = Ground(heights, origin[:2] - 10, 0.5)
    return PreprocessedCloud(points, origin, frame, (), rng.uniform(-np.pi, np.pi), ground)


def test_points_to_canonical_adds_origin_and_ground_and_then_turns():
    ground = Ground(np.array([[0.0, 0], [2, 2]]), np.array([10.0, 0]), 1.0)
    origin = np.array([10.0, 0, 5])
    cloud = PreprocessedCloud(np.zeros((1, 3), np.float32), origin, Frame(), (), np.pi / 2, ground)
    np.testing.assert_allclose(cloud.points_to_canonical(np.array([[1, 1, 0.5]])), [[-1, 11, 6.5]])


@for_each_seed
def test_points_round_trip_through_canonical_frame(seed):
    cloud = make_cloud(np.random.default_rng(seed))
    points = cloud.points * 5  # some are beyond the ground's grid
    round_trip_points = cloud.points_from_canonical(cloud.points_to_canonical(points))
    np.testing.assert_allclose(round_trip_points, points, atol=1e-9)


@for_each_seed
@pytest.mark.parametrize("frame", FRAMES)
def test_boxes_round_trip_through_scan_frame(frame, seed):
    rng = np.random.default_rng(seed)
    cloud = make_cloud(rng, frame)
    boxes = np.c_[cloud.points, rng.uniform(0.2, 2, (500, 3)), rng.uniform(-np.pi, np.pi, 500)]
    is_facing = rng.random(500) < 0.5
    scan_boxes = cloud.boxes_to_scan_frame(boxes, is_facing)
    round_trip_boxes = cloud.boxes_to_cloud_frame(scan_boxes)
    np.testing.assert_allclose(round_trip_boxes[:, :6], boxes[:, :6], atol=1e-5)
    yaw_errors = (round_trip_boxes[:, 6] - boxes[:, 6]) * np.where(is_facing, 1, 2)
    np.testing.assert_allclose(np.exp(1j * yaw_errors), 1, atol=1e-5)
    if not frame.pose:
        assert (np.abs(scan_boxes[:, 6]) <= np.where(is_facing, np.pi, np.pi / 2)).all()


@for_each_seed
@pytest.mark.parametrize("frame", FRAMES)
def test_boxes_to_scan_frame_turns_yaw_with_the_points(frame, seed):
    rng = np.random.default_rng(seed)
    cloud = replace(make_cloud(rng, frame), ground=None)
    yaw = rng.uniform(-np.pi, np.pi)
    # The second box is one metre ahead of the first.
    boxes = np.array([[0, 0, 0, 1, 1, 1, yaw], [np.cos(yaw), np.sin(yaw), 0, 1, 1, 1, yaw]])
    box, front_box = cloud.boxes_to_scan_frame(boxes, np.ones(2, bool))
    expected_offset = frame.yaw_to_rotation(box[6])[:, 0] * box[3]
    np.testing.assert_allclose(front_box[:3] - box[:3], expected_offset, atol=1e-6)


@for_each_seed
@pytest.mark.parametrize("has_ground", [False, True])
def test_camera_from_canonical_projects_points_to_same_pixels(has_ground, seed):
    cloud = make_cloud(np.random.default_rng(seed), roughness=0)
    cloud = cloud if has_ground else replace(cloud, ground=None)
    xyz = cloud.points_to_canonical(cloud.points)
    camera = Camera.from_look_at(np.add(xyz.mean(0), (9, 5, 3)), xyz.mean(0), 70, (640, 480))
    expected_pixels, expected_depths, _ = camera.project(xyz)
    pixels, depths, _ = cloud.camera_from_canonical(camera).project(cloud.points)
    np.testing.assert_allclose(pixels, expected_pixels, atol=1e-3)
    np.testing.assert_allclose(depths, expected_depths, atol=1e-5)


@pytest.mark.parametrize("length_scale", [1, 4], ids=["untiled", "tiled"])
@pytest.mark.parametrize("frame", FRAMES)
def test_preprocess_scan_gives_points_that_map_back_onto_a_sloped_scan(frame, length_scale):
    xyz = sample_cuboid_room(np.random.default_rng(0)) * (length_scale, 1, 1)
    xyz = (xyz + np.outer(xyz[:, 0], (0, 0, 0.2))) @ make_rotation("z", 50) + (300, -20, 7)
    scan_xyz = xyz @ np.linalg.inv(frame.get_canonical_transform()).T
    cloud = preprocess_scan(scan_xyz, frame, PreprocessingConfig(points=512, voxel_mm=30))
    assert cloud.ground and abs(cloud.heading) > 0.1
    assert bool(cloud.tiles) == (length_scale > 1)
    tree = KDTree(xyz)
    for network_input in cloud.network_inputs:
        distances, _ = tree.query(network_input.points_to_canonical(network_input.points))
        assert distances.max() < 0.03
