"""Estimated frames in /detect, /preview, dry runs, the inference protocol and OpenAPI."""

import json
from contextlib import closing

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException

from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.schemas.frames import compute_tilt_degrees
from support.files import make_zip_bytes
from support.frames import (
    BLANK_XYZ,
    DEPTH_INTRINSICS,
    LEVEL_XYZ,
    QUATERNION,
    TILT_DEGREES,
    TILTED_MM_XYZ,
    WORLD_FROM_SCAN,
    assert_box_fits_tilted_bed,
    make_depth_png,
)
from support.service import NO_WORKER_COMMAND, run_test_service


@pytest.fixture(scope="module")
def service(service_directory):
    with run_test_service(service_directory, command=NO_WORKER_COMMAND) as running_service:
        yield running_service


def post_scan(client, xyz, path="/detect", **options):
    response = client.http.post(path, files={"file": ("s.npy", encode_npy(xyz))}, data=options)
    assert response.status_code == 200, response.text
    return response.json()


def run_inference(service, xyz, **parameters):
    tensor = InferInput("points", list(xyz.shape), "FP64").set_data_from_numpy(xyz)
    with closing(InferenceServerClient(service.url.removeprefix("http://"))) as triton:
        return triton.infer("coteach3d", [tensor], parameters=parameters)


def test_detect_estimates_unit_and_tilt(client):
    response = post_scan(client, TILTED_MM_XYZ)
    assert (response["unit"], response["up"], response["warnings"]) == ("mm", "z", [])
    assert response["estimated"] == ["unit", "up", "pose"]
    assert compute_tilt_degrees("z", response["pose"]) == pytest.approx(TILT_DEGREES, abs=1)
    bed = next(box for box in response["boxes"] if box["label"] == "bed")
    assert_box_fits_tilted_bed(bed["center"], bed["size"], bed["rotation"])
    assert post_scan(client, TILTED_MM_XYZ, unit="auto", up="auto") == response


def test_detect_rejects_wrong_default_depth_scale(client):
    files = {"file": ("depth.png", make_depth_png(10_000))}
    options = {"intrinsics": DEPTH_INTRINSICS}
    response = client.http.post("/detect", files=files, data=options)
    problem = response.json()
    assert (response.status_code, problem["type"]) == (422, "urn:coteach3d:error:ambiguous-frame")
    assert problem["remedy"].startswith("Set `depth_scale`")
    response = client.http.post("/detect", files=files, data=options | {"depth_scale": 10_000})
    assert (response.json()["up"], response.json()["estimated"]) == ("-y", ["up"])


def test_blank_scan_has_no_boxes_and_an_empty_preview(client):
    response = post_scan(client, BLANK_XYZ)
    assert (response["boxes"], response["estimated"]) == ([], [])
    assert "no finite points" in response["warnings"][0]
    preview = post_scan(client, BLANK_XYZ, "/preview")
    assert (preview["total"], preview["points"]) == (0, [])


def test_dry_run_reports_estimated_frame_of_each_file(client):
    files = {
        "level.npy": encode_npy(LEVEL_XYZ * 1000),
        "level.json": b'{"boxes": [], "unit": "mm"}',
        "tilted.npy": encode_npy(TILTED_MM_XYZ),
        "tilted.json": b'{"boxes": []}',
    }
    response = client.http.post(
        "/classes", files={"file": make_zip_bytes(files)}, data={"dry_run": True}
    )
    level_file, tilted_file = response.json()["files"]
    assert (level_file["estimated"], "pose" in level_file) == (["up"], False)
    assert (tilted_file["unit"], tilted_file["estimated"]) == ("mm", ["unit", "up", "pose"])
    np.testing.assert_allclose(tilted_file["pose"], WORLD_FROM_SCAN, atol=0.02)


def test_infer_returns_estimated_frame_as_reusable_parameters(service):
    result = run_inference(service, TILTED_MM_XYZ)
    parameters = result.get_response()["parameters"]
    assert parameters.pop("tilt_degrees") == pytest.approx(TILT_DEGREES, abs=1)
    assert parameters.pop("estimated") == "unit,up,pose"
    assert (parameters["unit"], parameters["up"]) == ("mm", "z")
    bed_index = result.as_numpy("labels").tolist().index(b"bed")
    box = result.as_numpy("boxes")[bed_index]
    assert_box_fits_tilted_bed(box[:3], box[3:6], result.as_numpy("rotations")[bed_index])

    declared_result = run_inference(service, TILTED_MM_XYZ, **parameters)
    assert declared_result.get_response()["parameters"] == parameters | {"estimated": ""}
    np.testing.assert_array_equal(declared_result.as_numpy("boxes"), result.as_numpy("boxes"))


def test_infer_omits_pose_of_level_scan(service):
    parameters = run_inference(service, LEVEL_XYZ, unit="m").get_response()["parameters"]
    assert parameters == {"unit": "m", "up": "z", "estimated": "up"}


def test_infer_returns_empty_outputs_for_blank_scan(service):
    result = run_inference(service, BLANK_XYZ)
    assert result.as_numpy("boxes").shape == (0, 7)
    assert b"no finite points" in result.as_numpy("warnings")[0]


def test_infer_rejects_up_that_conflicts_with_quaternion(service):
    with pytest.raises(InferenceServerException, match="conflicts with up=y"):
        run_inference(service, TILTED_MM_XYZ, pose=json.dumps(QUATERNION), up="y")


def test_openapi_documents_auto_quaternion_and_estimated(client):
    document = client.http.get("/openapi.json").json()
    for path in ("/detect", "/preview", "/classes", "/models"):
        for content in document["paths"][path]["post"]["requestBody"]["content"].values():
            properties = content["schema"]["properties"]
            assert "auto" in properties["unit"]["anyOf"][0]["enum"]
            assert "auto" in properties["up"]["anyOf"][0]["enum"]
            required_keys = [variant.get("required") for variant in properties["pose"]["anyOf"]]
            assert required_keys.count(["x", "y", "z", "w"]) == 1
    estimated_schema = document["components"]["schemas"]["DetectReply"]["properties"]["estimated"]
    assert estimated_schema["items"]["enum"] == ["unit", "up", "pose"]
