"""KITTI's object and tracking layouts, OpenPCDet's custom layout, and the KITTI export."""

import io
import json
import math
from itertools import product

import numpy as np
import pytest
from PIL import Image

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.projection import project_boxes_to_2d
from coteach3d.core.io.archives import open_zip_members
from coteach3d.core.io.datasets import kitti
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset, write_dataset
from coteach3d.core.io.labels.schema import Box, boxes_to_array, get_class_key
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.io.types import LabelledScan, Scan
from support.files import make_pcd_bytes, make_zip_bytes

AZIMUTHS = np.radians(np.arange(360) + 0.5)
RING_XYZ = np.c_[10 * np.cos(AZIMUTHS), 10 * np.sin(AZIMUTHS), np.full(360, -1.0)]
RING_BIN = np.c_[RING_XYZ, np.zeros(360)].astype("<f4").tobytes()
FRUSTUM_POINT_COUNT = 86  # the frustum spans ±43.46°
CALIBRATION = kitti.format_calibration_file()
TRACKING_CALIBRATION = CALIBRATION.replace("R0_rect:", "R_rect").replace("_to_cam:", "_cam")
CAR = Box(label="Car", center=(12, 0, -0.95), size=(4, 1.8, 1.5), yaw=0.2)
SECOND_CAR = CAR.model_copy(update={"center": (9, 4, -0.95)})
BENCH = [1, 0.5, 0.4, 1.8, 0.7, 0.8, 0.4]
DONT_CARE_LINE = "DontCare -1 -1 -10 500 170 590 190 -1 -1 -1 -1000 -1000 -1000 -10\n"


def read_samples(files, **options):
    with open_zip_members(io.BytesIO(make_zip_bytes(files)), "d.zip") as members:
        return list(read_dataset(members, DatasetOptions(**options)))


def read_directory(directory):
    with open_dataset(directory) as members:
        return list(read_dataset(members))


def format_labels(boxes, xyxy=None):
    """Format `boxes` with the constant 2D box `xyxy`, or else with their projections."""
    projection = kitti.PROJECTION[:, :3] @ kitti.CAMERA_FROM_SCAN
    boxes_2d = project_boxes_to_2d(boxes_to_array(boxes), projection, kitti.IMAGE_SIZE)
    infos = [kitti.KittiDifficultyInfo(xyxy=xyxy or box_2d) for box_2d in boxes_2d]
    return kitti.format_label_file(boxes, infos)


def make_object_files(*label_texts, root=""):
    files = {}
    for frame_index, label_text in enumerate(label_texts):
        files[f"{root}velodyne/{frame_index:06}.bin"] = RING_BIN
        files[f"{root}label_2/{frame_index:06}.txt"] = label_text
        files[f"{root}calib/{frame_index:06}.txt"] = CALIBRATION
    return files


def make_tracking_files(label_text, frame_count=1, root=""):
    return {
        f"{root}label_02/0001.txt": label_text,
        f"{root}calib/0001.txt": TRACKING_CALIBRATION,
        **{f"{root}velodyne/0001/{index:06}.bin": RING_BIN for index in range(frame_count)},
    }


def make_openpcdet_files(label_text):
    return {
        "points/0.npy": encode_npy(RING_XYZ),
        "labels/0.txt": label_text,
        "ImageSets/train.txt": "0\n",
    }


def get_point_counts(samples):
    return [len(sample.scan.xyz) for sample in samples]


@pytest.mark.parametrize(
    ("xyxy", "expected_count"), [(None, FRUSTUM_POINT_COUNT), ((0, 0, 0, 0), 360)]
)
def test_frames_without_objects_are_cropped_like_siblings(xyxy, expected_count):
    files = make_object_files("", DONT_CARE_LINE, format_labels([CAR], xyxy))
    assert get_point_counts(read_samples(files)) == [expected_count] * 3


