"""Class names, frames and label arrays in the layouts of VoteNet and mmdetection3d."""

import pickle
from pathlib import PurePosixPath

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.datasets import pickles
from coteach3d.core.io.datasets.label_arrays import is_label_array
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.io.scans.load import encode_npy
from support.exports import BENCH_BOX, BENCH_POINTS, load_first_labels, read_files
from support.files import make_npz_bytes

BENCH_XYZRGB = np.c_[BENCH_POINTS, np.zeros_like(BENCH_POINTS)].astype("<f4")
VOTENET_FILES = {
    "own_pc_bbox_votes_train/1_pc.npz": make_npz_bytes(pc=BENCH_XYZRGB),
    "own_pc_bbox_votes_train/1_bbox.npy": encode_npy([[1, 0.5, 0.4, 0.9, 0.35, 0.4, -0.4, 0]]),
}
SCANNET_FILES = {
    "scannet/1_vert.npy": encode_npy(BENCH_XYZRGB),
    "scannet/1_bbox.npy": encode_npy([[*BENCH_BOX[:6], 4]]),
}


def make_info_files(categories, class_ids, dataset_name="sunrgbd"):
    box = BENCH_BOX if dataset_name == "sunrgbd" else BENCH_BOX[:6]
    info = {
        "lidar_points": {"lidar_path": "1.bin"},
        "instances": [{"bbox_3d": box, "bbox_label_3d": class_id} for class_id in class_ids],
        "axis_align_matrix": np.eye(4),
    }
    document = {"metainfo": {"categories": categories}, "data_list": [info]}
    return {
        f"{dataset_name}_infos_train.pkl": pickle.dumps(document),
        "points/1.bin": BENCH_XYZRGB.tobytes(),
    }


def make_legacy_info_files(class_ids, **fields):
    annotations = {
        "gt_boxes_upright_depth": np.array([BENCH_BOX] * len(class_ids)),
        "class": np.array(class_ids),
    }
    infos = [
        {"pts_path": "points/1.bin", "annos": annotations | fields},
        {"pts_path": "points/2.bin", "annos": {"gt_num": 0}},
    ]
    scan_files = dict.fromkeys(["points/1.bin", "points/2.bin"], BENCH_XYZRGB.tobytes())
    return scan_files | {"sunrgbd_infos_train.pkl": pickle.dumps(infos)}


@pytest.mark.parametrize(
    "files",
    [
        make_info_files({"bench": 0, "kiosk": 12, "ignored": -1}, [0, 12, -1]),
        make_info_files({np.str_("bench"): np.int64(0), np.str_("kiosk"): np.int64(1)}, [0, 1]),
        make_legacy_info_files([0, 12], name=np.array(["bench", "kiosk"])),
    ],
)
def test_info_file_names_its_classes(files):
    sample = read_files(files)[0]
    assert ([box.label for box in sample.boxes], sample.warnings) == (["bench", "kiosk"], [])
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BENCH_BOX] * 2)


def test_scannet_class_names_match_across_layouts():
    categories = {"showercurtrain": 13, "garbagebin": 17}
    (sample,) = read_files(make_info_files(categories, [13, 17], "scannet"))
    assert [box.label for box in sample.boxes] == ["showercurtain", "otherfurniture"]
    (sample,) = read_files(make_info_files({"garbagebin": 0}, [0], "scannet"))
    assert sample.boxes[0].label == "garbagebin"


def test_inconsistent_class_names_are_rejected():
    with pytest.raises(BadInputError, match="class id 0 is named both 'bench' and 'kiosk'"):
        read_files(make_legacy_info_files([0, 0], name=["bench", "kiosk"]))
    with pytest.raises(BadInputError, match=r"a class id is 1; expected one of \[0\]"):
        read_files(make_info_files({"bench": 0}, [1]))


@pytest.mark.parametrize(
    ("files", "expected_text"),
    [
        (VOTENET_FILES, "sunrgbd are assumed: 0=bed, 1=table"),
        (SCANNET_FILES, "scannet are assumed: 3=cabinet, 4=bed"),
        (make_info_files({}, [0]), "sunrgbd are assumed: 0=bed, 1=table"),
        (make_legacy_info_files([0]), "sunrgbd are assumed: 0=bed, 1=table"),
    ],
)
def test_assumed_class_names_are_listed_in_warning(files, expected_text):
    sample = read_files(files)[0]
    (warning,) = sample.warnings
    assert (sample.boxes[0].label, expected_text in warning) == ("bed", True)
    renamed_sample = read_files(files | {"dataset.json": {"rename": {"bed": "bench"}}})[0]
    assert renamed_sample.boxes[0].label == "bench"


@pytest.mark.parametrize("files", [VOTENET_FILES, SCANNET_FILES, make_info_files({"a": 0}, [0])])
def test_layout_states_frame_below_options(files):
    labels = load_first_labels(files)
    assert (labels.unit, labels.up) == ("m", "z")
    frame = read_files(files | {"dataset.json": {"unit": "ft"}}, up="y")[0].frame
    assert (frame.unit, frame.up) == ("ft", "y")


@pytest.mark.parametrize("protocol", range(2, 6))
def test_to_strings_decodes_random_names(protocol):
    rng = np.random.default_rng(protocol)
    names = ["".join(rng.choice(list("ab é椅"), length)) for length in rng.integers(1, 9, 6)]
    for value in (names, np.array(names), np.array(names, object), list(np.array(names))):
        assert pickles.to_strings(pickles.parse_pickle(pickle.dumps(value, protocol))) == names
    with pytest.raises(ValueError, match="dtype i8"):
        pickles.to_strings(pickles.parse_pickle(pickle.dumps(np.arange(3), protocol)))


def test_is_label_array_excludes_scans():
    scan_names = ["a_vert.npy", "a_pc.npz", "points/a.bin", "bbox.npy"]
    label_names = ["a_bbox.npy", "a_ins_label.npy", "a_sem_label.npy", "a_votes.npz"]
    label_names += ["a_axis_align_matrix.npy", "instance_mask/a.bin"]
    file_names = scan_names + label_names
    assert [name for name in file_names if is_label_array(PurePosixPath(name))] == label_names
