"""Unknown, misplaced and conflicting options, against a server process that has no worker."""

import json
import os
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException

from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.client import Client
from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.local import Detector
from support.files import CRATE_BOX, RANDOM_POINTS, make_crate_files, make_zip_bytes
from support.service import NO_WORKER_COMMAND, run_test_service

COMMA_CLASS = "crate, large"
SCAN_FILES = {"file": ("scan.npy", encode_npy(RANDOM_POINTS))}
DATASET_FILE = (
    "dataset.zip",
    make_zip_bytes(
        make_crate_files(a_json={"boxes": [CRATE_BOX, CRATE_BOX | {"label": COMMA_CLASS}]})
    ),
)
INFER_PATH = "/v2/models/coteach3d/infer"
INPUT_TENSOR = {
    "name": "points",
    "datatype": "FP64",
    "shape": list(RANDOM_POINTS.shape),
    "data": RANDOM_POINTS.ravel().tolist(),
}
PATH_VALUES = {"id": "absent", "version": 9, "sha256": "0" * 64, "model": "coteach3d"}


@pytest.fixture(scope="module")
def service(service_directory):
    with run_test_service(service_directory, command=NO_WORKER_COMMAND) as running_service:
        yield running_service


@pytest.fixture
def dataset_path(tmp_path):
    (path := tmp_path / DATASET_FILE[0]).write_bytes(DATASET_FILE[1])
    return path


def make_dataset_request(**fields):
    return {"files": {"file": DATASET_FILE}, "data": {"classes": "crate", **fields}}


def get_problem_detail(response):
    assert response.status_code == 422, response.text
    assert response.headers["content-type"] == "application/problem+json"
    return response.json()["detail"]


def list_operations(client):
    for path, operations in client.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            yield method, path.format(**PATH_VALUES), operation


def run_cli(service, *arguments, **variables):
    command = [*CLI_COMMAND, *map(str, arguments), "--url", service.url]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )


def test_every_route_rejects_an_unknown_query_parameter(client):
    operations = list(list_operations(client))
    assert len(operations) > 30
    for method, path, _ in operations:
        response = client.http.request(method, path, params={"colour": "red"})
        assert response.status_code == (400 if path.startswith("/v2") else 422), (method, path)
        assert "'colour'" in response.text, (method, path)


def test_every_declared_query_parameter_is_known_and_takes_one_value(client):
    parameters = [
        (method, path, parameter["name"])
        for method, path, operation in list_operations(client)
        for parameter in operation.get("parameters", ())
        if parameter["in"] == "query"
    ]
    assert ("get", "/jobs", "limit") in parameters
    for method, path, name in parameters:
        detail = get_problem_detail(client.http.request(method, f"{path}?{name}=1&{name}=2"))
        assert f"`{name}` is set twice, to '1' and to '2'" in detail
        assert name in detail.partition("The valid names are")[2]


def test_valid_queries_probes_and_console_files_succeed(client):
    for path in (
        "/jobs?status=failed&limit=1&after=5",
        "/jobs?limit=1&limit=1",
        "/models?limit=1000",
        "/healthz",
        "/readyz",
        "/?source=bookmark",
        "/console/main.js?v=2",
    ):
        assert client.http.get(path).status_code == 200, path
    families = text_string_to_metric_families(client.http.get("/metrics").text)
    assert "coteach3d_jobs" in [family.name for family in families]


