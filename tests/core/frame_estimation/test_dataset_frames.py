"""The frames of a dataset's scans: their vote, and the training scenes that result."""

import json

import numpy as np
import pytest

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.frame_estimation.estimate import FrameEstimate
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.archives import write_files
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.io.frames import vote_on_frame
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from support.rooms import get_rooms, make_rotation, transform_boxes
from support.surfaces import sample_cuboid_room, sample_symmetric_room

PREPROCESSING = PreprocessingConfig(points=4096, voxel_mm=30)
MILLIMETRES_Y_UP = np.linalg.inv(Frame("mm", "y").get_canonical_transform())
CRATE_BOX = Box(label="crate", center=(1.3, 1, 0.275), size=(2, 1.4, 0.55), yaw=0)
AMBIGUOUS_ESTIMATE = FrameEstimate(Frame(), [], BadInputError("ambiguous"))


def make_estimate(unit="m", up="z", estimated=("unit", "up")):
    return FrameEstimate(Frame(unit, up, estimated=estimated), [])


def read_transformed_dataset(directory, samples, transforms, **label_options):
    """Write `samples`, each mapped by its [3, 3] entry of `transforms`, and read them back."""
    files = {}
    for index, (sample, transform) in enumerate(zip(samples, transforms, strict=True)):
        boxes = [box.model_dump() for box in transform_boxes(sample.boxes, transform)]
        files[f"{index}.npy"] = encode_npy(sample.scan.xyz @ transform.T)
        files[f"{index}.json"] = json.dumps({"boxes": boxes, **label_options}).encode()
    with open_dataset(write_files(directory / "dataset", files.items())) as members:
        return list(read_dataset(members))


def build_scenes(samples):
    class_names = sorted({box.label for sample in samples for box in sample.boxes})
    return load_scenes(samples, class_names, PREPROCESSING)[0].scenes


@pytest.mark.parametrize(
    ("estimates", "expected"),
    [
        ([make_estimate("mm", "y")] * 2 + [make_estimate()], Frame("mm", "y")),
        ([make_estimate("mm"), make_estimate("mm", "y"), make_estimate(up="y")], Frame("mm", "y")),
        ([make_estimate("ft", "y"), make_estimate()], Frame()),
        ([make_estimate("mm", "y", ("up",))] * 2 + [make_estimate()], Frame(up="y")),
        ([make_estimate("in")] * 2 + [AMBIGUOUS_ESTIMATE], Frame("in")),
        ([make_estimate("in"), AMBIGUOUS_ESTIMATE], None),
        ([], None),
    ],
    ids=["majority", "per-option", "tie", "declared", "one-ambiguous", "half-ambiguous", "empty"],
)
def test_vote_on_frame_returns_most_common_estimates(estimates, expected):
    assert vote_on_frame(estimates) == expected


def test_dataset_gives_its_common_frame_to_a_scan_without_planes(tmp_path):
    noise = LabelledScan("", Scan(np.random.default_rng(0).uniform(0, 3, (3000, 3))), [])
    samples = read_transformed_dataset(tmp_path, [noise, *get_rooms()[:4]], [MILLIMETRES_Y_UP] * 5)
    assert [sample.frame for sample in samples] == [Frame("mm", "y")] * 5


def test_dataset_gives_its_common_frame_to_a_scan_that_alone_is_ambiguous(tmp_path):
    symmetric_room = LabelledScan("", Scan(sample_symmetric_room(np.random.default_rng(0))), [])
    with pytest.raises(BadInputError, match=r"0\.npy: `up` is not given") as error_info:
        read_transformed_dataset(tmp_path / "alone", [symmetric_room], [MILLIMETRES_Y_UP])
    assert error_info.value.code == ErrorCode.AMBIGUOUS_FRAME
    rooms = [symmetric_room, *get_rooms()[:4]]
    samples = read_transformed_dataset(tmp_path, rooms, [MILLIMETRES_Y_UP] * 5)
    assert [sample.frame for sample in samples] == [Frame("mm", "y")] * 5


@pytest.mark.parametrize(
    ("transform", "label_options"),
    [
        (1000 * np.eye(3), {}),
        (MILLIMETRES_Y_UP, {}),
        (make_rotation("x", 25), {"pose": make_rotation("x", -25).tolist()}),
    ],
    ids=["mm", "mm-y", "declared-tilt"],
)
def test_training_scenes_equal_those_of_the_plain_dataset(tmp_path, transform, label_options):
    rooms = get_rooms()[:5]
    samples = read_transformed_dataset(tmp_path, rooms, [transform] * 5, **label_options)
    for scene, expected in zip(build_scenes(samples), build_scenes(rooms), strict=True):
        np.testing.assert_allclose(scene.cloud.points, expected.cloud.points, atol=1e-4)
        np.testing.assert_array_equal(scene.labels, expected.labels)
        np.testing.assert_allclose(scene.boxes[:, :6], expected.boxes[:, :6], atol=1e-4)
        yaw_errors = scene.boxes[:, 6] - expected.boxes[:, 6]
        np.testing.assert_allclose(np.exp(1j * yaw_errors), 1, atol=1e-4)


def test_training_scenes_are_levelled_when_each_scan_has_its_own_undeclared_tilt(tmp_path):
    rng = np.random.default_rng(0)
    rooms = [LabelledScan("", Scan(sample_cuboid_room(rng)), [CRATE_BOX]) for _ in range(4)]
    rotations = make_rotation("xy", [(0, 0), (8, 0), (0, -27), (-15, 15)])
    samples = read_transformed_dataset(tmp_path, rooms, rotations)
    assert [bool(sample.frame.pose) for sample in samples] == [False, True, True, True]
    for scene, expected in zip(build_scenes(samples), build_scenes(rooms), strict=True):
        np.testing.assert_allclose(scene.boxes[:, :6], expected.boxes[:, :6], atol=0.02)
        assert np.exp(1j * (scene.boxes[0, 6] - expected.boxes[0, 6])) == pytest.approx(1, abs=0.02)
        quantiles = (
            np.quantile(cloud.points, (0.02, 0.5, 0.98), axis=0)
            for cloud in (scene.cloud, expected.cloud)
        )
        np.testing.assert_allclose(*quantiles, atol=0.1)
