"""Simulated street sweeps, and base-model configuration for LiDAR sweeps."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from coteach3d.core.data.scene_builder import compute_class_infos
from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.points_in_boxes import count_points_in_boxes
from coteach3d.core.io.archives import list_directory_members, write_files
from coteach3d.core.io.datasets import kitti
from coteach3d.core.io.datasets.reader import CROPPED_SCAN_WARNING, read_dataset, write_dataset
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.io.types import Scan
from coteach3d.core.simulation import streets
from coteach3d.core.simulation.halls import merge_room_scans
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.training.base_config import configure_base_model
from support.models import load_starter_model


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streets") / "dataset"
    return write_files(directory, streets.generate_street_files(12, 0))


def read_samples(directory):
    return list(read_dataset(list_directory_members(directory)))


def make_base_model(samples, class_names):
    starter_model = load_starter_model()
    class_infos = compute_class_infos(samples, class_names, starter_model.preprocessing)
    return configure_base_model(class_infos, starter_model, samples)


def make_surround_scan(scan):
    """Return the forward-facing `scan` with copies that face the other three directions."""
    xyz = scan.xyz
    swapped_xyz = xyz[:, [1, 0, 2]]
    return Scan(np.concatenate([xyz, -xyz * (1, 1, -1), swapped_xyz, -swapped_xyz * (1, 1, -1)]))


def test_street_boxes_contain_points_and_cover_all_difficulty_levels(dataset_directory):
    samples = read_samples(dataset_directory)
    assert {box.label for sample in samples for box in sample.boxes} == set(streets.CLASSES)
    for sample in samples:
        padded_boxes = boxes_to_array(sample.boxes) + np.array([0, 0, 0, 0.2, 0.2, 0.2, 0])
        point_counts = count_points_in_boxes(sample.scan.xyz, padded_boxes)
        assert (point_counts >= streets.MIN_OBJECT_POINTS).all()
        assert sample.yaw_is_facing and not sample.warnings
    difficulties = [
        difficulty
        for member in list_directory_members(dataset_directory)
        if member.path.parent.name == "label_2"
        for difficulty in kitti.read_difficulty_info(member)
    ]
    assert {difficulty.occlusion for difficulty in difficulties} == {0, 1, 2}
    truncations = [difficulty.truncation for difficulty in difficulties]
    assert min(truncations) == 0 < max(truncations) <= 1


def test_simulate_sweep_is_deterministic_and_contains_only_requested_classes():
    sweep, same_seed_sweep = (streets.simulate_sweep(["Car"], 3, 1) for _ in range(2))
    assert np.array_equal(sweep.xyz, same_seed_sweep.xyz)
    assert {box.label for box in sweep.boxes} == {"Car"}
    with pytest.raises(BadInputError, match="no class Tram"):
        next(streets.generate_street_files(1, 0, ["Tram"]))


def test_read_dataset_crops_kitti_scans_to_camera_frustum(dataset_directory, tmp_path):
    surround_directory = shutil.copytree(dataset_directory, tmp_path / "surround")
    expected_samples = read_samples(dataset_directory)
    scan_paths = sorted(surround_directory.glob("velodyne/*"))
    for path, sample in zip(scan_paths, expected_samples, strict=True):
        np.pad(make_surround_scan(sample.scan).xyz, ((0, 0), (0, 1))).astype("<f4").tofile(path)
    cropped_samples = read_samples(surround_directory)
    for sample, expected in zip(cropped_samples, expected_samples, strict=True):
        assert np.array_equal(sample.scan.xyz, expected.scan.xyz)
    warnings = [warning for sample in cropped_samples for warning in sample.warnings]
    assert warnings == [CROPPED_SCAN_WARNING]


def test_read_dataset_does_not_crop_kitti_scans_without_2d_boxes(dataset_directory, tmp_path):
    sample = read_samples(dataset_directory)[0]
    surround_sample = replace(sample, scan=make_surround_scan(sample.scan))
    (loaded_sample,) = read_samples(write_dataset(tmp_path / "out", [surround_sample], "kitti"))
    assert len(loaded_sample.scan.xyz) == len(surround_sample.scan.xyz)


def test_base_model_tiles_only_sweeps_wider_than_its_training_data(dataset_directory):
    samples = read_samples(dataset_directory)
    model = make_base_model(samples, ["Car", "Pedestrian"])
    assert (model.preprocessing.voxel_mm, model.preprocessing.points) == (60, 9216)
    assert not any(model.preprocess_scan(sample.scan, sample.frame).tiles for sample in samples)
    assert 4 <= len(model.preprocess_scan(make_surround_scan(samples[0].scan), Frame()).tiles) <= 36


def test_base_model_reduces_range_for_sweeps_above_point_limit(dataset_directory):
    samples = [
        replace(sample, scan=make_surround_scan(sample.scan))
        for sample in read_samples(dataset_directory)
    ]
    model = make_base_model(samples, ["Car", "Pedestrian"])
    assert model.preprocessing.points == 4 * 4096
    assert model.preprocess_scan(samples[0].scan, Frame()).tiles


def test_base_model_configures_real_sweeps_like_simulated_sweeps(real_data_directory):
    samples = read_samples(real_data_directory / "kitti")
    preprocessing = make_base_model(samples, ["Car", "Pedestrian"]).preprocessing
    assert (preprocessing.points, preprocessing.reach) == (9216, 2.25)
    assert 70 < preprocessing.range < 110


def test_base_model_has_no_range_for_indoor_scans():
    rooms = list(simulate_scans(25, 0, ["bed"]))
    for samples in (rooms, [merge_room_scans(rooms)]):
        assert make_base_model(samples, ["bed"]).preprocessing.range is None
