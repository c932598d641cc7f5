"""Scans in which no ray has a return, as from a covered lens."""

import json

import numpy as np
import pytest

from coteach3d.core.io.archives import write_files
from coteach3d.core.io.datasets.reader import DatasetReader, open_dataset
from coteach3d.core.io.scans.load import array_to_scan, encode_npy
from coteach3d.core.local import Detector
from support.files import CRATE_BOX, RANDOM_POINTS, make_png_bytes

NAN_XYZ = np.full((500, 3), np.nan, np.float32)


@pytest.fixture(scope="module")
def detector():
    return Detector(device="cpu")


def read_recording(directory, blank_frame_boxes):
    """Return the scans and the problems of three labelled frames, of which the second is blank."""
    files = {}
    for index, xyz in enumerate([RANDOM_POINTS, NAN_XYZ, RANDOM_POINTS]):
        boxes = blank_frame_boxes if xyz is NAN_XYZ else [CRATE_BOX]
        files[f"{index}.npy"] = encode_npy(xyz)
        files[f"{index}.json"] = json.dumps({"boxes": boxes}).encode()
    with open_dataset(write_files(directory / "recording", files.items())) as members:
        reader = DatasetReader(members)
        return list(reader), reader.problems


@pytest.mark.parametrize(
    ("scan", "options"),
    [
        (NAN_XYZ, {}),
        (np.zeros((500, 3)), {}),
        (encode_npy(NAN_XYZ), {"format": "npy"}),
        (make_png_bytes(np.zeros((16, 16), np.uint16)), {"format": "png", "intrinsics": "9,9,8,8"}),
    ],
    ids=["nan", "zeros", "npy", "png"],
)
def test_detector_returns_no_boxes_and_a_warning_for_a_blank_scan(detector, scan, options):
    detections = detector.detect(scan, **options)
    (warning,) = detections.warnings
    assert detections.boxes == []
    assert "no finite points" in warning


def test_dataset_skips_a_blank_scan_without_boxes_and_names_it(tmp_path):
    samples, problems = read_recording(tmp_path, [])
    assert ([sample.name for sample in samples], problems) == (["0.json", "2.json"], [])
    (warning,) = (warning for sample in samples for warning in sample.warnings)
    assert warning.startswith("1.npy: the scan has no finite points")


def test_dataset_reports_a_blank_scan_with_boxes_as_a_problem(tmp_path):
    _, (problem,) = read_recording(tmp_path, [CRATE_BOX])
    assert (problem.file, problem.cause) == ("1.npy", "the scan has no finite points")


@pytest.mark.parametrize(("zero_count", "expected_dropped_count"), [(1, 0), (2, 2), (900, 900)])
def test_array_to_scan_drops_the_origin_only_if_it_is_repeated(zero_count, expected_dropped_count):
    xyz = np.r_[np.eye(3), np.zeros((zero_count, 3))]
    scan = array_to_scan(xyz)
    assert scan.dropped_count == expected_dropped_count
    np.testing.assert_array_equal(scan.xyz, xyz[: len(xyz) - expected_dropped_count])
