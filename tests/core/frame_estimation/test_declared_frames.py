"""A declared `unit`, `up` or `pose` is obeyed, in each of its forms."""

import json

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.spatial.transform import Rotation

from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.frames import resolve_frame
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.types import Scan
from support.rooms import (
    assert_same_boxes,
    detect_in_points,
    get_clean_boxes,
    get_frame,
    get_rooms,
    make_rotation,
    transform_boxes,
)

ROTATION = make_rotation("xyz", (-110, 5, 40))  # world from an optical frame
QUATERNION = Rotation.from_matrix(ROTATION).as_quat().tolist()  # x, y, z, w
QUATERNION_OBJECT = dict(sorted(zip("xyzw", QUATERNION, strict=True)))  # w is first


@pytest.mark.parametrize(
    ("options", "scale", "expected_frame", "expected_estimated", "warned_option"),
    [
        ({"unit": "m"}, 1000, Frame(), ("up",), "unit"),
        ({"unit": "mm"}, 1, Frame("mm"), ("up",), "unit"),
        ({"up": "y"}, 1, Frame(up="y"), ("unit",), "up"),
        ({"unit": "mm", "up": "z"}, 1000, Frame("mm"), (), None),
        ({"unit": "auto", "up": "auto"}, 1000, Frame("mm"), ("unit", "up"), None),
    ],
)
def test_resolve_frame_obeys_options_and_warns_if_they_contradict_the_scan(
    options, scale, expected_frame, expected_estimated, warned_option
):
    scan = Scan(get_rooms()[0].scan.xyz * scale)
    frame, warnings = resolve_frame(scan, ReadingOptions(**options))
    assert (frame, frame.estimated) == (expected_frame, expected_estimated)
    assert [warning.option for warning in warnings] == [warned_option] * bool(warned_option)


@pytest.mark.parametrize("options", [{"up": "z"}, {"pose": np.eye(3).tolist()}], ids=["up", "pose"])
def test_detection_does_not_level_a_declared_up_axis_or_pose(options):
    detections = detect_in_points(get_rooms()[0].scan.xyz @ make_rotation("x", 25), **options)
    np.testing.assert_array_equal(get_frame(detections).get_gravity_alignment(), np.eye(3))
    assert "pose" not in detections.estimated
    (warning,) = detections.warnings
    assert "tilted by" in warning


@pytest.mark.parametrize(
    "pose",
    [
        QUATERNION,
        [-value for value in QUATERNION],
        ",".join(map(str, QUATERNION)),
        " ".join(f"{value:.6f}" for value in QUATERNION),
        [1.01 * value for value in QUATERNION],
        [3, -2, 1.5, *QUATERNION],
        QUATERNION_OBJECT,
        json.dumps(QUATERNION_OBJECT),
    ],
    ids=["list", "negated", "commas", "spaces", "unnormalised", "translation", "object", "json"],
)
def test_pose_accepts_each_quaternion_form(pose):
    np.testing.assert_allclose(
        np.array(ReadingOptions(pose=pose).pose)[:3, :3], ROTATION, atol=1e-5
    )


@pytest.mark.parametrize(
    ("pose", "expected_message"),
    [
        ([0, 0, 0, 0], "has norm 0"),
        ([*QUATERNION, 3, -2, 1.5], "has norm"),
        ([0, 0, 0, 0, 1], "got 5 numbers"),
        ([0, 0, 0, "nan"], "finite"),
        ({"x": 0, "y": 0, "z": 1}, "keys x, y, z and w"),
        ('{"x": 0', "pose"),
    ],
)
def test_pose_rejects_an_invalid_quaternion(pose, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        ReadingOptions(pose=pose)


@pytest.mark.parametrize(
    ("world_up", "options"), [("z", {}), ("z", {"up": "z"}), ("y", {"up": "y"}), ("y", {})]
)
def test_detection_with_a_quaternion_takes_up_as_the_axis_of_the_world(world_up, options):
    world_from_scan = Frame(up=world_up).get_gravity_alignment().T @ ROTATION
    quaternion = Rotation.from_matrix(world_from_scan).as_quat().tolist()
    detections = detect_in_points(get_rooms()[0].scan.xyz @ ROTATION, pose=quaternion, **options)
    assert (detections.up, detections.warnings) == (world_up, [])
    assert detections.boxes
    assert_same_boxes(transform_boxes(detections.boxes, ROTATION), get_clean_boxes()[0])


def test_detection_rejects_the_up_axis_of_the_sensor_beside_its_pose():
    for room in get_rooms():
        with pytest.raises(BadInputError, match=r"`pose`.*conflicts with up=-y") as error_info:
            detect_in_points(room.scan.xyz @ ROTATION, pose=QUATERNION, up="-y")
        assert error_info.value.code == ErrorCode.AMBIGUOUS_FRAME
