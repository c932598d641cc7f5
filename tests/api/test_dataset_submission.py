"""The dry run and the submission of datasets with unread, duplicate or missing content."""

import json

import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.client.client import _join_class_names
from coteach3d.core.settings import Settings
from support.files import CRATE_BOX, make_crate_files, make_zip_bytes


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"))
    with TestClient(create_app(settings), "http://127.0.0.1") as http:
        yield http


def post_dataset(http, zip_bytes, **options):
    return http.post("/classes", files={"file": zip_bytes}, data=options)


def test_job_warns_of_nested_archive(http):
    zip_bytes = make_zip_bytes(make_crate_files(more_zip=b""))
    for dry_run in (True, False):
        response = post_dataset(http, zip_bytes, classes="crate", dry_run=dry_run)
        assert response.json()["warnings"] == [
            "nested archives are not read until extracted: more.zip"
        ]


@pytest.mark.parametrize(
    ("zip_bytes", "cause"),
    [
        (make_zip_bytes(make_crate_files())[:1000], "the zip is truncated"),
        (
            make_zip_bytes(
                make_crate_files(a_json=f'{{"boxes": [{json.dumps(CRATE_BOX)}], "boxes": []}}')
            ),
            "the key `boxes` appears twice",
        ),
        (
            make_zip_bytes(make_crate_files() | {"./a.json": {"boxes": []}}),
            "the dataset has two files with this path",
        ),
    ],
    ids=["truncated zip", "duplicate key", "duplicate entry"],
)
def test_dry_run_and_submission_name_the_cause(http, zip_bytes, cause):
    (problem,) = post_dataset(http, zip_bytes, classes="crate", dry_run=True).json()["problems"]
    assert problem["cause"].startswith(cause)
    response = post_dataset(http, zip_bytes, classes="crate")
    assert (response.status_code, response.json()["cause"]) == (422, problem["cause"])


def test_job_learns_class_with_comma(http):
    labels = {"boxes": [CRATE_BOX | {"label": "crate, big"}]}
    zip_bytes = make_zip_bytes(make_crate_files(a_json=labels))
    class_names = ["crate, big", "crate"]
    job = post_dataset(http, zip_bytes, classes=_join_class_names(class_names)).json()
    assert job["classes"] == class_names
    problem = post_dataset(http, zip_bytes, classes="crate, big").json()
    assert '"crate, big" (1)' in problem["remedy"]


def test_dry_run_without_classes_requires_a_box(http):
    files = make_crate_files(a_json={"boxes": []}, b_json={"boxes": []})
    report = post_dataset(http, make_zip_bytes(files), dry_run=True).json()
    assert [problem["cause"] for problem in report["problems"]] == ["no label file contains a box"]
