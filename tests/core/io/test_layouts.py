"""Import and export of third-party dataset layouts."""

import io
import json
import math
import os
import pickle
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.points_in_boxes import count_points_in_boxes
from coteach3d.core.geometry.rotations import xyz_angles_to_matrix
from coteach3d.core.io.archives import open_zip_members
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset, write_dataset
from coteach3d.core.io.labels.schema import Box, boxes_to_array
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.preprocessing.measurements import compute_canonical_boxes
from coteach3d.core.schemas.choices import LabelFormat
from support.files import (
    CRATE_BOX,
    RANDOM_POINTS,
    make_npz_bytes,
    make_pcd_bytes,
    make_ply_bytes,
    make_png_bytes,
    make_text_bytes,
    make_zip_bytes,
)

LABEL_FORMATS = get_args(LabelFormat)


def read_samples(source, **options):
    """Read the dataset `source`: a path, zip bytes, or contents by path."""
    if isinstance(source, dict):
        source = make_zip_bytes(source)
    dataset_context = (
        open_zip_members(io.BytesIO(source), "d.zip")
        if isinstance(source, bytes)
        else open_dataset(source)
    )
    with dataset_context as members:
        return list(read_dataset(members, DatasetOptions(**options), with_colour=True))


def assert_same_boxes(expected, actual, atol=1e-4):
    assert [box.label for box in expected.boxes] == [box.label for box in actual.boxes]
    expected_boxes, _, expected_counts = compute_canonical_boxes(expected)
    actual_boxes, _, actual_counts = compute_canonical_boxes(actual)
    np.testing.assert_allclose(actual_boxes[:, :6], expected_boxes[:, :6], rtol=0, atol=atol)
    np.testing.assert_allclose(
        np.exp(1j * actual_boxes[:, 6]), np.exp(1j * expected_boxes[:, 6]), atol=atol
    )
    np.testing.assert_allclose(actual_counts, expected_counts, atol=1)


# Directory -> (format, box count, minimum fraction of boxes that contain points).
# The boxes in the two CVAT exports are synthetic.
REAL_EXPORTS = {
    "labels/labelcloud": ("labelcloud", 1, 1),
    "labels/sustechpoints": ("sustechpoints", 21, 1),
    "labels/cvat-sly": ("supervisely", 3, 0),
    "labels/cvat-kitti-raw": ("kitti-raw", 4, 0),
    "kitti": ("kitti", 27, 1),
}


@pytest.mark.parametrize("directory", REAL_EXPORTS)
def test_real_exports_round_trip_through_every_format(real_data_directory, directory, tmp_path):
    samples = read_samples(real_data_directory / directory)
    format, box_count, min_occupied_fraction = REAL_EXPORTS[directory]
    point_counts = np.concatenate([compute_canonical_boxes(sample)[2] for sample in samples])
    assert ({sample.format for sample in samples}, len(point_counts)) == ({format}, box_count)
    assert (point_counts > 0).mean() >= min_occupied_fraction
    for output_format in LABEL_FORMATS:
        output_directory = write_dataset(tmp_path / output_format, samples, output_format)
        for expected, actual in zip(samples, read_samples(output_directory), strict=True):
            assert_same_boxes(expected, actual)
            assert (actual.format, actual.yaw_is_facing) == (output_format, expected.yaw_is_facing)
            np.testing.assert_allclose(actual.scan.xyz, expected.scan.xyz, rtol=0, atol=1e-5)


@pytest.mark.parametrize("directory", ["labels/labelcloud", "labels/sustechpoints", "kitti"])
def test_real_boxes_contain_more_points_than_wrong_conventions(real_data_directory, directory):
    samples = read_samples(real_data_directory / directory)

    def count_contained_points(transform_boxes):
        return sum(
            count_points_in_boxes(
                sample.scan.xyz, transform_boxes(compute_canonical_boxes(sample)[0])
            ).sum()
            for sample in samples
        )

    wrong_conventions = (
        lambda boxes: boxes * [1, 1, 1, 1, 1, 1, -1],  # clockwise yaw
        lambda boxes: boxes[:, [0, 1, 2, 4, 3, 5, 6]],  # length and width swapped
        lambda boxes: boxes + np.outer(boxes[:, 5] / 2, np.eye(7)[2]),  # z at the bottom face
    )
    point_count = count_contained_points(lambda boxes: boxes)
    assert point_count > max(map(count_contained_points, wrong_conventions))