@pytest.mark.parametrize(
    ("request_line", "request_options", "nearest_name", "other_name"),
    [
        ("GET /jobs?staus=failed", {}, "status", "after"),
        ("POST /detect?minscore=0.1", {"files": SCAN_FILES}, "min_score", "pose"),
        ("POST /detect", {"files": SCAN_FILES, "data": {"UNIT": "m"}}, "unit", "version"),
        ("POST /preview", {"files": SCAN_FILES, "data": {"units": "mm"}}, "unit", "format"),
        ("POST /rollback", {"json": {"reasn": "x"}}, "reason", "expected_active"),
        ("POST /uploads", {"json": {"file": ["a"]}}, "files", "files"),
        ("POST /classes/retire", {"data": {"class": "bed"}}, "classes", "promote"),
        ("POST /classes", {"json": {"classes": "a", "sorce": "s3://b/c"}}, "source", "validation"),
        ("POST /classes", {"content": b'{"sorce": "s3://b/c"}'}, "source", "steps"),
        ("POST /classes", {"files": {"fil": DATASET_FILE}}, "file", "source"),
        (
            "POST /classes?classes=crate",
            {"files": {"file": DATASET_FILE, "validaton": DATASET_FILE}},
            "validation",
            "replay",
        ),
        ("POST /models", make_dataset_request(step=3), "steps", "preset"),
        ("POST /classes", make_dataset_request(settings='{"batchsize": 2}'), "batch_size", "seed"),
        (
            "POST /classes",
            make_dataset_request(settings='{"augmentation": {"miror": false}}'),
            "mirror",
            "stretch",
        ),
        (
            "POST /classes",
            make_dataset_request(settings='{"distillation": {"targets": {"centre": 1}}}'),
            "center",
            "votes",
        ),
    ],
)
def test_misspelt_option_error_has_the_nearest_and_the_valid_names(
    client, request_line, request_options, nearest_name, other_name
):
    response = client.http.request(*request_line.split(), **request_options)
    suggestion, _, valid_names = get_problem_detail(response).partition("The valid names are")
    assert f"the nearest name is `{nearest_name}`" in suggestion
    assert {nearest_name, other_name} <= set(re.findall(r"\w+", valid_names))
    assert response.json()["type"].endswith(":invalid-option")


@pytest.mark.parametrize("name", ["", "\ud800", "{cause}", "\0", "x" * 100_000], ids=range(5))
def test_unknown_option_error_is_short_for_any_name(client, name):
    for fields in ({name: 1}, {"source": "s3://b/c", "settings": {name: 1}}):
        detail = get_problem_detail(client.http.post("/classes", content=json.dumps(fields)))
        assert f"unknown option {name[:100]!r}" in detail
        assert len(detail) < 1000


@pytest.mark.parametrize("path", ["/classes", "/models"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"steps": 3, "settings": '{"steps": 20}'}, "to 3 and in `settings` to 20"),
        (
            {"method": "freeze", "settings": '{"method": "branch"}'},
            "to 'freeze' and in `settings` to 'branch'",
        ),
        ({"settings": '{"steps": 3, "steps": 20}'}, "`steps` appears twice"),
        ({"validation": "held-out.zip"}, "`validation` is set twice, or is text"),
    ],
)
def test_conflicting_training_options_queue_no_job(client, path, fields, cause):
    jobs = client.list_jobs()
    assert cause in get_problem_detail(client.http.post(path, **make_dataset_request(**fields)))
    assert client.list_jobs() == jobs


def test_json_body_with_a_repeated_key_is_rejected(client):
    body = b'{"expected_active": 2, "expected_active": 1}'
    assert "appears twice" in get_problem_detail(client.http.post("/rollback", content=body))


@pytest.mark.parametrize(
    "fields",
    [
        {"steps": 3, "settings": {"steps": 3}},
        {"steps": 3, "settings": {"steps": None}},
        {"settings": {"steps": 3}},
        {"steps": 3, "method": "finetune", "settings": {"seed": 1}},
    ],
)
def test_consistent_training_options_queue_a_job(client, dataset_path, fields):
    assert client.learn(dataset_path, ["crate"], **fields)["steps"] == 3


def test_classes_names_a_class_with_a_comma(client):
    request = make_dataset_request(classes=f'"{COMMA_CLASS}"')
    job = client.http.post("/classes?classes=crate", **request).json()
    assert job["classes"] == ["crate", COMMA_CLASS]


