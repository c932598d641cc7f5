"""Each storey of a building is measured from its own floor."""

import numpy as np
import pytest

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_scan
from coteach3d.core.simulation.halls import merge_room_scans
from support.rooms import compute_f1, detect_in_points, get_rooms, translate_boxes
from support.surfaces import sample_cuboid_room, sample_rectangle

PREPROCESSING = PreprocessingConfig(points=1024, voxel_mm=30)
STOREY_HEIGHT = 3.2  # metres


def sample_building(storey_count, has_ceilings):
    rng = np.random.default_rng(0)
    storeys = []
    for storey_index in range(storey_count):
        ceiling_xyz = sample_rectangle(rng, (0, 0, 2.5), (6, 4, 2.5), 200 * has_ceilings)
        xyz = np.r_[sample_cuboid_room(rng, 200), ceiling_xyz]
        storeys.append(np.add(xyz, (0, 0, STOREY_HEIGHT * storey_index)))
    return np.concatenate(storeys)


@pytest.mark.parametrize("has_ceilings", [False, True])
@pytest.mark.parametrize("storey_count", [1, 2, 3, 10])
def test_preprocess_scan_puts_each_input_on_the_floor_of_one_storey(storey_count, has_ceilings):
    cloud = preprocess_scan(sample_building(storey_count, has_ceilings), Frame(), PREPROCESSING)
    assert bool(cloud.tiles) == (storey_count > 1)
    floor_heights = np.array([network_input.origin[2] for network_input in cloud.network_inputs])
    storey_indices = (floor_heights / STOREY_HEIGHT).round()
    assert set(storey_indices) == set(range(storey_count))
    np.testing.assert_allclose(floor_heights, STOREY_HEIGHT * storey_indices, atol=0.03)
    for network_input in cloud.network_inputs:
        assert network_input.points[:, 2].max() < STOREY_HEIGHT + 0.2


@pytest.mark.parametrize("storey_count", [3, 9], ids=["10m", "29m"])
def test_detection_finds_the_objects_of_each_storey(storey_count):
    storey = merge_room_scans(get_rooms()[:4])
    expected_f1 = compute_f1([detect_in_points(storey.scan.xyz).boxes], [storey])
    offsets = np.outer(STOREY_HEIGHT * np.arange(storey_count), (0, 0, 1))
    detections = detect_in_points(np.concatenate([storey.scan.xyz + offset for offset in offsets]))
    assert (detections.unit, detections.up, detections.pose) == ("m", "z", None)
    box_lists = [
        translate_boxes(
            [box for box in detections.boxes if 0 <= box.center[2] - offset[2] < STOREY_HEIGHT],
            lambda _, offset=offset: -offset,
        )
        for offset in offsets
    ]
    assert compute_f1(box_lists, [storey] * storey_count) > 0.9 * expected_f1
    assert min(compute_f1([boxes], [storey]) for boxes in box_lists) > 0.75 * expected_f1
