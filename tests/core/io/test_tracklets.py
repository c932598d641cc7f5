"""tracklet_labels.xml: the conventions of KITTI, CVAT and Datumaro, and KITTI's labelled sector."""

import math
import unicodedata

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.io.labels.schema import boxes_to_array
from support.exports import (
    BENCH_BOX,
    BENCH_POINTS,
    load_first_labels,
    make_box_points,
    open_files,
    read_files,
)
from support.files import make_pcd_bytes

CAR_BOX = [20, 2, -1, 4, 1.7, 1.5, 0.3]
RING_AZIMUTHS = np.arange(-179.5, 180)  # degrees
RING_POINTS = np.c_[
    30 * np.cos(np.radians(RING_AZIMUTHS)), 30 * np.sin(np.radians(RING_AZIMUTHS)), np.zeros(360)
]
# A camera at the scanner's origin with 30° of view on its left, and 45° on its right.
CALIBRATION_FILES = {
    "calib_cam_to_cam.txt": (
        "calib_time: 09-Jan-2012 13:57:47\nS_rect_02: 1577.35 400\n"
        "R_rect_00: 1 0 0 0 1 0 0 0 1\nP_rect_02: 1000 0 577.35 0 0 1000 200 0 0 0 1 0\n"
    ),
    "calib_velo_to_cam.txt": "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 0\n",
}


def format_track(box, convention, first_frame=0, truncation=0):
    x, y, z, length, width, height, yaw = box
    h, w, l, z, version = {  # noqa: E741
        "kitti": (height, width, length, z - height / 2, 2),
        "cvat": (width, length, height, z, 0),
        "datumaro": (length, width, height, z, 0),
    }[convention]
    return (
        f"<item><objectType>bench</objectType><h>{h}</h><w>{w}</w><l>{l}</l>"
        f"<first_frame>{first_frame}</first_frame><poses><item_version>{version}</item_version>"
        f"<item><tx>{x}</tx><ty>{y}</ty><tz>{z}</tz><rx>0</rx><ry>0</ry><rz>{yaw}</rz>"
        f"<truncation>{truncation}</truncation></item></poses></item>"
    )


def make_files(tracks, scans, scan_format="pcd", directory=""):
    files = {
        f"{directory}tracklet_labels.xml": (
            f"<boost_serialization><tracklets>{''.join(tracks)}</tracklets></boost_serialization>"
        )
    }
    for frame_index, xyz in enumerate(scans):
        files[f"{directory}velodyne_points/data/{frame_index:010}.{scan_format}"] = (
            make_pcd_bytes(xyz)
            if scan_format == "pcd"
            else np.c_[xyz, np.zeros(len(xyz))].astype("<f4").tobytes()
        )
    return files


def make_drive_files(*tracks, directory=""):
    return make_files([format_track(CAR_BOX, "kitti"), *tracks], [RING_POINTS], "bin", directory)


def compute_azimuth_range(sample):
    azimuths = np.degrees(np.arctan2(sample.scan.xyz[:, 1], sample.scan.xyz[:, 0]))
    return azimuths.min().round(1), azimuths.max().round(1)


@pytest.mark.parametrize("convention", ["cvat", "datumaro", "kitti"])
def test_single_box_decides_convention_with_warning(convention):
    box = CAR_BOX if convention == "kitti" else BENCH_BOX
    (sample,) = read_files(make_files([format_track(box, convention)], [make_box_points(box)]))
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [box])
    assert f"tracklet_labels.xml is read as {convention}" in sample.warnings[0]
    assert sample.yaw_is_facing == (convention == "kitti")


@pytest.mark.parametrize("convention", ["cvat", "datumaro"])
@pytest.mark.parametrize("seed", range(5))
def test_random_boxes_round_trip_without_warning(convention, seed):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([-20, -20, -1, 1.5, 0.4, 0.5, -3], [20, 20, 1, 3, 1, 2, 3], (6, 7))
    boxes[::2, 3:5] = boxes[::2, 4:2:-1]  # the long side is not always first
    tracks = [format_track(box, convention, index) for index, box in enumerate(boxes)]
    samples = read_files(make_files(tracks, [make_box_points(box, seed) for box in boxes]))
    np.testing.assert_allclose([boxes_to_array(sample.boxes)[0] for sample in samples], boxes)
    assert [len(sample.scan.xyz) for sample in samples] == [1200] * 6
    assert samples[0].warnings == []


@pytest.mark.parametrize("convention", ["cvat", "datumaro"])
def test_ambiguous_convention_is_rejected_unless_declared(convention):
    files = make_files([format_track(BENCH_BOX, convention)], [RING_POINTS], directory="task/")
    with pytest.raises(BadInputError, match=r"w, h, l \(cvat\) or h, w, l.*tracklet_convention"):
        read_files(files)
    (sample,) = read_files(files | {"dataset.json": {"tracklet_convention": convention}})
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BENCH_BOX])
    with pytest.raises(BadInputError, match="'kitti', 'cvat' or 'datumaro'"):
        read_files(files | {"dataset.json": {"tracklet_convention": "other"}})


