"""Outliers and no-return points are removed; thin objects and distant returns are not."""

import math

import numpy as np
import pytest
from scipy.spatial import KDTree

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.scans.load import array_to_scan, load_scan
from coteach3d.core.preprocessing.voxelize import voxelize_scan
from coteach3d.core.simulation import streets
from support.rooms import (
    compute_relative_f1,
    detect_in_points,
    get_clean_boxes,
    get_engine,
    get_rooms,
)
from support.surfaces import sample_cuboid_room

MIN_DISTANT_RANGE = 30  # metres


def find_survivors(xyz, voxel_mm=30):
    """Return the [N] mask of the points of `xyz` that have a kept voxel within one voxel size."""
    points, _, origin, _ = voxelize_scan(xyz, Frame(), voxel_mm)
    return KDTree(points + origin).query(xyz, p=np.inf)[0] <= voxel_mm / 1000


def measure_distant_retention(sweeps, voxel_mm):
    """Return the fraction of the points of `sweeps` beyond MIN_DISTANT_RANGE that are kept."""
    inlier_mask = np.concatenate(
        [
            find_survivors(xyz, voxel_mm)[np.linalg.norm(xyz, axis=1) > MIN_DISTANT_RANGE]
            for xyz in sweeps
        ]
    )
    assert len(inlier_mask) > 1000
    return inlier_mask.mean()


def sample_outliers(xyz, rng, point_count):
    """Return points that are 0.5 to 3 m below the floor of `xyz` [N, 3]."""
    return rng.uniform((*xyz.min(0)[:2], -3), (*xyz.max(0)[:2], -0.5), (point_count, 3))


def sample_reflections(xyz, rng):
    return rng.choice(xyz, len(xyz) * 15 // 1000, replace=False) * (1, 1, -1)


def sample_reflected_patch(xyz, rng):
    raised_xyz = xyz[xyz[:, 2] > 0.2]
    distances = np.linalg.norm((raised_xyz - rng.choice(raised_xyz))[:, :2], axis=1)
    return raised_xyz[distances.argsort()[: len(xyz) * 15 // 1000]] * (1, 1, -1)


SAMPLERS_BY_NAME = {
    "five-strays": lambda xyz, rng: sample_outliers(xyz, rng, 5),
    "0.5%-strays": lambda xyz, rng: sample_outliers(xyz, rng, len(xyz) // 200),
    "1.5%-strays": lambda xyz, rng: sample_outliers(xyz, rng, len(xyz) * 15 // 1000),
    "reflections": sample_reflections,
    "reflected-patch": sample_reflected_patch,
}


@pytest.mark.parametrize("name", SAMPLERS_BY_NAME)
def test_detection_ignores_points_below_the_floor(name):
    """The score of one draw varies by about 0.04, so three are averaged."""
    scores = []
    for rng in map(np.random.default_rng, range(3)):
        scans = [
            np.r_[room.scan.xyz, SAMPLERS_BY_NAME[name](room.scan.xyz, rng)] for room in get_rooms()
        ]
        scores.append(compute_relative_f1([detect_in_points(xyz).boxes for xyz in scans]))
    assert np.mean(scores) > 0.95


@pytest.mark.parametrize("name", SAMPLERS_BY_NAME)
def test_preprocess_scan_keeps_floor_height_and_drops_points_below_it(name):
    rng = np.random.default_rng(0)
    xyz = sample_cuboid_room(rng)
    scan = array_to_scan(np.r_[xyz, SAMPLERS_BY_NAME[name](xyz, rng)])
    cloud = get_engine().model.preprocess_scan(scan, Frame())
    assert cloud.origin[2] == pytest.approx(0, abs=0.02)
    assert cloud.points[:, 2].min() >= -0.1


@pytest.mark.parametrize("offset", [(12, 8, 0), (512_345, 5_412_345, 310)], ids=["site", "utm"])
def test_detection_drops_repeats_of_the_origin(offset):
    xyz = get_rooms()[0].scan.xyz + offset
    padded_xyz = np.random.default_rng(0).permutation(np.r_[xyz, np.zeros((8000, 3))])
    detections = detect_in_points(padded_xyz)
    assert detections.boxes == detect_in_points(xyz).boxes
    assert len(detections.boxes) == len(get_clean_boxes()[0]) > 0
    assert (detections.unit, detections.up, detections.pose) == ("m", "z", None)
    (warning,) = detections.warnings
    assert warning.startswith("8,000 points") and "(0, 0, 0)" in warning


def test_voxelize_scan_removes_isolated_points_and_keeps_surfaces():
    rng = np.random.default_rng(0)
    room_xyz = sample_cuboid_room(rng, density=2000)
    flying_xyz = rng.uniform((0.5, 0.5, 1.2), (5.5, 3.5, 2.5), (100, 3))
    inlier_mask = find_survivors(np.r_[flying_xyz, room_xyz])
    assert inlier_mask[:100].mean() < 0.05
    assert inlier_mask[100:].mean() > 0.999


@pytest.mark.parametrize("density", [500, 4000])
@pytest.mark.parametrize(
    ("start", "end"),
    [((3, 2, 0), (3, 2, 2.4)), ((0, 2, 2), (6, 2, 2)), ((0, 0.5, 2.4), (6, 3.5, 1.3))],
    ids=["pole", "wire", "oblique-wire"],
)
def test_voxelize_scan_keeps_a_line_that_is_one_point_wide(start, end, density):
    """The line's points have the spacing of those on the room's surfaces."""
    line_xyz = np.linspace(start, end, round(math.dist(start, end) * math.sqrt(density)))
    xyz = np.r_[line_xyz, sample_cuboid_room(np.random.default_rng(0), density)]
    assert find_survivors(xyz)[: len(line_xyz)].mean() > 0.95


@pytest.mark.parametrize("voxel_mm", [30, 120])
def test_voxelize_scan_keeps_distant_returns_of_simulated_sweeps(voxel_mm):
    sweeps = [streets.simulate_sweep(streets.CLASSES, 0, index).xyz for index in range(3)]
    assert measure_distant_retention(sweeps, voxel_mm) > 0.95


@pytest.mark.parametrize("voxel_mm", [30, 120])
@pytest.mark.parametrize("pattern", ["kitti/velodyne/*.bin", "formats/nuscenes_*.bin"])
def test_voxelize_scan_keeps_distant_returns_of_real_sweeps(real_data_directory, pattern, voxel_mm):
    sweeps = [load_scan(path).xyz for path in sorted(real_data_directory.glob(pattern))]
    assert measure_distant_retention(sweeps, voxel_mm) > 0.95