def test_cvat_reader_maps_sizes_to_xyz(real_data_directory):
    box = read_samples(real_data_directory / "labels/cvat-kitti-raw")[0].boxes[0]
    assert (box.label, box.center, box.size) == ("car", (1, 2, 3), (7.95, 3.62, 1.03))


@pytest.mark.parametrize("format", LABEL_FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_write_dataset_round_trips_frames_and_unicode_names(format, seed, tmp_path):
    rng = np.random.default_rng(seed)
    pose = tuple(map(tuple, xyz_angles_to_matrix(*rng.uniform(-3, 3, 3))))
    frame = (Frame(), Frame("mm", "-y"), Frame("ft", "z", pose))[seed]
    class_names = ("椅子", "coffee table", "shelf 2")
    boxes = [
        Box(label=class_name, center=rng.uniform(0, 2, 3), size=rng.uniform(0.3, 1, 3), yaw=yaw)
        for class_name, yaw in zip(class_names, rng.uniform(-3, 3, 3), strict=True)
    ]
    samples = [
        LabelledScan(f"{directory}/Küche 1.json", Scan(RANDOM_POINTS), boxes, frame)
        for directory in "ab"
    ]
    samples.append(replace(samples[0], name="z.json", boxes=[]))
    reloaded_samples = read_samples(write_dataset(tmp_path / "out.zip", samples, format))
    for expected, actual in zip(samples, reloaded_samples, strict=True):
        assert_same_boxes(expected, actual, atol=1e-5)


def test_write_dataset_recenters_georeferenced_scan(tmp_path):
    offset = np.array([500_000, 5_400_000, 0])
    box = Box(**CRATE_BOX | {"center": offset + 1})
    directory = write_dataset(
        tmp_path, [LabelledScan("a", Scan(RANDOM_POINTS + offset), [box])], "sustechpoints"
    )
    (sample,) = read_samples(directory)
    origin = json.loads((directory / "dataset.json").read_text())["origins"]["a"]
    np.testing.assert_allclose(sample.scan.xyz + origin, RANDOM_POINTS + offset, rtol=0, atol=1e-5)
    assert tuple(np.add(sample.boxes[0].center, origin)) == box.center


def make_labelcloud_files(z_angle):
    box = {
        "name": "crate",
        "centroid": {"x": 1, "y": 1, "z": 1},
        "dimensions": {"length": 2, "width": 1, "height": 0.5},
        "rotations": {"x": 0, "y": 0, "z": z_angle},
    }
    return {"pointclouds/a.ply": make_ply_bytes(RANDOM_POINTS), "labels/a.json": {"objects": [box]}}


def test_labelcloud_reader_infers_angle_unit_or_rejects_ambiguity():
    radian_settings = {"labels/_classes.json": {"format": "centroid_rel"}}
    for files, expected_yaw in (
        (make_labelcloud_files(90), math.pi / 2),
        (make_labelcloud_files(-1), -1),
        (make_labelcloud_files(2) | radian_settings, 2),
    ):
        assert read_samples(files)[0].boxes[0].yaw == pytest.approx(expected_yaw)
    with pytest.raises(BadInputError, match=r"degrees or radians.*_classes\.json"):
        read_samples(make_labelcloud_files(2))


def test_labelcloud_reader_accepts_vertices_and_untransformed_kitti():
    footprint = [(0, 0), (0, 1), (2, 1), (2, 0)]
    corners = [[x, y, z] for z in (0, 0.5) for x, y in footprint]
    vertex_labels = {"labels/a.json": {"objects": [{"name": "crate", "vertices": corners}]}}
    untransformed_files = {
        "pointclouds/a.ply": make_ply_bytes(RANDOM_POINTS),
        "labels/a.txt": b"crate 0 0 0 0 0 0 0 0.5 1 2 1 0.5 0.25 0\n",
        "labels/_classes.json": {"format": "kitti_untransformed"},
    }
    for files in (make_labelcloud_files(0) | vertex_labels, untransformed_files):
        boxes = boxes_to_array(read_samples(files)[0].boxes)
        assert boxes.tolist() == [[1, 0.5, 0.25, 2, 1, 0.5, 0]]


def test_tracklet_reader_uses_frame_list_and_skips_outside_poses():
    pose = "<item><tx>1</tx><ty>1</ty><tz>0</tz><rx>0</rx><ry>0</ry><rz>1</rz>"
    pose += "<truncation>%d</truncation></item>"
    xml = (
        "<boost_serialization><tracklets><item><objectType>car</objectType><h>1</h><w>2</w><l>4</l>"
        f"<first_frame>0</first_frame><poses>{pose % 0}{pose % 2}</poses></item></tracklets>"
        "</boost_serialization>"
    )
    cvat_files = {
        f"velodyne_points/data/{name}.pcd": make_pcd_bytes(RANDOM_POINTS) for name in "ab"
    }
    cvat_files |= {"tracklet_labels.xml": xml, "frame_list.txt": "0 b\n1 a\n"}
    cvat_files["dataset.json"] = {"tracklet_convention": "cvat"}
    sample_a, sample_b = read_samples(cvat_files)
    assert sample_a.boxes == []
    assert boxes_to_array(sample_b.boxes).tolist() == [[1, 1, 0, 2, 1, 4, 1]]
    kitti_files = {
        f"velodyne_points/data/{frame_index:010}.bin": RANDOM_POINTS.astype("<f4").tobytes()
        for frame_index in (0, 1)
    }
    first_sample, _ = read_samples(kitti_files | {"tracklet_labels.xml": xml})
    assert boxes_to_array(first_sample.boxes).tolist() == [[1, 1, 0.5, 4, 2, 1, 1]]


def test_read_dataset_ignores_non_scan_files():
    files = {
        "a.csv": make_text_bytes(RANDOM_POINTS, ","),
        "a.json": {"boxes": [CRATE_BOX]},
        "a.txt": b"notes",
        "README.txt": b"Scans of 3 rooms",
        "a.png": make_png_bytes(np.zeros((2, 2), np.uint8)),
    }
    (sample,) = read_samples(files | {"poses.txt": make_text_bytes(RANDOM_POINTS[:3])})
    assert len(sample.scan.xyz) == len(RANDOM_POINTS)
    assert sample.warnings == ["poses.txt has no label file, and is not read as a scan"]
    with pytest.raises(BadInputError, match=r"b\.csv: the scan has no label file"):
        read_samples(files | {"b.csv": make_text_bytes(RANDOM_POINTS, ",")})


def test_read_dataset_accepts_depth_images_and_json_points():
    files = {
        "a.png": make_png_bytes(np.full((4, 4), 1500, np.uint16)),
        "a.json": {"boxes": []},
        "dataset.json": {"intrinsics": [9, 9, 2, 2]},
        "b.json": {"points": [[1, 2, 3]], "boxes": [CRATE_BOX], "unit": "cm"},
    }
    depth_sample, json_sample = read_samples(files)
    assert (depth_sample.scan.xyz[0, 2], depth_sample.frame.up) == (1.5, "-y")
    assert (json_sample.frame.unit, len(json_sample.boxes)) == ("cm", 1)


def test_zip_reader_decodes_utf8_names_without_flag():
    files = {"K__che.npy": encode_npy(RANDOM_POINTS), "K__che.json": {"boxes": []}}
    archive = make_zip_bytes(files).replace(b"K__che", "Küche".encode())
    assert read_samples(archive)[0].name == "Küche.json"


BED_BOX = [1, 1, 1, 2, 0.4, 0.6, 0.5]
BED_XYZ = (RANDOM_POINTS / 2 - 0.5) * BED_BOX[3:6] @ xyz_angles_to_matrix(0, 0, BED_BOX[6]).T + 1
BED_XYZRGB = np.c_[BED_XYZ, RANDOM_POINTS / 2].astype("<f4")
VOTENET_BED_BOX = [1, 1, 1, 1, 0.2, 0.3, -0.5]  # half sizes and clockwise yaw
AXIS_ALIGN_MATRIX = np.eye(4) + 5 * np.eye(4, k=3)


def make_legacy_info_pickle(yaw, protocol=2):
    annotations = {
        "gt_boxes_upright_depth": np.array([[*BED_BOX[:6], yaw]]),
        "class": np.array([0]),
        "name": np.array(["bed"]),
    }
    return pickle.dumps([{"pts_path": "points/1.bin", "annos": annotations}], protocol)


def make_info_pickle(box, class_id, **extra_fields):
    instance = {
        "bbox_3d": [np.float64(value) for value in box],
        "bbox_label_3d": np.int64(class_id),
    }
    info = {"lidar_points": {"lidar_path": "1.bin"}, "instances": [instance]}
    return pickle.dumps({"metainfo": {}, "data_list": [info | extra_fields]})


def make_votenet_files(directory, class_id):
    return {
        f"{directory}/1_pc.npz": make_npz_bytes(pc=BED_XYZRGB),
        f"{directory}/1_bbox.npy": encode_npy([[*VOTENET_BED_BOX, class_id]]),
    }


SUN_RGBD_LAYOUTS = {
    "votenet": make_votenet_files("sunrgbd_pc_bbox_votes_50k_v1_val", 0),
    "sdcot": make_votenet_files("sunrgbd_v1_pc_bbox_50k_val", 1),
    "mmdetection3d 0.x": {"sunrgbd_infos_val.pkl": make_legacy_info_pickle(-0.5)},
    "mmdetection3d 1.0": {"sunrgbd_infos_val.pkl": make_legacy_info_pickle(0.5, protocol=5)},
    "mmdetection3d 1.1": {"sunrgbd_infos_val.pkl": make_info_pickle(BED_BOX, 0)},
}


@pytest.mark.parametrize("layout", SUN_RGBD_LAYOUTS)
def test_sun_rgbd_reader_returns_same_box_for_every_layout(layout):
    files = SUN_RGBD_LAYOUTS[layout] | {"points/1.bin": BED_XYZRGB.tobytes()}
    (sample,) = read_samples(files, split="val")
    assert sample.boxes[0].label == "bed"
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BED_BOX])


