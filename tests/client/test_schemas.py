"""The client's response models match what the server sends, in this release and in others."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from pydantic import BaseModel

from coteach3d.api.app import create_app
from coteach3d.api.schemas import responses as server_responses
from coteach3d.client import Detection, Job, Version
from coteach3d.client.responses import DatasetReport, Models
from coteach3d.core.evaluation.average_precision import APAccumulator
from coteach3d.core.evaluation.gate_rules import evaluate_gate
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.registry.db import schema as tables
from coteach3d.core.schemas.health import Readiness
from coteach3d.core.schemas.registry import Activation, StoredDataset
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.validation.report import inspect_path

RELEASED_OPENAPI_DOCUMENT = json.loads(
    (Path(__file__).parents[1] / "golden/e42b367/openapi.json").read_text()
)
CLIENT_MODELS_BY_COMPONENT = {
    "Change": Activation,
    "DatasetReply": StoredDataset,
    "DetectReply": Detection,
    "DryRunReply": DatasetReport,
    "JobReply": Job,
    "JobSummary": Job,
    "Readiness": Readiness,
    "VersionList": Models,
    "VersionReply": Version,
}
# Client.models() follows the cursor itself, and Client.history() returns the history.
PAGINATION_FIELDS = {"VersionList.next", "VersionList.history"}


def find_nested_model(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_nested_model, get_args(annotation))), None)


def find_object_schema(schema, definitions):
    """Return the object schema that `schema` is, or is a list, a mapping or a union of."""
    if not isinstance(schema, dict):
        return None
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "properties" in schema:
        return schema
    children = [schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())]
    return next(filter(None, (find_object_schema(child, definitions) for child in children)), None)


def pair_schemas(schema, definitions, model, path):
    """Yield (path, server schema, client model) for `model` and each model nested in it."""
    yield path, schema, model
    for field_name, field in model.model_fields.items():
        nested_model = find_nested_model(field.annotation)
        if nested_model and field_name in schema["properties"]:
            nested_schema = find_object_schema(schema["properties"][field_name], definitions)
            yield from pair_schemas(
                nested_schema, definitions, nested_model, f"{path}.{field_name}"
            )


def find_undeclared_fields(schema, definitions, model, path):
    return {
        f"{nested_path}.{field_name}"
        for nested_path, nested_schema, nested_model in pair_schemas(
            schema, definitions, model, path
        )
        for field_name in nested_schema["properties"].keys() - nested_model.model_fields.keys()
    }


@pytest.fixture(scope="module")
def components(tmp_path_factory):
    document = create_app(Settings(data_dir=tmp_path_factory.mktemp("data"))).openapi()
    return document["components"]["schemas"]


@pytest.mark.parametrize(("component_name", "model"), CLIENT_MODELS_BY_COMPONENT.items())
def test_client_declares_every_field_that_the_server_sends(components, component_name, model):
    undeclared_fields = find_undeclared_fields(
        components[component_name], components, model, component_name
    )
    assert undeclared_fields - PAGINATION_FIELDS == set()


@pytest.mark.parametrize(
    ("producer", "accessor"),
    [
        (evaluate_gate, Job.gate),
        (evaluate_gate, Version.gate),
        (APAccumulator.compute_report, Job.scores),
    ],
)
def test_client_declares_every_field_of_metrics(producer, accessor):
    schema = get_type_hints(producer)["return"].model_json_schema(mode="serialization")
    model = find_nested_model(get_type_hints(accessor.fget)["return"])
    assert find_undeclared_fields(schema, schema["$defs"], model, "metrics") == set()


def test_field_comparison_finds_undeclared_nested_field(components):
    box_schema = {"properties": components["ScoredBox"]["properties"] | {"track": {}}}
    definitions = components | {"ScoredBox": box_schema}
    undeclared_fields = find_undeclared_fields(
        components["DetectReply"], definitions, Detection, "DetectReply"
    )
    assert undeclared_fields == {"DetectReply.boxes.track"}


@pytest.mark.parametrize(("component_name", "model"), CLIENT_MODELS_BY_COMPONENT.items())
def test_client_requires_only_fields_that_the_released_server_sends(component_name, model):
    definitions = RELEASED_OPENAPI_DOCUMENT["components"]["schemas"]
    for path, schema, nested_model in pair_schemas(
        definitions[component_name], definitions, model, component_name
    ):
        fields = nested_model.model_fields
        required_names = {field_name for field_name in fields if fields[field_name].is_required()}
        assert required_names <= set(schema["required"]), path


def serialize_job(response_type=server_responses.JobResponse, **columns):
    """Return the JSON document that the server sends for a job row with `columns`."""
    default_columns = {
        "id": "0123456789abcdef",
        "kind": "incremental",
        "status": "running",
        "classes": ["plant"],
        "attempts": 1,
        "step": 3,
        "steps": 12,
        "curve": [
            {"step": 2, "losses": {"total": 4.0}, "pseudo_labels": 1.0},
            {"step": 3, "losses": {"total": 2.5}, "pseudo_labels": 0.5},
        ],
        "promoted": False,
        "warnings": [],
        "created_at": datetime(2026, 1, 2, tzinfo=UTC),
    }
    row = tables.Job(**default_columns | columns)
    return response_type.model_validate(row).model_dump(mode="json")


def test_job_response_derives_progress_and_losses_from_row():
    document = serialize_job(phase="training")
    job = Job.model_validate(document)
    assert (job.phase, job.progress, job.losses) == ("training", 0.25, {"total": 2.5})
    assert job.curve[0]["losses"] == {"total": 4.0}
    assert type(job.status) is type(job.kind) is type(job.phase) is str
    assert job.as_json() == document
    assert serialize_job(status="succeeded", step=0, steps=None, curve=[])["progress"] == 1


def test_job_summary_omits_curve():
    document = serialize_job(server_responses.JobSummary)
    assert serialize_job().keys() - document.keys() == {"curve"}
    assert Job.model_validate(document).as_json() == document


def test_client_accepts_job_without_phase():
    document = serialize_job()
    del document["phase"]
    job = Job.model_validate(document)
    assert job.phase is None
    assert job.as_json() == document


def test_client_keeps_unknown_fields_and_values_of_job():
    class_result = {"outcome": "improved", "margin": 2}
    gate_report = {"passed": True, "reasons": [], "classes": {"plant": class_result}}
    document = serialize_job(metrics={"gate": gate_report})
    document |= {"kind": "export", "status": "paused", "phase": "packing", "priority": 3}
    job = Job.model_validate(document)
    assert (job.kind, job.status, job.phase, job.priority) == ("export", "paused", "packing", 3)
    assert job.gate.classes["plant"].outcome == "improved"
    assert job.gate.as_json() == gate_report
    assert job.as_json() == document
    assert not job.ended
    assert Job.model_validate(document | {"finished_at": document["created_at"]}).ended


def test_client_keeps_unknown_fields_and_values_of_detection():
    box = {"label": "bed", "center": [1, 2, 3], "size": [2, 1, 1], "yaw": 0, "score": 1, "track": 7}
    pose = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    document = {"version": 1, "boxes": [box], "warnings": [], "unit": "km", "up": "z", "pose": pose}
    detection = Detection.model_validate(document)
    assert (detection.unit, detection.pose, detection.boxes[0].track) == ("km", pose, 7)
    assert detection.boxes[0].center == (1, 2, 3)
    assert detection.as_json() == document


def test_dataset_report_keeps_attribute_types(tmp_path):
    scans = simulate_scans(1, 0, ["bed"], ["bed"])
    server_report = inspect_path(write_dataset(tmp_path / "beds", scans), DatasetOptions(), [])
    document = json.loads(server_report.model_dump_json(exclude={"previews"}))
    report = DatasetReport.model_validate(document)
    (summary,) = report.classes
    assert summary.mean_size == tuple(document["classes"][0]["mean_size"])
    assert summary.points_per_box == document["classes"][0]["points_per_box"]
    assert report.files == document["files"]
    assert report.as_json() == document

    document["classes"][0]["points_per_box"]["mean"] = 1.5
    assert DatasetReport.model_validate(document).as_json() == document


@pytest.mark.parametrize(
    ("module", "forbidden_packages"),
    [
        ("coteach3d.client", {"torch", "numpy", "scipy", "sqlalchemy", "fastapi"}),
        ("coteach3d.cli.main", {"torch", "numpy", "scipy", "sqlalchemy", "pydantic"}),
    ],
)
def test_entry_point_imports_no_slow_package(module, forbidden_packages):
    script = f"import sys, {module}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert module in modules
    assert forbidden_packages.intersection(modules) == set()
