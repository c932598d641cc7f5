"""The Open Inference Protocol, tested with Triton's HTTP client."""

import gzip
import json
import random
from contextlib import closing

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from coteach3d.api.kserve.tensors import JSON_LENGTH_HEADER, parse_infer_request
from coteach3d.core.errors import ProblemError, TooLargeError
from support.files import RANDOM_POINTS

MODEL_NAME = "coteach3d"
INFER_PATH = "/v2/models/coteach3d/infer"


@pytest.fixture(scope="module")
def triton(service):
    with closing(InferenceServerClient(service.url.removeprefix("http://"))) as triton:
        yield triton


def make_inputs(array, input_name="points", is_binary=True):
    infer_input = InferInput(input_name, list(array.shape), np_to_triton_dtype(array.dtype))
    return [infer_input.set_data_from_numpy(array, binary_data=is_binary)]


def assert_matches_detect_response(result, detect_response):
    boxes = detect_response["boxes"]
    assert "bed" in [box["label"] for box in boxes]
    assert result.get_response()["model_version"] == str(detect_response["version"])
    assert result.as_numpy("labels").astype(str).tolist() == [box["label"] for box in boxes]
    assert result.as_numpy("scores").tolist() == pytest.approx([box["score"] for box in boxes])
    expected_boxes = [[*box["center"], *box["size"], box["yaw"]] for box in boxes]
    assert result.as_numpy("boxes").tolist() == expected_boxes


def test_metadata_describes_the_server_and_the_model(triton):
    assert (triton.is_server_live(), triton.is_server_ready()) == (True, True)
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    model_versions = [
        (MODEL_NAME, ""),
        (MODEL_NAME, "1"),
        (MODEL_NAME, "9"),
        (MODEL_NAME, "one"),
        ("resnet", ""),
    ]
    assert [
        triton.is_model_ready(model_name, version) for model_name, version in model_versions
    ] == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert triton.get_model_metadata(MODEL_NAME) == triton.get_model_metadata(MODEL_NAME, "1")
    assert triton.get_model_metadata(MODEL_NAME)["versions"] == ["1"]
    assert triton.get_model_config(MODEL_NAME, "1")["input"][0]["data_type"] == "TYPE_FP32"


@pytest.mark.parametrize("is_binary_input", [True, False])
@pytest.mark.parametrize("is_binary_output", [True, False])
def test_infer_matches_detect(triton, client, bedroom_scan, is_binary_input, is_binary_output):
    output_specs = triton.get_model_metadata(MODEL_NAME)["outputs"]
    outputs = [InferRequestedOutput(spec["name"], is_binary_output) for spec in output_specs]
    inputs = make_inputs(np.load(bedroom_scan), is_binary=is_binary_input)
    result = triton.infer(MODEL_NAME, inputs, outputs=outputs, request_id="née 7")
    assert_matches_detect_response(result, client.detect(bedroom_scan))
    assert result.get_response()["id"] == "née 7"
    for spec, output in zip(output_specs, result.get_response()["outputs"], strict=True):
        assert ("data" not in output) == is_binary_output
        assert (output["datatype"], output["shape"][1:]) == (spec["datatype"], spec["shape"][1:])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_infer_accepts_a_batch_of_one_with_extra_columns(triton, client, bedroom_scan, compression):
    points = np.pad(np.load(bedroom_scan), ((0, 0), (0, 1)))[None]
    result = triton.infer(
        MODEL_NAME,
        make_inputs(points),
        "1",
        request_compression_algorithm=compression,
        timeout=10**7,
    )
    assert_matches_detect_response(result, client.detect(bedroom_scan))


def test_infer_parameters_are_the_detect_options(triton, client, bedroom_scan, tmp_path):
    points_mm = (1000 * np.load(bedroom_scan)[:, [1, 2, 0]]).astype(np.int16)
    np.save(tmp_path / "scan.npy", points_mm)
    options = {"unit": "mm", "up": "y", "min_score": 0.1}
    detect_response = client.detect(tmp_path / "scan.npy", **options)
    assert_matches_detect_response(
        triton.infer(MODEL_NAME, make_inputs(points_mm), parameters=options), detect_response
    )
    file_inputs = make_inputs(np.array([(tmp_path / "scan.npy").read_bytes()], object), "file")
    assert_matches_detect_response(
        triton.infer(MODEL_NAME, file_inputs, parameters=options | {"format": "npy"}),
        detect_response,
    )