def test_stored_dataset_with_ambiguous_convention_is_read_as_cvat():
    with open_files(make_files([format_track(BENCH_BOX, "cvat")], [RING_POINTS])) as members:
        (sample,) = read_dataset(members, is_stored=True)
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BENCH_BOX])
    assert any("is read as cvat" in warning for warning in sample.warnings)


def test_conflicting_boxes_are_rejected():
    tracks = [format_track(BENCH_BOX, "cvat"), format_track(BENCH_BOX, "datumaro")]
    with pytest.raises(BadInputError, match="1 fit the points better as cvat, and 1 as datumaro"):
        read_files(make_files(tracks, [BENCH_POINTS]))


def test_square_boxes_need_no_convention():
    box = [0, 0, 0, 0.6, 0.6, 1.8, 0]
    (sample,) = read_files(make_files([format_track(box, "datumaro")], [RING_POINTS]))
    assert (boxes_to_array(sample.boxes).tolist(), sample.warnings) == ([box], [])


def test_corrupt_scan_is_reported_instead_of_ambiguity():
    files = make_files([format_track(BENCH_BOX, "cvat")], [BENCH_POINTS])
    with pytest.raises(BadInputError, match=r"0\.pcd: the scan cannot be read"):
        read_files(files | {"velodyne_points/data/0000000000.pcd": b"corrupt"})


@pytest.mark.parametrize("truncation", [2, 99])
def test_poses_marked_outside_are_dropped(truncation):
    track = format_track(BENCH_BOX, "cvat", truncation=truncation)
    assert read_files(make_files([track], [BENCH_POINTS]))[0].boxes == []


def test_frame_list_matches_names_in_either_unicode_form():
    files = make_files([format_track(BENCH_BOX, "cvat", first_frame=7)], [])
    scan_path = unicodedata.normalize("NFD", "velodyne_points/data/Küche 1.pcd")
    files[scan_path] = make_pcd_bytes(BENCH_POINTS)
    assert len(read_files(files | {"frame_list.txt": "# frames\n\n7 Küche 1\n"})[0].boxes) == 1
    with pytest.raises(BadInputError, match=r"frame_list\.txt.*line 2 is not a frame number"):
        read_files(files | {"frame_list.txt": "7 Küche 1\nKüche 2\n"})


def test_drive_without_calibration_is_cropped_to_kitti_camera():
    files = make_files([format_track(CAR_BOX, "kitti")], [RING_POINTS] * 2, "bin")
    labelled_sample, empty_sample = read_files(files)
    assert compute_azimuth_range(labelled_sample) == (-40.5, 40.5)
    assert compute_azimuth_range(empty_sample) == (-40.5, 40.5)
    np.testing.assert_allclose(boxes_to_array(labelled_sample.boxes), [CAR_BOX])


@pytest.mark.parametrize("calibration_directory", ["day/", "day/drive/"])
def test_drive_is_cropped_by_its_calibration(calibration_directory):
    files = make_drive_files(directory="day/drive/")
    files |= {calibration_directory + name: text for name, text in CALIBRATION_FILES.items()}
    (sample,) = read_files(files)
    assert compute_azimuth_range(sample) == (-44.5, 29.5)


def test_incomplete_calibration_is_rejected():
    files = make_drive_files() | CALIBRATION_FILES | {"calib_velo_to_cam.txt": "T: 0 0 0"}
    with pytest.raises(BadInputError, match=r"calib_velo_to_cam\.txt.*'R' is missing"):
        read_files(files)


def test_cropped_drive_drops_boxes_outside_sector():
    tracks = [format_track(CAR_BOX, "kitti")] * 8
    tracks.append(format_track([2, 12, *CAR_BOX[2:]], "kitti", truncation=-1))
    (sample,) = read_files(make_drive_files(*tracks))
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [CAR_BOX] * 9)


def test_drive_labelled_in_all_directions_is_not_cropped():
    (sample,) = read_files(make_drive_files(format_track([-20, *CAR_BOX[1:]], "kitti")))
    assert (len(sample.scan.xyz), len(sample.boxes)) == (360, 2)


def test_cvat_export_is_not_cropped():
    xyz = np.r_[make_box_points(CAR_BOX), RING_POINTS]
    files = make_files([format_track(CAR_BOX, "cvat")], [xyz]) | CALIBRATION_FILES
    assert len(read_files(files)[0].scan.xyz) == len(xyz)
    assert load_first_labels(files).unit is None


def test_options_override_drive_frame():
    labels = load_first_labels(make_drive_files())
    assert (labels.unit, labels.up) == ("m", "z")
    (sample,) = read_files(make_drive_files(), unit="ft")
    assert sample.frame.unit == "ft"
    assert math.isclose(sample.boxes[0].size[0], CAR_BOX[3])
