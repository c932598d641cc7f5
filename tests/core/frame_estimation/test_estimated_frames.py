"""The unit, up axis and tilt of a scan that declares none of them."""

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.frame_estimation import estimate
from coteach3d.core.geometry.frames import METRES_PER_UNIT, Frame
from coteach3d.core.io.frames import resolve_frame
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.types import Scan
from coteach3d.core.simulation import streets
from support.rooms import (
    assert_same_boxes,
    compute_relative_f1,
    detect_in_points,
    get_clean_boxes,
    get_frame,
    get_rooms,
    make_rotation,
    measure_degrees,
    transform_boxes,
)
from support.surfaces import (
    sample_cuboid,
    sample_cuboid_room,
    sample_rectangle,
    sample_symmetric_room,
)


def estimate_frame(xyz, **options):
    frame, warnings = resolve_frame(Scan(xyz), ReadingOptions(**options))
    assert warnings == []
    return frame


def test_plain_rooms_are_read_as_metres_with_z_up():
    for room in get_rooms():
        detections = detect_in_points(room.scan.xyz)
        assert (get_frame(detections), detections.warnings) == (Frame(), [])
        assert detections.estimated == ["unit", "up"]


def test_street_sweeps_are_read_as_metres_with_z_up():
    sweeps = [streets.simulate_sweep(streets.CLASSES, 0, index) for index in range(4)]
    assert [estimate_frame(sweep.xyz) for sweep in sweeps] == [Frame()] * 4


@pytest.mark.parametrize(
    "frame",
    [Frame("mm"), Frame("cm"), Frame("in"), Frame("ft"), Frame(up="y"), Frame("mm", "-y")],
    ids=lambda frame: f"{frame.unit}-{frame.up}",
)
def test_detection_reads_an_undeclared_frame_or_rejects_it_by_name(frame):
    scan_from_canonical = np.linalg.inv(frame.get_canonical_transform())
    rejected_count = 0
    for room, expected_boxes in zip(get_rooms(), get_clean_boxes(), strict=True):
        try:
            detections = detect_in_points(room.scan.xyz @ scan_from_canonical.T)
        except BadInputError as error:
            assert error.code == ErrorCode.AMBIGUOUS_FRAME
            assert error.cause.startswith(("`unit`", "`up`"))
            rejected_count += 1
            continue
        assert get_frame(detections) == frame, room.name
        boxes = transform_boxes(detections.boxes, frame.get_canonical_transform(), frame)
        assert_same_boxes(boxes, expected_boxes)
    assert rejected_count <= len(get_rooms()) // 4


@pytest.mark.parametrize("degrees", [10, 20, 30])
def test_detection_levels_a_pitched_sensor(degrees):
    rotation = make_rotation("x", degrees)
    box_lists = []
    for room in get_rooms():
        detections = detect_in_points(room.scan.xyz @ rotation.T)
        assert detections.estimated == ["unit", "up", "pose"]
        assert all(box.rotation for box in detections.boxes)
        box_lists.append(transform_boxes(detections.boxes, rotation.T))
    assert compute_relative_f1(box_lists) > 0.92


@pytest.mark.parametrize("seed", range(8))
def test_estimated_pose_gives_gravity_for_a_tilt_in_any_direction(seed):
    rng = np.random.default_rng(seed)
    rotation = make_rotation("zxz", rng.uniform((0, 4, 0), (360, 40, 360)))
    frame = estimate_frame(sample_cuboid_room(rng) @ rotation.T)
    assert (frame.unit, frame.up) == ("m", "z")
    assert measure_degrees(frame.get_gravity_alignment()[2], rotation[:, 2]) < 0.5


def test_camera_frame_in_millimetres_is_read_with_its_unit_and_up_axis():
    frame = Frame("mm", "-y")
    xyz = sample_cuboid_room(np.random.default_rng(0)) - (3, 0.5, 1.2)
    assert estimate_frame(xyz @ np.linalg.inv(frame.get_canonical_transform()).T) == frame


@pytest.mark.parametrize("seed", range(3))
def test_downward_camera_is_read_with_z_up_and_no_warning(seed):
    """A loaded pallet fills most of the view of a camera that is 2.7 m above the floor."""
    rng = np.random.default_rng(seed)
    floor_xyz = sample_rectangle(rng, (-1.1, -0.65, -2.7), (1.1, 0.65, -2.7), 2000)
    xyz = np.r_[
        floor_xyz[np.abs(floor_xyz[:, 0]) > 0.95],
        sample_rectangle(rng, (-0.6, -0.4, -1.6), (0.6, 0.4, -1.6), 4000),
        sample_cuboid(rng, (-0.5, -0.3, -1.6), (0, 0.2, -1.42), 4000),
    ]
    assert estimate_frame(xyz) == Frame()
    assert estimate_frame(xyz, unit="m", up="z") == Frame()


@pytest.mark.parametrize(("width", "warned_options"), [(3, []), (3000, ["unit"])])
def test_scan_without_planes_takes_metres_with_z_up(width, warned_options):
    scan = Scan(np.random.default_rng(0).uniform(0, width, (5000, 3)))
    frame, warnings = resolve_frame(scan, ReadingOptions())
    assert frame == Frame()
    assert [warning.option for warning in warnings] == warned_options


def test_ambiguous_unit_is_rejected_by_name_until_it_is_declared(monkeypatch):
    """A stub classifier rules out metres, and scores inches and centimetres equally."""
    scores = np.array([0 if unit in ("in", "cm") else -50 for unit in METRES_PER_UNIT])
    monkeypatch.setattr(estimate, "compute_unit_log_prior", lambda *_: 0)
    monkeypatch.setattr(
        estimate, "compute_log_likelihoods", lambda features: np.zeros(features.shape[:2]) + scores
    )
    scan = Scan(60 * sample_cuboid_room(np.random.default_rng(0)), file_name="room.npy")
    with pytest.raises(BadInputError, match=r"room\.npy: `unit` is not given") as error_info:
        resolve_frame(scan, ReadingOptions())
    assert error_info.value.code == ErrorCode.AMBIGUOUS_FRAME
    assert "unit=in" in error_info.value.cause and "unit=cm" in error_info.value.cause
    assert estimate_frame(scan.xyz, unit="cm") == Frame("cm")


def test_ambiguous_up_axis_is_rejected_by_name_until_it_is_declared():
    xyz = sample_symmetric_room(np.random.default_rng(0)) @ Frame(up="y").get_gravity_alignment()
    with pytest.raises(BadInputError, match="`up` is not given") as error_info:
        estimate_frame(xyz)
    assert error_info.value.code == ErrorCode.AMBIGUOUS_FRAME
    assert "up=y" in error_info.value.cause and "up=-y" in error_info.value.cause
    assert estimate_frame(xyz, up="y") == Frame(up="y")


@pytest.mark.parametrize(("width", "warning_count"), [(3, 0), (3000, 1)])
def test_scan_without_planes_gets_a_warning_if_it_is_huge(width, warning_count):
    warnings = detect_in_points(np.random.default_rng(0).uniform(0, width, (5000, 3))).warnings
    assert sum("check `unit`" in warning for warning in warnings) == warning_count
