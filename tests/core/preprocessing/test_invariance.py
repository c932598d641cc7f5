"""Preprocessing depends only on the set of points, and moves with the scan."""

from dataclasses import asdict
from functools import cache

import numpy as np
import pytest

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.frames import resolve_frame
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.types import Scan
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_scan
from coteach3d.core.simulation.halls import merge_room_scans
from support.rooms import (
    assert_same_boxes,
    compute_relative_f1,
    detect_in_points,
    get_clean_boxes,
    get_rooms,
    make_rotation,
    transform_boxes,
    translate_boxes,
)
from support.surfaces import sample_cuboid_room

PREPROCESSING = PreprocessingConfig(points=1024, voxel_mm=30)
for_each_scan_kind = pytest.mark.parametrize(
    "kind", ["level", "tiled", "sloped", "tilted", "mirrored", "storeys"]
)


@cache
def build_scan(kind):
    """Return the [N, 3] points of a scan that takes the preprocessing path `kind`."""
    xyz = sample_cuboid_room(np.random.default_rng(0))
    return {
        "level": lambda: xyz,
        "tiled": lambda: merge_room_scans(get_rooms()[:9]).scan.xyz,
        "sloped": lambda: xyz + np.outer(xyz[:, 0], (0, 0, 0.2)),
        "tilted": lambda: get_rooms()[0].scan.xyz @ make_rotation("x", 20),
        "mirrored": lambda: np.r_[xyz, xyz[::20] * (1, 1, -1)],
        "storeys": lambda: np.r_[xyz, np.add(xyz, (0, 0, 3))],
    }[kind]()


def preprocess_points(xyz, kind, **arguments):
    """Preprocess `xyz` in its estimated frame, and check that it takes the path `kind`."""
    options = ReadingOptions() if kind == "tilted" else ReadingOptions(unit="m", up="z")
    frame, _ = resolve_frame(Scan(xyz), options)
    cloud = preprocess_scan(xyz, frame, PREPROCESSING, **arguments)
    assert bool(cloud.tiles) == (kind in ("tiled", "storeys"))
    assert bool(frame.pose) == (kind == "tilted")
    assert cloud.ground or kind != "sloped"
    return cloud


@for_each_scan_kind
def test_preprocess_scan_is_bit_identical_under_permutation(kind):
    xyz = build_scan(kind)
    expected = asdict(preprocess_points(xyz, kind))
    for permuted_xyz in (np.random.default_rng(0).permutation(xyz), xyz[np.argsort(xyz[:, 2])]):
        np.testing.assert_equal(asdict(preprocess_points(permuted_xyz, kind)), expected)


@for_each_scan_kind
def test_preprocess_scan_gives_first_points_independent_of_pool_factor(kind):
    cloud, pooled_cloud = (
        preprocess_points(build_scan(kind), kind, pool_factor=pool_factor) for pool_factor in (1, 3)
    )
    assert len(pooled_cloud.points) == 3 * PREPROCESSING.points
    for network_input, pool in zip(cloud.network_inputs, pooled_cloud.network_inputs, strict=True):
        np.testing.assert_array_equal(network_input.origin, pool.origin)
        np.testing.assert_array_equal(network_input.points, pool.points[: PREPROCESSING.points])


@pytest.mark.parametrize("storey_count", [1, 2])
def test_preprocess_scan_fills_input_when_many_points_are_below_the_floor(storey_count):
    room_xyz = build_scan("level")
    reflections = room_xyz[room_xyz[:, 2] > 0.15][::2] * (1, 1, -1)
    xyz = np.concatenate(
        [
            reflections,
            *(
                room_xyz + np.array([0, 0, 3 * storey_index])
                for storey_index in range(storey_count)
            ),
        ]
    )
    cloud, pooled_cloud = (
        preprocess_scan(xyz, Frame(), PREPROCESSING, factor) for factor in (1, 3)
    )
    for network_input, pool in zip(cloud.network_inputs, pooled_cloud.network_inputs, strict=True):
        np.testing.assert_array_equal(network_input.points, pool.points[: PREPROCESSING.points])


@pytest.mark.parametrize("degrees", [30, 45, 90, 180])
def test_detection_gives_same_boxes_under_a_turn_about_the_vertical(degrees):
    rotation = make_rotation("z", degrees)
    for room, expected_boxes in zip(get_rooms()[:10], get_clean_boxes(), strict=False):
        boxes = detect_in_points(room.scan.xyz @ rotation.T).boxes
        assert_same_boxes(transform_boxes(boxes, rotation.T), expected_boxes)


@pytest.mark.parametrize("offset", [(0.013, -7.7, 0.4), (512_345.6, 5_412_345.7, 310.8)])
def test_detection_gives_same_boxes_under_translation(offset):
    for room, expected_boxes in zip(get_rooms()[:10], get_clean_boxes(), strict=False):
        boxes = detect_in_points(room.scan.xyz + offset).boxes
        assert_same_boxes(translate_boxes(boxes, lambda _: np.negative(offset)), expected_boxes)


@pytest.mark.parametrize("kind", ["tiled", "sloped"])
def test_detection_gives_same_boxes_under_a_turn_and_translation_of_a_large_or_sloped_scan(kind):
    xyz = build_scan("tiled") if kind == "tiled" else get_rooms()[0].scan.xyz
    xyz = xyz + np.outer(xyz[:, 0], (0, 0, 0.2 * (kind == "sloped")))
    rotation, offset = make_rotation("z", 113), np.array([31.7, -250.2, 4.4])
    expected_boxes = detect_in_points(xyz, unit="m", up="z").boxes
    boxes = detect_in_points(xyz @ rotation.T + offset, unit="m", up="z").boxes
    assert expected_boxes
    assert_same_boxes(
        transform_boxes(translate_boxes(boxes, lambda _: -offset), rotation.T), expected_boxes
    )


def test_detection_keeps_accuracy_under_two_millimetres_of_noise():
    rng = np.random.default_rng(0)
    box_lists = [detect_in_points(rng.normal(room.scan.xyz, 0.002)).boxes for room in get_rooms()]
    assert compute_relative_f1(box_lists) > 0.95