def test_scannet_reader_uses_votenet_split_lists():
    files = {"meta_data/scannetv2_train.txt": "a\n", "meta_data/scannetv2_val.txt": "b\n"}
    for scene_name, nyu40_id in (("a", 4), ("b", 39)):
        prefix = f"scannet_train_detection_data/{scene_name}"
        files[f"{prefix}_vert.npy"] = encode_npy(BED_XYZRGB)
        files[f"{prefix}_bbox.npy"] = encode_npy([[*BED_BOX[:6], nyu40_id]])
    labels = [
        [sample.boxes[0].label for sample in read_samples(files, split=split)]
        for split in ("train", "val")
    ]
    assert labels == [["bed"], ["otherfurniture"]]
    with pytest.raises(BadInputError, match="`split`"):
        read_samples(files)


def test_scannet_reader_applies_mmdetection3d_axis_alignment():
    info_pickle = make_info_pickle(BED_BOX[:6], 2, axis_align_matrix=AXIS_ALIGN_MATRIX.tolist())
    files = {"scannet_infos_train.pkl": info_pickle, "points/1.bin": BED_XYZRGB.tobytes()}
    (sample,) = read_samples(files)
    assert sample.boxes[0].label == "chair"
    np.testing.assert_allclose(sample.scan.xyz, BED_XYZ + np.array([5, 0, 0]), atol=1e-6)


def test_pickle_parser_never_executes_code(tmp_path):
    marker_directory = tmp_path / "executed"

    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    with pytest.raises(BadInputError, match=r"sunrgbd_infos_val\.pkl"):
        read_samples({"sunrgbd_infos_val.pkl": pickle.dumps([MkdirOnUnpickle()])})
    assert not marker_directory.exists()