@pytest.mark.parametrize("boxes", [[CAR], [CAR, SECOND_CAR]])
@pytest.mark.parametrize(
    "xyxy",
    [(0, 0, 50, 50), (0, 0, 100, 100), (0, 0, 1242, 375), (500, 10, 550, 60), (-1, -1, -1, -1)],
)
def test_placeholder_2d_boxes_do_not_crop(boxes, xyxy):
    samples = read_samples(make_object_files(format_labels(boxes, xyxy), ""))
    assert get_point_counts(samples) == [360, 360]


def test_object_behind_camera_prevents_crop():
    rear_car = CAR.model_copy(update={"center": (-12, 0, -0.95)})
    label_text = format_labels([CAR, SECOND_CAR]) + format_labels([rear_car], (5, 5, 90, 90))
    assert get_point_counts(read_samples(make_object_files(label_text))) == [360]


def test_truncated_object_beside_camera_is_cropped():
    near_car = CAR.model_copy(update={"center": (-0.1, 2, -0.95)})
    info = kitti.KittiDifficultyInfo(0.9, 0, (0, 200, 150, 375))
    files = make_object_files(kitti.format_label_file([near_car], [info]))
    assert get_point_counts(read_samples(files)) == [FRUSTUM_POINT_COUNT]


def test_real_frames_are_camera_labelled(real_data_directory):
    with open_dataset(real_data_directory / "kitti") as members:
        label_files, calibration_files = (
            [member for member in members if member.path.parent.name == directory_name]
            for directory_name in ("label_2", "calib")
        )
        frames = map(kitti.read_labels, label_files, calibration_files)
        assert [labels.labelled_region_planes is not None for labels in frames] == [True] * 10


@pytest.mark.parametrize("has_settings", [True, False])
def test_labelcloud_kitti_yaw_is_as_displayed(has_settings):
    files = {
        "pointclouds/a.pcd": make_pcd_bytes(RING_XYZ),
        "labels/a.txt": f"bench 0 0 0 0 0 0 0 0.8 0.7 1.8 -0.5 0 1 {math.pi / 2 - 0.4}\n",
        "calib/a.txt": CALIBRATION,
    }
    settings = {"labels/_classes.json": {"format": "kitti"}} if has_settings else {}
    (sample,) = read_samples(files | settings)
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BENCH])
    assert not sample.yaw_is_facing


def test_camera_labels_opened_in_labelcloud_keep_their_heading():
    settings = {"label_2/_classes.json": {"format": "kitti"}}
    (sample,) = read_samples(make_object_files(format_labels([CAR])) | settings)
    assert (sample.boxes[0].yaw, sample.yaw_is_facing) == (pytest.approx(0.2, abs=1e-5), True)


@pytest.mark.parametrize(
    "directory",
    ["testing/velodyne", "training/velodyne_reduced", "gt_database", "kitti_gt_database"],
)
def test_kitti_by_products_are_skipped_with_one_warning(directory):
    files = make_object_files(format_labels([CAR], (0, 0, 0, 0)), root="training/")
    files |= {f"{directory}/00000{index}.bin": RING_BIN[:160] for index in range(2)}
    files |= {"training/planes/000000.txt": "# Plane\nWidth 4\nHeight 1\n0 -1 0 1.7\n"}
    (sample,) = read_samples(files | {"ImageSets/train.txt": "000000\n"})
    assert (len(sample.scan.xyz), len(sample.boxes)) == (360, 1)
    (warning,) = sample.warnings
    assert warning.startswith(f"the scans in {directory} (2) are not read")


def test_labelled_test_split_and_lone_reduced_scans_are_read():
    label_text = format_labels([CAR])
    files = make_object_files(label_text, root="training/")
    files |= make_object_files(label_text, root="testing/")
    files["training/velodyne_reduced/000000.bin"] = files.pop("training/velodyne/000000.bin")
    assert [len(sample.boxes) for sample in read_samples(files)] == [1, 1]


def test_separately_extracted_downloads_are_matched():
    files = {
        f"data_object_{path.partition('/')[0]}/training/{path}": content
        for path, content in make_object_files(format_labels([CAR])).items()
    }
    (sample,) = read_samples(files | {"data_object_velodyne/testing/velodyne/0.bin": RING_BIN})
    np.testing.assert_allclose(boxes_to_array(sample.boxes), boxes_to_array([CAR]), atol=1e-5)


