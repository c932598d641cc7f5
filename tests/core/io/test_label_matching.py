"""Matching of scans with label files: meshes, unrecognised labels and SUSTechPOINTS' variants."""

import io

import pytest

from coteach3d.core.io.archives import open_zip_members
from coteach3d.core.io.datasets.reader import DatasetReader
from coteach3d.core.io.datasets.sustechpoints import build_label_document
from coteach3d.core.io.labels.schema import Box, boxes_to_array
from coteach3d.core.io.scans.load import encode_npy
from support.files import CRATE_BOX, RANDOM_POINTS, make_text_bytes, make_zip_bytes

SCAN = encode_npy(RANDOM_POINTS)
LABELS = {"boxes": [CRATE_BOX]}
TRIANGLE_OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"


def read_files(files):
    """Return the samples of the dataset `files`, and its problems as text."""
    with open_zip_members(io.BytesIO(make_zip_bytes(files)), "d.zip") as members:
        reader = DatasetReader(members)
        return list(reader), list(map(str, reader.problems))


@pytest.mark.parametrize("box_count", [0, 1])
def test_sustechpoints_reader_accepts_fusion_labels(box_count):
    boxes = [Box(**CRATE_BOX)] * box_count
    document = {"scene": "s", "frame": "0", "objs": build_label_document(boxes)}
    (sample,), problems = read_files({"s/lidar/0.npy": SCAN, "s/label/0.json": document})
    assert (sample.format, problems) == ("sustechpoints", [])
    assert boxes_to_array(sample.boxes) == pytest.approx(boxes_to_array(boxes))


@pytest.mark.parametrize("mesh_name", ["b.obj", "b.glb", "b.stl", "a.obj", "a.glb"])
@pytest.mark.parametrize("scan_file", [{"a.npy": SCAN}, {"a.txt": make_text_bytes(RANDOM_POINTS)}])
def test_mesh_beside_labelled_scans_is_skipped_with_warning(mesh_name, scan_file):
    (sample,), problems = read_files(scan_file | {"a.json": LABELS, mesh_name: TRIANGLE_OBJ})
    assert (len(sample.scan.xyz), problems) == (len(RANDOM_POINTS), [])
    (warning,) = sample.warnings
    assert warning.startswith(mesh_name) and "not read as a scan" in warning


def test_mesh_dataset_requires_label_file_for_each_mesh():
    files = {"a.obj": TRIANGLE_OBJ, "a.txt": "notes\n", "a.json": LABELS, "b.obj": TRIANGLE_OBJ}
    (sample,), (problem,) = read_files(files)
    assert len(sample.boxes) == 1
    assert problem.startswith("b.obj: the scan has no label file")


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("output/all.json", {"cuboids": [{"position": [1, 2, 3]}]}),
        ("a.xml", "<annotation><object/></annotation>"),
        ("gt/a.txt", "crate,1,1,1,2,1,0.5,0\n"),
    ],
)
def test_missing_label_problem_names_unrecognised_label_file(path, content):
    _, (problem,) = read_files({"a.npy": SCAN, path: content})
    assert f"no label file a.json; {path} looks like labels" in problem


def test_missing_label_problem_prefers_file_with_same_stem():
    files = {f"{stem}.npy": SCAN for stem in "ab"}
    _, problems = read_files(files | {f"out/{stem}.json": {"cuboids": []} for stem in "ab"})
    assert ["out/a.json" in problems[0], "out/b.json" in problems[1]] == [True, True]


def test_missing_label_problem_does_not_name_other_files():
    files = {
        "a.npy": SCAN,
        "a.json": LABELS,
        "b.npy": SCAN,
        "README.txt": "Labels of 2 scans, with boxes\n",
        "dataset.json": {"rename": {"box": "crate"}},
        "camera.json": {"fx": 500},
        "calib/b.txt": "R_rect 1 0 0 0 1 0 0 0 1\n",
    }
    _, (problem,) = read_files(files)
    assert "b.npy: the scan has no label file b.json. " in problem
