"""Heights are measured from the ground: on slopes, ramps and hills, or with no floor in view."""

import numpy as np
import pytest

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_scan
from coteach3d.core.simulation import streets
from support.rooms import (
    compute_relative_f1,
    detect_in_points,
    get_frame,
    get_rooms,
    transform_boxes,
    translate_boxes,
)
from support.surfaces import sample_cuboid, sample_cuboid_room, sample_rectangle

PREPROCESSING = PreprocessingConfig(points=4096, voxel_mm=30)
SWEEP_PREPROCESSING = PreprocessingConfig(
    points=16_384, voxel_mm=120, reach=3, range=80, normalise_heading=False
)
SLOPE = np.tan(np.radians(13))
# Each maps x and y, in metres, to the height of the ground.
FLOORS_BY_NAME = {
    "slope": lambda x, y: SLOPE * x,
    "diagonal-slope": lambda x, y: SLOPE * (x - y) / np.sqrt(2),
    "ramp": lambda x, y: SLOPE * (x - 2.4).clip(0, 2),
}
HILLS_BY_NAME = {
    "uphill": lambda x, y: 0.1 * x,
    "downhill": lambda x, y: -0.1 * x,
    "crest": lambda x, y: 2 * np.sin(x / 20),
    "cross-slope": lambda x, y: 0.08 * y,
}


def raise_points(xyz, get_height):
    return xyz + np.outer(get_height(xyz[:, 0], xyz[:, 1]), (0, 0, 1))


@pytest.mark.parametrize("name", FLOORS_BY_NAME)
def test_preprocess_scan_measures_heights_from_an_uneven_floor(name):
    level_xyz = sample_cuboid_room(np.random.default_rng(0))
    xyz = raise_points(level_xyz, FLOORS_BY_NAME[name])
    cloud = preprocess_scan(xyz, Frame(), PREPROCESSING)
    errors = cloud.points_from_canonical(xyz)[:, 2] - level_xyz[:, 2]
    assert np.quantile(np.abs(errors), 0.95) < 0.1


def test_preprocess_scan_does_not_take_a_large_platform_for_the_ground():
    rng = np.random.default_rng(0)
    floor_xyz = sample_rectangle(rng, (0, 0, 0), (4, 4, 0))
    visible_mask = np.abs(floor_xyz[:, :2] - 2).max(1) > 1.4
    xyz = np.r_[floor_xyz[visible_mask], sample_cuboid(rng, (0.6, 0.6, 0), (3.4, 3.4, 0.5))]
    heights = preprocess_scan(xyz, Frame(), PREPROCESSING).points_from_canonical(xyz)[:, 2]
    np.testing.assert_allclose(heights, xyz[:, 2], atol=0.02)


def measure_floor_errors(min_height):
    """Return the height of each room's estimated floor, given its points above `min_height`."""
    scans = (room.scan.xyz[room.scan.xyz[:, 2] > min_height] for room in get_rooms())
    return np.array([preprocess_scan(xyz, Frame(), PREPROCESSING).origin[2] for xyz in scans])


@pytest.mark.parametrize("min_height", [0.25, 0.45])
def test_preprocess_scan_estimates_a_floor_that_the_scan_does_not_show(min_height):
    """The bottom of the scan would be wrong by at least `min_height`."""
    assert np.abs(measure_floor_errors(min_height)).mean() < 0.85 * min_height


def test_preprocess_scan_does_not_lower_a_visible_floor():
    """The rooms' floors are at z = 0, but for a gravity error of about 1°."""
    assert measure_floor_errors(-np.inf).min() > -0.15


def test_detection_finds_objects_in_rooms_whose_floor_is_removed():
    scans = [room.scan.xyz[room.scan.xyz[:, 2] > 0.08] for room in get_rooms()]
    box_lists = [detect_in_points(xyz, unit="m", up="z").boxes for xyz in scans]
    assert compute_relative_f1(box_lists) > 0.8


@pytest.mark.parametrize("options", [{}, {"up": "z"}], ids=["estimated", "declared"])
def test_detection_finds_objects_on_a_floor_that_slopes_13_degrees(options):
    """The walls stay vertical, and the objects are sheared with the floor."""
    box_lists = []
    for room in get_rooms():
        detections = detect_in_points(
            raise_points(room.scan.xyz, FLOORS_BY_NAME["slope"]), **options
        )
        boxes = transform_boxes(detections.boxes, np.eye(3), get_frame(detections))
        box_lists.append(translate_boxes(boxes, lambda center: (0, 0, -SLOPE * center[0])))
    assert compute_relative_f1(box_lists) > 0.85


@pytest.mark.parametrize("name", HILLS_BY_NAME)
def test_preprocess_scan_puts_the_objects_of_a_street_on_a_hill_on_the_ground(name):
    bottom_heights = []
    for index in range(4):
        sweep = streets.simulate_sweep(streets.CLASSES, 0, index)
        boxes = boxes_to_array(sweep.boxes)
        boxes[:, :3] = raise_points(boxes[:, :3], HILLS_BY_NAME[name])
        xyz = raise_points(sweep.xyz, HILLS_BY_NAME[name])
        boxes = preprocess_scan(xyz, Frame(), SWEEP_PREPROCESSING).boxes_to_cloud_frame(boxes)
        bottom_heights += (boxes[:, 2] - boxes[:, 5] / 2).tolist()
    assert len(bottom_heights) > 15
    assert np.quantile(np.abs(bottom_heights), 0.9) < 0.4