def test_tracking_reader_assigns_objects_to_frames():
    lines = [
        f"0 -1 {DONT_CARE_LINE}",
        f"1 0 {format_labels([CAR])}",
        f"1 1 {format_labels([SECOND_CAR])}",
        f"7 0 {format_labels([CAR])}",
    ]
    files = make_tracking_files("".join(lines), 3, "training/")
    samples = read_samples(files | {"testing/velodyne/0000/000000.bin": RING_BIN})
    assert [len(sample.boxes) for sample in samples] == [0, 2, 0]
    np.testing.assert_allclose(
        boxes_to_array(samples[1].boxes), boxes_to_array([CAR, SECOND_CAR]), atol=1e-5
    )
    assert get_point_counts(samples) == [FRUSTUM_POINT_COUNT] * 3
    assert all(sample.yaw_is_facing and sample.frame == Frame("m", "z") for sample in samples)
    warnings = " ".join(samples[0].warnings)
    assert "testing/velodyne/0000" in warnings and "no scan (1, from frame 7)" in warnings


def test_tracking_reader_names_missing_files_and_malformed_lines():
    files = make_tracking_files(f"0 0 {format_labels([CAR])}")
    for missing_path, message in (
        ("calib/0001.txt", "calib/0001.txt is missing"),
        ("velodyne/0001/000000.bin", "no scan in velodyne/0001"),
    ):
        with pytest.raises(BadInputError, match=message):
            read_samples({path: files[path] for path in files.keys() - {missing_path}})
    with pytest.raises(BadInputError, match=r"0001\.txt.*line 2: expected a frame number"):
        read_samples(make_tracking_files(f"\n{format_labels([CAR])}"))


@pytest.mark.parametrize("seed", range(5))
def test_openpcdet_reader_parses_random_boxes(seed):
    rng = np.random.default_rng(seed)
    boxes = np.c_[rng.uniform(-50, 50, (seed, 3)), rng.uniform(0.1, 3, (seed, 4))]
    labels = rng.choice(["Vehicle", "traffic cone", "7", "椅子"], seed).tolist()
    delimiter, number_format = rng.choice([" ", "\t", "  "]), rng.choice([".9f", ".9e"])
    lines = ["# format: [x y z dx dy dz heading_angle category_name]"] + [
        delimiter.join([*(format(value, number_format) for value in box), label])
        for box, label in zip(boxes, labels, strict=True)
    ]
    text = "\r\n".join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    (sample,) = read_samples(make_openpcdet_files(text))
    np.testing.assert_allclose(boxes_to_array(sample.boxes), boxes, atol=1e-7)
    assert [box.label for box in sample.boxes] == labels
    assert (sample.format, sample.frame) == ("openpcdet", Frame("m", "z"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0.5 0.4 1.8 0.7 0.8 bench", "line 1: expected `x y z dx dy dz heading class`"),
        ("1 0.5 0.4 1.8 0.7 0.8 0.4 2 3 bench", "line 1: expected `x y z"),
        ("1 0.5 0.4 1.8 0.7 0.8 90 bench", "line 1: .*not degrees"),
        ("\n1 0.5 0.4 0 0.7 0.8 0.4 bench", "line 2: .*size"),
        ("Car 0 0 0 0 0 0 0 1.5 1.8 4 0 1.7 12 0", "calib/0.txt is missing"),
    ],
)
def test_openpcdet_reader_names_malformed_line(line, message):
    with pytest.raises(BadInputError, match=message):
        read_samples(make_openpcdet_files(line))