def test_classes_merges_the_query_with_a_json_list(client):
    response = client.http.post("/classes/retire?classes=bed", json={"classes": [COMMA_CLASS]})
    assert response.json()["cause"] == f"version 1 has no class '{COMMA_CLASS}'"


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"parameters": {"minscore": 1}}, "the nearest name is `min_score`. The valid names are"),
        ({"parameters": {"\ud800": 1}}, r"unknown parameter '\ud800'"),
        ({"paramters": {"min_score": 1}}, "the nearest name is `parameters`"),
        ({"min_score": 1}, "Set `min_score` in `parameters`"),
        ({"version": 77}, "versions/N/infer"),
        ({"inputs": [INPUT_TENSOR | {"parameters": {"unit": "mm"}}]}, "Set `unit` in `parameters`"),
    ],
)
def test_infer_rejects_misspelt_and_misplaced_options(client, members, cause):
    body = json.dumps({"inputs": [INPUT_TENSOR]} | members)
    response = client.http.post(INFER_PATH, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_infer_ignores_the_members_that_clients_add(client):
    input_tensor = INPUT_TENSOR | {"parameters": {"content_type": "np"}}
    body = {"inputs": [input_tensor], "model_name": "coteach3d", "model_version": "1"}
    body["parameters"] = {"unit": "m", "up": "z"}
    assert client.http.post(INFER_PATH, json=body).json()["model_version"] == "1"


def test_tritonclient_infers_and_reads_a_query_error(service):
    tensor = InferInput("points", RANDOM_POINTS.shape, "FP64").set_data_from_numpy(RANDOM_POINTS)
    parameters = {"min_score": 1, "unit": "m", "up": "z"}
    with InferenceServerClient(service.url.removeprefix("http://")) as triton:
        assert triton.is_server_ready()
        result = triton.infer("coteach3d", [tensor], parameters=parameters)
        assert result.as_numpy("boxes").shape == (0, 7)
        with pytest.raises(InferenceServerException, match="'min_score'"):
            triton.infer("coteach3d", [tensor], query_params={"min_score": 1})


def test_client_reports_misspelt_and_conflicting_options(service, dataset_path):
    with Client(service.url, progress=False) as client:
        with pytest.raises(BadInputError, match="the nearest name is `min_score`"):
            client.detect(RANDOM_POINTS, minscore=0.1)
        with pytest.raises(BadInputError, match="`steps` is set twice"):
            client.learn(dataset_path, "crate", steps=3, settings={"steps": 20})
        assert list(client.jobs("failed")) == []


def test_learn_command_names_a_class_with_a_comma(service, dataset_path):
    flags = ("--classes", f'"{COMMA_CLASS}"', "--classes", "crate", "--no-wait", "--json")
    result = run_cli(service, "learn", dataset_path, *flags)
    assert json.loads(result.stdout)["classes"] == [COMMA_CLASS, "crate"]


def test_learn_command_prints_the_nearest_setting(service, dataset_path):
    flags = ("--classes", "crate", "--settings", '{"batchsize": 2}')
    result = run_cli(service, "learn", dataset_path, *flags)
    assert result.returncode == 1
    assert "the nearest name is `batch_size`. The valid names are" in result.stderr


def test_client_command_rejects_an_unknown_variable(service):
    result = run_cli(service, "models", COTEACH3D_ULR=service.url)
    assert (result.returncode, result.stdout) == (1, "")
    assert "COTEACH3D_ULR; the nearest name is COTEACH3D_URL" in result.stderr


@pytest.mark.parametrize("file_name", ["m.onnx", "m.PT", "m.v2.pth"])
def test_export_command_rejects_the_suffix_of_another_format(service, tmp_path, file_name):
    result = run_cli(service, "export", tmp_path / file_name)
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "written only as safetensors" in result.stderr


def test_export_command_accepts_a_suffix_that_names_no_format(service, client, tmp_path):
    assert run_cli(service, "export", tmp_path / "site.v2").returncode == 0
    assert (tmp_path / "site.v2").read_bytes() == client.http.get("/models/1/export").content


def post_json_scan(client, query="", **members):
    return client.http.post(f"/detect?{query}", json={"points": RANDOM_POINTS.tolist(), **members})


@pytest.mark.parametrize(
    ("query", "members", "cause"),
    [
        ("", {"min_score": 0.1}, "`min_score` is not read from a JSON scan"),
        ("", {"version": 77}, "`version` is not read from a JSON scan"),
        ("", {"Version": "77"}, "`version` is not read from a JSON scan"),
        ("", {"pose": [0, -1, 0, 1, 0, 0, 0, 0, 1]}, "`pose` is not read from a JSON scan"),
        ("", {"depth_scale": 5000}, "`depth_scale` is not read from a JSON scan"),
        ("", {"min_score": 2}, "min_score: Input should be less than or equal to 1"),
        ("", {"minscore": 0.1}, "the nearest name is `min_score`"),
        ("min_score=0.2", {"min_score": 0.1}, "`min_score` is set twice"),
        ("unit=m", {"unit": "mm"}, "`unit` is set twice"),
        ("", {"unit": "m", "units": "mm"}, "`unit` is set twice"),
    ],
)
def test_detect_rejects_an_option_beside_json_points(client, query, members, cause):
    assert cause in get_problem_detail(post_json_scan(client, query, **members))


def test_detect_applies_options_beside_json_points_and_ignores_metadata(client):
    query = "min_score=0&unit=m&up=z"
    expected = post_json_scan(client, query).raise_for_status().json()
    metadata = {"boxes": [CRATE_BOX], "version": "1.0", "format": "xyz", "split": "train"}
    metadata |= {"pose": None, "poses": [], "sensor": {"version": 3}}
    assert post_json_scan(client, query, **metadata).json() == expected
    assert post_json_scan(client, query, min_score=0, unit="m").json() == expected
    response = post_json_scan(
        client,
        "min_score=0",
        points=RANDOM_POINTS[:, ::-1].tolist(),
        columns=["z", "y", "x"],
        units="m",
        up="z",
    )
    assert response.json() == expected


def test_dataset_accepts_a_json_scan_with_boxes_a_pose_and_metadata(client):
    scan = {"points": RANDOM_POINTS.tolist(), "boxes": [CRATE_BOX], "version": 3, "replay": "no"}
    scan["pose"] = [0, -1, 0, 1, 0, 0, 0, 0, 1]
    files = {"file": ("dataset.zip", make_zip_bytes({"a.json": scan}))}
    report = client.http.post("/classes?classes=crate&dry_run=true", files=files).json()
    assert (report["problems"], report["classes"][0]["boxes"]) == ([], 1)


def test_local_detector_rejects_misspelt_and_misplaced_options():
    detector = Detector(device="cpu")
    with pytest.raises(BadInputError, match="the nearest name is `min_score`"):
        detector.detect(RANDOM_POINTS, minscore=0.1)
    scan_bytes = json.dumps({"points": RANDOM_POINTS.tolist(), "min_score": 0.1}).encode()
    with pytest.raises(BadInputError, match="`min_score` is not read from a JSON scan"):
        detector.detect(scan_bytes, format="json")


def test_client_names_a_class_with_a_comma(service, dataset_path):
    with Client(service.url, progress=False) as client:
        assert client.learn(dataset_path, [COMMA_CLASS]).classes == [COMMA_CLASS]
        with pytest.raises(BadInputError, match=f'needs double quotes: "{COMMA_CLASS}"'):
            client.learn(dataset_path, COMMA_CLASS)


def test_client_export_rejects_the_suffix_of_another_format(service, tmp_path):
    with Client(service.url) as client, pytest.raises(BadInputError, match="the ONNX format"):
        client.export(tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == []
