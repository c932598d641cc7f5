"""Units, up axes and poses: given as options, read from the file, or incorrect."""

import json

import numpy as np
import pytest

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry import rotations
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset, write_dataset
from coteach3d.core.io.frames import resolve_frame
from coteach3d.core.io.labels.schema import LabelFile, boxes_to_array
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.simulation.scanner import simulate_scans
from support.models import load_starter_model

ENGINE = Engine(load_starter_model())
ROOMS = list(simulate_scans(14, 0, ENGINE.class_names))
ROOM_XYZ = ROOMS[0].scan.xyz


def detect_in_points(xyz, **options):
    return detect_objects(ENGINE, Scan(xyz), ScanOptions(**options))


def sample_rotation(seed):
    return rotations.quaternion_to_matrix(*np.random.default_rng(seed).normal(size=4))


def measure_warning_rate(expected_text, transform_points):
    """Return the fraction of ROOMS whose transformed points get a warning with `expected_text`.

    They are declared as metres with z up, which must be obeyed.
    """
    options = ScanOptions(unit="m", up="z")
    results = [resolve_frame(Scan(transform_points(room.scan.xyz)), options) for room in ROOMS]
    assert {frame for frame, _ in results} == {Frame()}
    return np.mean(
        [any(expected_text in warning.message for warning in warnings) for _, warnings in results]
    )


@pytest.mark.parametrize(
    "rotation", [*map(sample_rotation, range(20)), rotations.make_axis_rotation(1, np.pi / 2)]
)
def test_euler_angles_round_trip(rotation):
    xyz_angles = rotations.matrix_to_xyz_angles(rotation)
    zyx_angles = rotations.matrix_to_zyx_angles(rotation)
    np.testing.assert_allclose(rotations.xyz_angles_to_matrix(*xyz_angles), rotation, atol=1e-9)
    np.testing.assert_allclose(rotations.zyx_angles_to_matrix(*zyx_angles), rotation, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_detection_with_pose_returns_same_boxes_in_scan_frame(seed):
    rotation = sample_rotation(seed)
    translation = np.array([3, -2, 1.5])
    pose = np.vstack([np.c_[rotation, translation], [0, 0, 0, 1]])
    tilted_xyz = (ROOM_XYZ - translation) @ rotation
    upright_result = detect_in_points(ROOM_XYZ)
    tilted_result = detect_in_points(tilted_xyz, pose=json.dumps(pose.tolist()))
    assert upright_result.boxes and not tilted_result.warnings
    for box, expected in zip(tilted_result.boxes, upright_result.boxes, strict=True):
        np.testing.assert_allclose(rotation @ box.center + translation, expected.center, atol=1e-3)
        np.testing.assert_allclose(
            rotation @ box.rotation, rotations.make_axis_rotation(2, expected.yaw), atol=1e-3
        )
    # The result is a valid label file, and yields the same training boxes as the upright scan.
    labels = LabelFile.model_validate_json(tilted_result.model_dump_json())
    samples = [
        LabelledScan(
            "", Scan(tilted_xyz), labels.boxes, resolve_frame(Scan(tilted_xyz), labels)[0]
        ),
        LabelledScan("", Scan(ROOM_XYZ), upright_result.boxes),
    ]
    scenes = load_scenes(samples, ENGINE.class_names, ENGINE.model.preprocessing, False)[0].scenes
    np.testing.assert_allclose(*(scene.boxes[:, :6] for scene in scenes), atol=1e-3)
    np.testing.assert_allclose(*(np.exp(1j * scene.boxes[:, 6]) for scene in scenes), atol=1e-3)


def test_detection_with_yaw_only_pose_returns_yaw_in_scan_frame():
    rotation = rotations.make_axis_rotation(2, 1)
    yaws = boxes_to_array(detect_in_points(ROOM_XYZ @ rotation, pose=rotation.tolist()).boxes)[:, 6]
    expected_yaws = boxes_to_array(detect_in_points(ROOM_XYZ).boxes)[:, 6] - 1
    np.testing.assert_allclose(yaws, expected_yaws, atol=1e-3)


def test_load_scenes_rejects_tilted_boxes_without_pose():
    rotation = rotations.make_axis_rotation(0, 0.5)
    boxes = [
        box.model_copy(
            update={
                "center": box.center @ rotation,
                "rotation": (rotation.T @ box.get_axes(Frame())).tolist(),
            }
        )
        for box in ROOMS[0].boxes
    ]
    with pytest.raises(BadInputError, match=r"tilted.*`pose`"):
        samples = [LabelledScan("", Scan(ROOM_XYZ @ rotation), boxes)]
        load_scenes(samples, [boxes[0].label], ENGINE.model.preprocessing)


def test_detection_uses_file_unit_unless_overridden():
    scan = Scan(ROOM_XYZ * 1000, unit="mm")
    result = detect_objects(ENGINE, scan)
    expected_box_count = len(detect_in_points(ROOM_XYZ).boxes)
    assert (result.unit, len(result.boxes), result.warnings) == ("mm", expected_box_count, [])
    overridden_result = detect_objects(ENGINE, scan, ScanOptions(unit="cm"))
    assert "declares the unit mm" in overridden_result.warnings[0]


def test_frame_check_accepts_upright_rooms_in_metres():
    assert measure_warning_rate("check", lambda xyz: xyz) == 0


@pytest.mark.parametrize(
    ("unit", "scale"),
    [("mm", 1000), ("cm", 100), pytest.param("ft", 1 / 0.3048, marks=pytest.mark.slow)],
)
def test_frame_check_suggests_correct_unit_for_wrong_declared_unit(unit, scale):
    min_rate = 0.85 if unit == "ft" else 1
    assert measure_warning_rate(f"unit={unit}", lambda xyz: xyz * scale) >= min_rate


@pytest.mark.parametrize("up", ["x", "y", "-y"])
def test_frame_check_warns_about_wrong_declared_up_axis(up):
    rotation = Frame(up=up).get_gravity_alignment()
    assert measure_warning_rate("check `up`", lambda xyz: xyz @ rotation) > 0.9


def test_load_scenes_warns_about_wrong_declared_up_axis(tmp_path):
    rotation = Frame(up="y").get_gravity_alignment()
    samples = [
        LabelledScan(
            room.name,
            Scan(room.scan.xyz @ rotation),
            [box.model_copy(update={"center": tuple(box.center @ rotation)}) for box in room.boxes],
        )
        for room in ROOMS
    ]
    with open_dataset(write_dataset(tmp_path / "dataset", samples)) as members:  # declares up=z
        scans = read_dataset(members)
        _, summary = load_scenes(scans, ENGINE.class_names, ENGINE.model.preprocessing, False)
    assert any("check `up`" in warning for warning in summary.warnings)
