"""Dry runs, and their agreement with `inspect` and with job submission."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.core.geometry.frames import METRES_PER_UNIT
from coteach3d.core.io.datasets import reader
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.settings import Settings
from coteach3d.core.validation.report import inspect_path
from support.files import CRATE_BOX, RANDOM_POINTS, make_crate_files, make_zip_bytes
from support.frames import LEVEL_XYZ
from support.views import make_piano_files

EMPTY_BOX = CRATE_BOX | {"center": [9, 9, 9]}
TILTED_BOX = CRATE_BOX | {"rotation": [[1, 0, 0], [0, 0.8, -0.6], [0, 0.6, 0.8]]}
# Two points of one 3 cm voxel, and a box that contains their centroid but neither of them.
VOXEL_POINTS = np.array([[1, 1, 2.5], [1.005, 1, 2.5]])
CENTROID_BOX = CRATE_BOX | {"center": [1.0025, 1, 2.5], "size": [0.003, 1, 0.5]}
PROBLEM_FIELDS = ("file", "cause", "remedy")


def make_labels(*boxes):
    return {"boxes": list(boxes)}


def make_centroid_files(*boxes):
    points = np.vstack([RANDOM_POINTS, VOXEL_POINTS])
    return make_crate_files(a_npy=encode_npy(points), a_json=make_labels(*boxes))


# Each dataset's files, and a substring of its only warning or None.
VALID_DATASETS = {
    "no warning": (make_crate_files(), None),
    "empty box": (make_crate_files(a_json=make_labels(CRATE_BOX, EMPTY_BOX)), "contains no points"),
    "only a voxel centroid": (make_centroid_files(CRATE_BOX, CENTROID_BOX), "contains no points"),
    "tilted box": (make_crate_files(a_json=make_labels(TILTED_BOX)), "is tilted"),
    "other class": (
        make_crate_files(a_json=make_labels(EMPTY_BOX | {"label": "bin"})),
        "not read: bin (1)",
    ),
    "feet": (
        make_crate_files(
            a_npy=encode_npy(LEVEL_XYZ / METRES_PER_UNIT["ft"]),
            a_json=make_labels() | {"unit": "m"},
        ),
        "try unit=ft",
    ),
    "unreadable colour": (
        make_crate_files(
            a_npy=None,
            a_npz=make_zip_bytes({"points.npy": encode_npy(RANDOM_POINTS), "colors.npy": b"?"}),
        ),
        None,
    ),
}
# Each dataset's files, and a substring of its only problem.
INVALID_DATASETS = {
    "unreadable scan": (make_crate_files(b_ply=b"ply"), "cannot be read"),
    "empty boxes": (
        make_crate_files(a_json=make_labels(EMPTY_BOX, EMPTY_BOX)),
        "contain no points",
    ),
    "only voxel centroids": (make_centroid_files(CENTROID_BOX, CENTROID_BOX), "contain no points"),
    "tilted boxes": (make_crate_files(a_json=make_labels(TILTED_BOX, TILTED_BOX)), "are tilted"),
    "no boxes": (make_crate_files(a_json=make_labels(), b_json=make_labels()), "no boxes"),
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"))
    with TestClient(create_app(settings), "http://127.0.0.1") as http:
        yield http


def post_dataset(http, files, path="/classes", validation_files=None, **options):
    parts = {"file": make_zip_bytes(files)}
    if validation_files:
        parts["validation"] = make_zip_bytes(validation_files)
    return http.post(path, files=parts, data=options)


def post_dry_run(http, files, *arguments, **options):
    response = post_dataset(http, files, *arguments, dry_run=True, **options)
    assert response.status_code == 200, response.text
    return response.json()


def assert_dry_run_matches_inspection(http, directory, files):
    """Compare the two reports on `files` for class crate, and return the dry run's."""
    path = directory / "dataset.zip"
    path.write_bytes(make_zip_bytes(files))
    expected = json.loads(inspect_path(path, DatasetOptions(), ["crate"]).model_dump_json())
    report = post_dry_run(http, files, classes="crate")
    assert {key: value for key, value in report.items() if key != "picture"} == expected
    return report


