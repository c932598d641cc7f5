"""The estimated frames of real scans."""

import json

import numpy as np
import pytest
from PIL import Image

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.frames import resolve_frame
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.load import load_scan
from coteach3d.core.io.types import Scan
from support.rooms import measure_degrees

# The real rooms' gravity is itself an estimate, from surface normals.
MAX_TILT_DEGREES = 10


def describe_misreading(scan):
    """Return why `scan`, with nothing declared, is not read as metres with z up, or None."""
    try:
        frame, _ = resolve_frame(Scan(scan.xyz), ReadingOptions())
    except BadInputError as error:
        return error.cause
    tilt = measure_degrees(frame.get_gravity_alignment()[2], (0, 0, 1))
    if frame.unit != "m" or tilt > MAX_TILT_DEGREES:
        return f"unit={frame.unit}, up={frame.up}, {tilt:.0f}° from z"
    return None


def list_misreadings(named_scans):
    causes_by_name = {name: describe_misreading(scan) for name, scan in named_scans}
    assert causes_by_name
    return [f"{name}: {cause}" for name, cause in causes_by_name.items() if cause]


def load_room(directory, name, calibration):
    depths = np.asarray(Image.open(directory / f"depth/{name}.png")) / 1000
    rows, columns = np.nonzero(depths)
    rays = np.c_[columns, rows, np.ones(len(rows))] @ np.linalg.inv(calibration["intrinsics"]).T
    return Scan(rays * depths[rows, columns, None] @ calibration["rotation"])


@pytest.mark.parametrize(
    "pattern",
    [
        "kitti/velodyne/*.bin",
        "formats/nuscenes_lidar_top.pcd.bin",
        "formats/room_scan1.pcd",
        "formats/car6.pcd",
        "formats/samp11-utm.pcd",
        "formats/utm17_1.txt",
        "labels/labelcloud/pointclouds/*.ply",
        "labels/sustechpoints/lidar/*.pcd",
    ],
)
def test_real_scans_in_metres_with_z_up_are_read_as_such(real_data_directory, pattern):
    paths = sorted(real_data_directory.glob(pattern))
    assert list_misreadings((path.name, load_scan(path)) for path in paths) == []


@pytest.mark.parametrize("stride", [10, pytest.param(1, marks=pytest.mark.slow)])
def test_real_rooms_are_read_as_metres_with_z_up(real_data_directory, stride):
    directory = real_data_directory / "rooms"
    calibrations = json.loads((directory / "frames.json").read_text())
    names = [name for name, entry in calibrations.items() if entry["split"] != "val"][::stride]
    named_scans = ((name, load_room(directory, name, calibrations[name])) for name in names)
    assert list_misreadings(named_scans) == []


def test_real_scan_with_y_up_is_read_as_such(real_data_directory):
    scan = load_scan(real_data_directory / "formats/RealSense8.ply")
    frame, warnings = resolve_frame(scan, ReadingOptions())
    assert (frame.unit, frame.up, warnings) == ("m", "y", [])
    declared_frame, (warning,) = resolve_frame(scan, ReadingOptions(up="z"))
    assert (declared_frame, warning.option) == (Frame(), "up")