def test_infer_returns_rotations_for_a_tilted_scan(triton, client, bedroom_scan, tmp_path):
    pose = np.array([[1, 0, 0], [0, 0.8, -0.6], [0, 0.6, 0.8]])
    points = np.pad(np.load(bedroom_scan) @ pose, ((0, 0), (1, 0)))
    np.save(tmp_path / "scan.npy", points)
    options = {"pose": json.dumps(pose.tolist()), "columns": "id,x,y,z"}
    detect_response = client.detect(tmp_path / "scan.npy", **options)
    assert_matches_detect_response(
        result := triton.infer(MODEL_NAME, make_inputs(points), parameters=options), detect_response
    )
    assert result.as_numpy("rotations").tolist() == [
        box["rotation"] for box in detect_response["boxes"]
    ]


def test_infer_returns_empty_outputs_and_warnings(triton):
    points = np.vstack([RANDOM_POINTS, [np.nan] * 3])
    result = triton.infer(MODEL_NAME, make_inputs(points), parameters={"min_score": 1})
    assert (result.as_numpy("boxes").shape, result.as_numpy("labels").shape) == ((0, 7), (0,))
    assert b"finite" in result.as_numpy("warnings")[0]


@pytest.mark.parametrize(
    ("arguments", "status_code", "cause"),
    [
        ({"model_name": "resnet"}, "404", "The model name is coteach3d"),
        ({"model_version": "9"}, "404", "no version 9"),
        ({"model_version": "latest"}, "400", "valid integer"),
        ({"inputs": make_inputs(RANDOM_POINTS, "image")}, "400", "no input image"),
        (
            {"inputs": make_inputs(np.stack([RANDOM_POINTS, RANDOM_POINTS]))},
            "400",
            "one scan per request",
        ),
        ({"inputs": make_inputs(RANDOM_POINTS[:, :2])}, "400", "shape"),
        ({"inputs": make_inputs(RANDOM_POINTS > 0)}, "400", "datatype is BOOL"),
        ({"outputs": [InferRequestedOutput("masks")]}, "400", "no output masks"),
        ({"outputs": [InferRequestedOutput("scores", class_count=2)]}, "400", "classification"),
        ({"parameters": {"minscore": 0.1}}, "400", "minscore"),
    ],
)
def test_infer_error_names_its_cause(triton, arguments, status_code, cause):
    with pytest.raises(InferenceServerException) as error_info:
        triton.infer(**{"model_name": MODEL_NAME, "inputs": make_inputs(RANDOM_POINTS)} | arguments)
    assert error_info.value.status() == status_code
    assert cause in error_info.value.message()
    assert error_info.value.debug_details() is None, "the client could not read the error"


def test_infer_returns_400_for_malformed_requests(client):
    rng = random.Random(0)
    payload = RANDOM_POINTS.astype("<f4").tobytes()
    invalid_values = [
        None,
        -1,
        1.5,
        "x",
        [],
        [0],
        [[1], [1, 2]],
        [2**40, 2**40, 0],
        [10**400],
        {},
        ["\ud800"],
    ]
    for _ in range(200):
        is_binary = rng.random() < 0.5
        input_tensor = {"name": "points", "shape": list(RANDOM_POINTS.shape), "datatype": "FP32"}
        input_tensor |= (
            {"parameters": {"binary_data_size": len(payload)}} if is_binary else {"data": [1, 2, 3]}
        )
        input_tensor[rng.choice(["shape", "datatype", "data", "name"])] = rng.choice(
            invalid_values[1:]
        )
        json_bytes = json.dumps({"inputs": [input_tensor]}).encode()
        headers = {JSON_LENGTH_HEADER: str(rng.choice([len(json_bytes)] * 9 + [-1, 10**9, "x", 3]))}
        response = client.http.post(
            INFER_PATH, content=json_bytes + payload * is_binary, headers=headers
        )
        assert response.status_code == 400, (input_tensor, response.text)
        assert response.json()["error"]


def test_parse_infer_request_rejects_oversized_and_truncated_gzip():
    compressed_bytes = gzip.compress(b" " * 2000)
    headers = {"content-encoding": "gzip"}
    with pytest.raises(TooLargeError, match="decompressed body exceeds the limit"):
        parse_infer_request(compressed_bytes, headers, max_bytes=1000)
    with pytest.raises(ProblemError, match="truncated"):
        parse_infer_request(compressed_bytes[:-9], headers, max_bytes=5000)