@pytest.mark.parametrize(("files", "warning"), VALID_DATASETS.values(), ids=VALID_DATASETS)
def test_inspect_dry_run_and_submission_agree_on_warnings(http, tmp_path, files, warning):
    report = assert_dry_run_matches_inspection(http, tmp_path, files)
    assert report["problems"] == []
    assert [warning in message for message in report["warnings"]] == ([True] if warning else [])
    response = post_dataset(http, files, classes="crate")
    assert (response.status_code, response.json()["warnings"]) == (202, report["warnings"])


@pytest.mark.parametrize(("files", "cause"), INVALID_DATASETS.values(), ids=INVALID_DATASETS)
def test_inspect_dry_run_and_submission_agree_on_problems(http, tmp_path, files, cause):
    (problem,) = assert_dry_run_matches_inspection(http, tmp_path, files)["problems"]
    assert cause in problem["cause"]
    response = post_dataset(http, files, classes="crate")
    assert response.status_code == 422
    assert response.json()["type"] == f"urn:coteach3d:error:{problem.pop('code')}"
    assert {field_name: response.json().get(field_name) for field_name in PROBLEM_FIELDS} == problem


def test_dry_run_reports_problems_of_labelled_classes(http):
    labels = make_labels(EMPTY_BOX, EMPTY_BOX, EMPTY_BOX | {"label": "bed"})
    report = post_dry_run(http, make_crate_files(a_json=labels), classes="crate", labelled="bed")
    crate_problem, bed_problem = report["problems"]
    assert "class 'crate' contain no points" in crate_problem["cause"]
    assert "class 'bed' contain no points" in bed_problem["cause"]


def test_dry_run_reports_problems_of_both_datasets(http):
    validation_files = make_crate_files(a_json=make_labels(EMPTY_BOX), b_ply=b"ply")
    report = post_dry_run(
        http, make_crate_files(a_json=b"{"), validation_files=validation_files, classes="crate"
    )
    assert [
        (problem["file"], problem["cause"].startswith("in the validation dataset, "))
        for problem in report["problems"]
    ] == [("a.json", False), ("a.json", True), ("b.ply", True)]


def test_dry_run_lists_validation_dataset_problem_once(http):
    validation_files = make_crate_files(b_ply=b"ply")
    report = post_dry_run(
        http, make_crate_files(), validation_files=validation_files, classes="crate"
    )
    assert [problem["file"] for problem in report["problems"]] == ["b.ply"]


def test_dry_run_reports_every_miscalibrated_scan(http):
    files = make_piano_files(2, camera_from_scan=np.diag([1, -1, -1]).tolist())
    report = post_dry_run(http, files, classes="piano", supervision="2d")
    assert [problem["file"] for problem in report["problems"]] == ["00000.json", "00001.json"]


def test_evaluation_dry_run_validates_only_classes_of_version(http):
    files = make_crate_files(
        a_json=make_labels(CRATE_BOX | {"label": "bed"}), b_json=make_labels(EMPTY_BOX)
    )
    report = post_dry_run(http, files, "/models/1/evaluate")
    response = post_dataset(http, files, "/models/1/evaluate")
    assert (report["problems"], response.status_code) == ([], 202)
    assert report["warnings"] == response.json()["warnings"]


@pytest.mark.parametrize("options", [{"unit": "m", "up": "z"}, {}])
def test_dry_run_parses_each_scan_once(http, monkeypatch, options):
    read_scan = Mock(wraps=reader.read_scan)
    monkeypatch.setattr(reader, "read_scan", read_scan)
    assert post_dry_run(http, make_crate_files(), classes="crate", **options)["ok"]
    file_names = [call.args[2] for call in read_scan.call_args_list]
    assert sorted(file_names) == ["a.npy", "b.ply"]