def test_kitti_export_has_files_that_openpcdet_reads(tmp_path):
    centers = product((-60, 8, 60), (-9, 9), [-0.95])
    boxes = [CAR.model_copy(update={"center": center}) for center in centers]
    frames = [boxes, [CAR], [], [CAR], [CAR], boxes]
    samples = [
        LabelledScan(f"{index}", Scan(RING_XYZ), frame) for index, frame in enumerate(frames)
    ]
    directory = write_dataset(tmp_path, samples, "kitti")
    splits = {path.stem: path.read_text().split() for path in directory.glob("ImageSets/*")}
    assert splits == {"train": ["0", "1", "2", "3"], "val": ["4", "5"], "test": []}
    for stem, frame in enumerate(frames):
        lines = (directory / f"training/label_2/{stem}.txt").read_text().splitlines()
        rows = [line.split(" ") for line in lines]
        assert [row[0] for row in rows] == (["Car"] * len(frame) or ["DontCare"])
        for row in rows[: len(frame)]:  # the Easy level's conditions
            assert (len(row), row[1:3]) == (15, ["0", "0"]) and float(row[7]) - float(row[5]) > 40
    calibration_lines = (directory / "training/calib/0.txt").read_text().splitlines()
    intrinsics, extrinsics = (
        np.array(calibration_lines[index].split(" ")[1:], float).reshape(3, 4) for index in (2, 5)
    )
    with Image.open(directory / "training/image_2/0.png") as image:
        boxes_2d = project_boxes_to_2d(
            boxes_to_array(boxes[2:]), intrinsics[:, :3] @ extrinsics, image.size
        )
    assert (boxes_2d[:, 3] - boxes_2d[:, 1] > 40).all()  # a correct detection is not ignored
    reloaded_samples = read_directory(directory)
    assert get_point_counts(reloaded_samples) == [360] * 6
    assert [len(sample.boxes) for sample in reloaded_samples] == list(map(len, frames))
    assert not any(sample.warnings for sample in reloaded_samples)


@pytest.mark.parametrize("seed", range(5))
def test_kitti_round_trip_keeps_classes_distinct(seed, tmp_path):
    rng = np.random.default_rng(seed)
    class_names = ["x y", "x_y", "X  y", "x_y_2", "DontCare", "dontcare_2", "#1", "a/b", "5"]
    class_names += [f"{'n' * 98}{separator}n" for separator in " _/"]
    class_names += ["".join(rng.choice(list("aA_ #2\xa0\u2028"), 3)) + "z" for _ in range(20)]
    boxes = [Box(**CAR.model_dump() | {"label": name}) for name in rng.permutation(class_names)]
    directory = write_dataset(tmp_path, [LabelledScan("a", Scan(RING_XYZ), boxes)], "kitti")
    (sample,) = read_directory(directory)
    assert [get_class_key(box.label) for box in sample.boxes] == [
        get_class_key(box.label) for box in boxes
    ]


@pytest.mark.parametrize(
    ("label_format", "expected"),
    [
        ("coteach3d", ("mm", "-y")),
        ("labelcloud", ("m", "z")),
        ("sustechpoints", ("m", "z")),
        ("kitti", ("m", "z")),
    ],
)
def test_export_states_unit_and_up(label_format, expected, tmp_path):
    sample = LabelledScan("a", Scan(RING_XYZ), [CAR], Frame("mm", "-y"))
    directory = write_dataset(tmp_path, [sample], label_format)
    metadata = json.loads((directory / "dataset.json").read_text())
    assert (metadata["unit"], metadata["up"]) == expected


def test_layout_frame_does_not_override_options():
    label_text = format_labels([CAR], (0, 0, 0, 0))
    for files in (
        make_object_files(label_text),
        make_tracking_files(f"0 0 {label_text}"),
        make_openpcdet_files("1 0.5 0.4 1.8 0.7 0.8 0.4 bench"),
    ):
        assert read_samples(files)[0].frame == Frame("m", "z")
        assert read_samples(files, unit="ft")[0].frame.unit == "ft"
        assert read_samples(files | {"dataset.json": {"unit": "cm"}})[0].frame.unit == "cm"


@pytest.mark.parametrize("column_count", [3, 6])
def test_velodyne_column_count_applies_only_to_bin(column_count):
    files = make_object_files(format_labels([CAR], (0, 0, 0, 0)))
    del files["velodyne/000000.bin"]
    files["velodyne/000000.npy"] = encode_npy(np.pad(RING_XYZ, ((0, 0), (0, column_count - 3))))
    (sample,) = read_samples(files)
    np.testing.assert_array_equal(sample.scan.xyz, RING_XYZ)
