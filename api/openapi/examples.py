"""Runnable curl examples for each operation in the OpenAPI document."""

import json
import shlex
from dataclasses import dataclass, field
from typing import Any

from coteach3d.api.request_body import MULTIPART_MEDIA_TYPE
from coteach3d.core.schemas.media_types import JSON_MEDIA_TYPE

BASE_URL = "http://127.0.0.1:8000"
API_DESCRIPTION = """\
Finds 3D objects in point clouds, and keeps learning new classes.

Each endpoint has examples for curl, under `x-codeSamples`. They use the files that these commands \
create, `$JOB` for a job's id (under /labels, one with `supervision=2d`), \
`$SHA256` for a dataset's hash, and `$COTEACH3D_KEY` for your key.

```sh
coteach3d simulate rooms --scans 1 --show plant
coteach3d simulate plants.zip --scans 40 --show plant --seed 1
```
"""
EXAMPLE_SCAN_FILE = "@rooms/00000.npy"
EXAMPLE_DATASET_FILE = "@plants.zip"
EXAMPLE_MODEL_FILE = "starter.safetensors"
EXAMPLE_SOURCE_URL = "s3://scans/plants.zip"
EXAMPLE_POINTS = [0, 0, 0, 4, 0, 0, 0, 3, 0, 4, 3, 2.5]
EXAMPLE_INFER_REQUEST = {
    "inputs": [{"name": "points", "datatype": "FP32", "shape": [4, 3], "data": EXAMPLE_POINTS}],
    "parameters": {"min_score": 0.3},
}
# Path parameters that differ between registries: name -> (shell variable, sample value).
ID_PLACEHOLDERS = {"id": ("$JOB", "5f0c" * 8), "sha256": ("$SHA256", "9c41" * 16)}


@dataclass(frozen=True, slots=True)
class RequestExample:
    version: int = 1
    query: dict[str, Any] = field(default_factory=dict)
    form: dict[str, Any] | None = None  # "@NAME" is a file
    json: dict[str, Any] | None = None  # an alternative body, if `form` is also set
    output_filename: str | None = None


def _make_job_example(**options: Any) -> RequestExample:
    return RequestExample(
        form={"file": EXAMPLE_DATASET_FILE, **options},
        json={"source": EXAMPLE_SOURCE_URL, **options},
    )


# An operation that is not listed takes only path parameters.
EXAMPLES_BY_OPERATION = {
    "POST /detect": RequestExample(form={"file": EXAMPLE_SCAN_FILE, "min_score": 0.3}),
    "POST /preview": RequestExample(form={"file": EXAMPLE_SCAN_FILE}),
    "POST /classes": _make_job_example(classes=["plant"]),
    "POST /classes/retire": RequestExample(json={"classes": ["bed", "sofa"]}),
    "POST /models": _make_job_example(classes=["plant", "chair"], promote="never"),
    "POST /models/{version}/evaluate": _make_job_example(),
    "GET /jobs": RequestExample(query={"status": "running", "limit": 10}),
    "GET /jobs/{id}/labels": RequestExample(
        query={"format": "labelcloud"}, output_filename="labels.zip"
    ),
    "GET /models/{version}/export": RequestExample(output_filename=EXAMPLE_MODEL_FILE),
    "POST /models/import": RequestExample(form={"file": f"@{EXAMPLE_MODEL_FILE}"}),
    "POST /models/{version}/activate": RequestExample(2, json={"expected_active": 1}),
    "POST /rollback": RequestExample(json={"expected_active": 2, "reason": "too many false boxes"}),
    "DELETE /models/{version}": RequestExample(2),
    "POST /uploads": RequestExample(json={"files": ["dataset.zip"]}),
    "POST /v2/models/{model}/infer": RequestExample(json=EXAMPLE_INFER_REQUEST),
    "POST /v2/models/{model}/versions/{version}/infer": RequestExample(json=EXAMPLE_INFER_REQUEST),
    "GET /samples/scan": RequestExample(query={"seed": 3}, output_filename="sample.npy"),
    "GET /samples/dataset": RequestExample(query={"show": "piano"}, output_filename="sample.zip"),
}


def _build_form_flags(form: dict[str, Any]) -> list[str]:
    flags = []
    for field_name, value in form.items():
        formatted_value = ",".join(value) if isinstance(value, list) else value
        flags += ["-F", f"{field_name}={formatted_value}"]
    return flags


def _add_operation_examples(path: str, method: str, operation: dict[str, Any]) -> None:
    """Add parameter examples, body examples and curl commands to `operation`, in place."""
    example = EXAMPLES_BY_OPERATION.get(f"{method} {path}", RequestExample())
    parameter_values = {"version": example.version, "model": "coteach3d", **example.query}
    sample_values = parameter_values | {
        parameter_name: sample_value
        for parameter_name, (_, sample_value) in ID_PLACEHOLDERS.items()
    }
    for parameter in operation.get("parameters", ()):
        if parameter["name"] in sample_values:
            parameter["example"] = sample_values[parameter["name"]]

    flags_by_label: dict[str, list[str]] = {}
    if example.form is not None:
        operation["requestBody"]["content"][MULTIPART_MEDIA_TYPE]["example"] = example.form
        flags_by_label["curl"] = _build_form_flags(example.form)
    if example.json is not None:
        operation["requestBody"]["content"][JSON_MEDIA_TYPE]["example"] = example.json
        label = "curl, from object storage" if flags_by_label else "curl"
        flags_by_label[label] = ["--json", json.dumps(example.json)]
    if not flags_by_label:
        output_flags = ["-o", example.output_filename] if example.output_filename else []
        flags_by_label["curl"] = output_flags if method == "GET" else ["-X", method]

    shell_variables = {
        parameter_name: variable for parameter_name, (variable, _) in ID_PLACEHOLDERS.items()
    }
    url = BASE_URL + path.format_map(parameter_values | shell_variables)
    if example.query:
        url += "?" + "&".join(
            f"{parameter_name}={value}" for parameter_name, value in example.query.items()
        )
    auth_flag = ' -H "Authorization: Bearer $COTEACH3D_KEY"' if operation["security"] else ""
    operation["x-codeSamples"] = [
        {
            "lang": "Shell",
            "label": label,
            "source": f'{shlex.join(["curl", *flags])}{auth_flag} "{url}"',
        }
        for label, flags in flags_by_label.items()
    ]


def add_examples(document: dict[str, Any]) -> None:
    """Add the API description and every operation's examples to `document`, in place."""
    document["info"]["description"] = API_DESCRIPTION
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _add_operation_examples(path, method.upper(), operation)
