"""End-to-end tests of input file formats through the CLI, /detect and dry runs."""

import base64
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from coteach3d.cli.main import app
from coteach3d.core.geometry.rotations import make_axis_rotation
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.io.labels.schema import ScoredBox, boxes_to_array
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.simulation.halls import merge_room_scans
from coteach3d.core.simulation.scanner import simulate_scans
from support.files import (
    CRATE_BOX,
    RANDOM_POINTS,
    encode_in_all_formats,
    make_crate_files,
    make_ply_bytes,
    make_zip_bytes,
)
from support.models import load_starter_model
from support.service import run_test_service, wait_for_success

PNG_SIGNATURE = b"\x89PNG"
INVALID_DATASET_FILES = make_crate_files(
    c_ply=b"ply",
    c_json={"boxes": []},
    d_npy=encode_npy(RANDOM_POINTS),
    e_npy=encode_npy(RANDOM_POINTS),
    e_json=b"{",
    f_npy=encode_npy(RANDOM_POINTS),
    f_json={
        "boxes": [
            CRATE_BOX | {"label": " CRATE"},
            CRATE_BOX | {"label": "[箱]", "center": [9, 9, 9]},
        ]
    },
)


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def assert_reports_all_problems(report):
    problem_file_names = {problem["file"] for problem in report["problems"]}
    assert (report["ok"], problem_file_names) == (False, {"c.ply", "d.npy", "e.json", "f.json"})
    crate_class, empty_class = report["classes"]
    inside_mask = ((RANDOM_POINTS[:, :2] > 0.5) & (RANDOM_POINTS[:, :2] < 1.5)).all(1) & (
        RANDOM_POINTS[:, 2] < 1
    )
    assert (crate_class["boxes"], crate_class["points_per_box"]["median"]) == (3, inside_mask.sum())
    assert (empty_class["name"], empty_class["empty_boxes"], report["points"]) == (
        "[箱]",
        1,
        3 * len(RANDOM_POINTS),
    )


def test_inspect_reports_scan_statistics(tmp_path):
    (path := tmp_path / "scan.bin").write_bytes(RANDOM_POINTS.astype("<f4").tobytes())
    result = run_cli("inspect", path)
    assert result.exit_code == 1 and "`columns`" in result.output
    report = json.loads(run_cli("inspect", path, "--json", "--columns", 3).output)
    assert report["points"] == len(RANDOM_POINTS)
    np.testing.assert_allclose(
        [report["min"], report["max"]], [RANDOM_POINTS.min(0), RANDOM_POINTS.max(0)], 1e-6
    )
    (tmp_path / "scan.json").write_text(json.dumps({"boxes": [CRATE_BOX]}))
    assert (
        json.loads(run_cli("inspect", path, "--json", "--columns", 3).output)["classes"][0]["boxes"]
        == 1
    )


def test_inspect_reports_all_dataset_problems(tmp_path):
    (path := tmp_path / "d.zip").write_bytes(make_zip_bytes(INVALID_DATASET_FILES))
    assert_reports_all_problems(json.loads(run_cli("inspect", path, "--json").output))
    result = run_cli("inspect", path, "--picture", tmp_path / "d.png")
    assert result.exit_code == 1 and "[箱]" in result.output
    assert (tmp_path / "d.png").read_bytes().startswith(PNG_SIGNATURE)


def test_convert_is_atomic(tmp_path):
    for dataset_name, files in (
        ("good", make_crate_files()),
        ("bad", make_crate_files(b_ply=b"ply")),
    ):
        (source := tmp_path / f"{dataset_name}.zip").write_bytes(make_zip_bytes(files))
        run_cli("convert", source, tmp_path / dataset_name, "--to", "kitti")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.zip", "good", "good.zip"]
    assert json.loads(run_cli("inspect", tmp_path / "good", "--json").output)["format"] == "kitti"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_test_service(tmp_path_factory.mktemp("service")) as service:
        yield service


def post_file(service, endpoint_path, file_name, file_bytes, **options):
    return service.client.http.post(
        endpoint_path, files={"file": (file_name, file_bytes)}, data=options
    )


def parse_response_boxes(response):
    return boxes_to_array([ScoredBox(**box) for box in response.json()["boxes"]])


def test_detect_returns_same_boxes_for_all_formats(service):
    xyz = next(simulate_scans(1, 0, ["bed"])).scan.xyz[::2].round(3)
    expected_boxes = parse_response_boxes(post_file(service, "/detect", "s.npy", encode_npy(xyz)))
    assert len(expected_boxes)
    for file_name, file_bytes in encode_in_all_formats(xyz).items():
        response = post_file(
            service,
            "/detect",
            file_name,
            file_bytes,
            **{"columns": "4"} if file_name == "s.bin" else {},
        )
        np.testing.assert_allclose(
            parse_response_boxes(response), expected_boxes, atol=1e-3, err_msg=file_name
        )
    json_response = service.client.http.post("/detect", json={"points": xyz.tolist()})
    np.testing.assert_array_equal(parse_response_boxes(json_response), expected_boxes)
    tilt_rotation = make_axis_rotation(0, 0.4)
    posed_result = post_file(
        service,
        "/detect",
        "s.npy",
        encode_npy(xyz @ tilt_rotation),
        pose=str(tilt_rotation.tolist()),
    ).json()
    np.testing.assert_allclose(
        tilt_rotation @ posed_result["boxes"][0]["center"], expected_boxes[0, :3], atol=1e-3
    )
    assert posed_result["pose"] == tilt_rotation.tolist() and "rotation" in posed_result["boxes"][0]


def test_detect_rejects_invalid_files_by_name(service):
    files = encode_in_all_formats(RANDOM_POINTS[:200])
    invalid_files = [
        (file_name, file_bytes)
        for file_name, content in files.items()
        for file_bytes in (b"", content[:9], files["s.npy"][:-9])
    ]
    for file_name, file_bytes in [
        *invalid_files,
        ("s.ply", make_ply_bytes(RANDOM_POINTS, declared_count=4 * 10**9)),
    ]:
        response = post_file(service, "/detect", file_name, file_bytes)
        assert (response.status_code, response.json()["file"]) == (422, file_name)


def test_detect_matches_library_on_tiled_scan(service):
    scan = merge_room_scans(list(simulate_scans(9, 0))).scan
    expected_boxes = boxes_to_array(
        detect_objects(Engine(load_starter_model()), scan, min_score=0.7).boxes
    )
    first_response, second_response = (
        post_file(service, "/detect", "s.npy", encode_npy(scan.xyz)) for _ in range(2)
    )
    assert first_response.content == second_response.content and len(expected_boxes) > 10
    # The service may multiply in bfloat16.
    assert (
        np.abs(expected_boxes[:, None, :3] - parse_response_boxes(first_response)[:, :3])
        .max(2)
        .min(1)
        .max()
        < 0.1
    )


def test_dry_run_reports_problems_without_creating_job(service):
    def post_dry_run(files, **options):
        response = post_file(
            service, "/classes", "d.zip", make_zip_bytes(files), dry_run="true", **options
        )
        assert response.status_code == 200
        return response.json()

    initial_jobs = service.client.list_jobs()
    report = post_dry_run(INVALID_DATASET_FILES)
    assert_reports_all_problems(report)
    assert report["previews"][0]["name"] == "f.json"
    assert base64.b64decode(report["picture"].partition(",")[2]).startswith(PNG_SIGNATURE)
    assert post_dry_run(make_crate_files(), classes="crate")["ok"]
    causes = [
        problem["cause"] for problem in post_dry_run(make_crate_files(), classes="bed")["problems"]
    ]
    assert "no boxes of class 'bed'" in causes[0] and "already exists" in causes[1]
    assert service.client.list_jobs() == initial_jobs


@pytest.mark.slow
def test_labelcloud_export_of_tiled_scan_trains_and_evaluates(service, tmp_path):
    client = service.client
    hall = merge_room_scans(list(simulate_scans(16, 1, ["plant", "chair"], ["plant"])))
    dataset_path = write_dataset(tmp_path / "hall.zip", [hall], "labelcloud")
    job = wait_for_success(
        client, client.learn(dataset_path, ["plant"], steps=150, promote="never")
    )
    metrics = wait_for_success(client, client.evaluate(job["version"], dataset_path))["metrics"]
    plant_metrics = metrics["classes"]["plant"]
    assert plant_metrics["boxes"] == sum(box.label == "plant" for box in hall.boxes)
    assert plant_metrics["ap25"] > 50
