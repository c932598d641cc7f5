"""Scans with no volume or with extreme coordinates pass through the whole pipeline."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_scan
from support.rooms import (
    count_matches,
    detect_in_points,
    get_engine,
    get_rooms,
    make_rotation,
    translate_boxes,
)

pytestmark = pytest.mark.filterwarnings("error")

CUBE_XYZ = np.random.default_rng(0).uniform(0, 3, (4000, 3))
OBLIQUE_ROTATION = make_rotation("xyz", (25, 40, 10))
SCANS_BY_NAME = {
    "one-point": CUBE_XYZ[:1],
    "origin": np.zeros((1, 3)),
    "two-points": CUBE_XYZ[:2],
    "three-points": CUBE_XYZ[:3],
    "all-equal": np.full((4000, 3), 1.5),
    "mostly-equal": np.r_[np.full((4000, 3), 1.5), CUBE_XYZ[:200]],
    "horizontal-line": CUBE_XYZ * (1, 0, 0),
    "vertical-line": CUBE_XYZ * (0, 0, 1),
    "oblique-line": CUBE_XYZ * (1, 0, 0) @ OBLIQUE_ROTATION,
    "long-line": CUBE_XYZ * (30, 0, 0),
    "horizontal-plane": CUBE_XYZ * (1, 1, 0),
    "vertical-plane": CUBE_XYZ * (1, 0, 1),
    "oblique-plane": CUBE_XYZ * (1, 1, 0) @ OBLIQUE_ROTATION,
    "clusters-apart-in-x": np.r_[CUBE_XYZ, np.add(CUBE_XYZ, (1e6, 0, 0))],
    "clusters-apart-in-z": np.r_[CUBE_XYZ, np.add(CUBE_XYZ, (0, 0, 1e6))],
    "planes-apart": np.r_[CUBE_XYZ * (1, 1, 0), CUBE_XYZ * (1, 1, 0) + 1e6],
    "offset-1e11": CUBE_XYZ + 1e11,
    "extent-1e11": (CUBE_XYZ - 1.5) * 1e11,
    "plane-of-1e11": CUBE_XYZ * (1e11, 1e11, 0),
    "one-point-at-1e11": np.r_[CUBE_XYZ, [[1e11, -1e11, 1e11]]],
    "extent-1e-30": CUBE_XYZ * 1e-30,
    "plane-of-1e-200": CUBE_XYZ * (1e-200, 1e-200, 0),
}
# In these, the network sees a cube of uniform noise, in which it may report objects.
NOISE_SCAN_NAMES = (
    "clusters-apart-in-x",
    "clusters-apart-in-z",
    "offset-1e11",
    "one-point-at-1e11",
)
for_each_scan = pytest.mark.parametrize("name", SCANS_BY_NAME)


@pytest.fixture(scope="module", autouse=True)
def load_engine():
    get_engine()


def assert_plausible_boxes(boxes, name):
    assert name in NOISE_SCAN_NAMES or boxes == []
    for box in boxes:
        assert KDTree(SCANS_BY_NAME[name]).query(box.center)[0] < 1


@for_each_scan
def test_detection_accepts_degenerate_scan_in_a_declared_frame(name):
    assert_plausible_boxes(detect_in_points(SCANS_BY_NAME[name], unit="m", up="z").boxes, name)


@for_each_scan
def test_detection_accepts_degenerate_scan_unless_its_frame_is_ambiguous(name):
    try:
        boxes = detect_in_points(SCANS_BY_NAME[name]).boxes
    except BadInputError as error:
        assert "plane" in name, error  # any other scan has no structure to estimate from
        assert error.code == ErrorCode.AMBIGUOUS_FRAME
    else:
        assert_plausible_boxes(boxes, name)


@pytest.mark.parametrize("offset", [0, 5e6])
def test_detection_finds_the_objects_of_a_room_with_a_point_1e11_metres_away(offset):
    room_xyz = get_rooms()[0].scan.xyz + offset
    expected_boxes = detect_in_points(get_rooms()[0].scan.xyz).boxes
    boxes = detect_in_points(np.r_[room_xyz, [[1e11 - offset] * 3]]).boxes
    boxes = translate_boxes(boxes, lambda _: -offset)
    assert count_matches(boxes, expected_boxes, min_iou=0.7) == len(expected_boxes) > 0


@for_each_scan
@pytest.mark.parametrize("sweep_range", [None, 80.0])
def test_preprocess_scan_gives_finite_nonempty_inputs_for_degenerate_scan(name, sweep_range):
    preprocessing = PreprocessingConfig(points=1024, voxel_mm=30, range=sweep_range)
    cloud = preprocess_scan(SCANS_BY_NAME[name], Frame(), preprocessing)
    for network_input in cloud.network_inputs:
        assert len(network_input.points)
        assert np.isfinite(network_input.points).all()
        assert np.isfinite([*network_input.origin, network_input.heading]).all()
