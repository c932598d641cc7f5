"""The OpenAPI document's examples."""

import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from coteach3d.api.app import create_app
from coteach3d.api.openapi.examples import BASE_URL, EXAMPLES_BY_OPERATION
from coteach3d.core.jobs.options import parse_job_options
from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from coteach3d.core.training.distributed import SINGLE_PROCESS
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.weak_labels import get_or_create_weak_labels
from support.servers import to_environment_variables
from support.service import run_test_service
from support.views import make_piano_files, write_views_zip

ADMIN_KEY = "an-admin-key-for-tests"
# These operations change state that the others read, so they run last, in this order.
STATE_CHANGING_OPERATIONS = [
    "POST /models/import",
    "POST /models/{version}/activate",
    "POST /rollback",
    "DELETE /models/{version}",
    "DELETE /models/{version}/check-set",
    "POST /jobs/{id}/cancel",
    "DELETE /datasets/{sha256}",
]


def generate_weak_labels(settings):
    """Claim the first queued job and generate its weak labels, as a worker does."""
    registry = Registry(settings)
    with registry.write_transaction() as db:
        lease = jobs.claim_job(db, settings)
    with closing(
        JobContext(registry, lease, settings, torch.device("cpu"), SINGLE_PROCESS)
    ) as context:
        job_options = parse_job_options(context.job)
        get_or_create_weak_labels(
            context, job_options, context.load_parent_model(), context.job.classes
        )


def get_operations(document):
    return {
        f"{method.upper()} {path}": operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def test_openapi_has_an_example_of_each_request_body(tmp_path):
    operations = get_operations(create_app(Settings(data_dir=tmp_path)).openapi())
    assert EXAMPLES_BY_OPERATION.keys() <= operations.keys()
    for operation_name, operation in operations.items():
        for body in operation.get("requestBody", {"content": {}})["content"].values():
            assert "example" in body, f"add {operation_name} to api/openapi/examples.py"
            schema = body["schema"]
            assert set(schema.get("required", ())) <= body["example"].keys(), operation_name
            assert body["example"].keys() <= schema["properties"].keys(), operation_name
        assert all(
            "example" in parameter
            for parameter in operation.get("parameters", ())
            if parameter["required"]
        ), operation_name


@pytest.mark.slow
def test_openapi_examples_succeed_as_written(tmp_path, minio):
    settings = minio.make_isolated_settings() | {
        "s3_source_buckets": "scans",
        "admin_keys": ADMIN_KEY,
    }
    # With no worker, each job stays queued and each example sees the same registry state.
    command = ["bash", "-c", 'exec "$0" -P -m coteach3d.cli "$@" --no-worker', sys.executable]
    environment = os.environ | {"COTEACH3D_KEY": ADMIN_KEY}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"

    def run_shell(command_line):
        subprocess_options = {"cwd": tmp_path, "env": environment, "capture_output": True}
        return subprocess.run(["bash", "-euc", command_line], **subprocess_options)

    with run_test_service(
        tmp_path / "service", to_environment_variables(settings), command
    ) as service:
        document = service.client.http.get("/openapi.json").json()
        run_shell(
            re.search(r"```sh(.*)```", document["info"]["description"], re.S)[1]
        ).check_returncode()
        minio.client.make_bucket(bucket_name="scans")
        minio.client.fput_object(
            bucket_name="scans", object_name="plants.zip", file_path=str(tmp_path / "plants.zip")
        )
        job = service.client.learn(
            write_views_zip(tmp_path, make_piano_files(2)), ["piano"], supervision="2d"
        )
        generate_weak_labels(
            Settings(data_dir=tmp_path / "service/data", lease_seconds=3600, **settings)
        )
        environment |= {"JOB": job["id"], "SHA256": job["dataset"]}

        operations = get_operations(document)
        for operation_name in [
            *(
                operation_name
                for operation_name in operations
                if operation_name not in STATE_CHANGING_OPERATIONS
            ),
            *STATE_CHANGING_OPERATIONS,
        ]:
            is_stream = operation_name.endswith("/events")
            for code_sample in operations[operation_name]["x-codeSamples"]:
                command_line = code_sample["source"].replace(BASE_URL, service.url)
                flags = "-s --noproxy '*' -w '%{stderr}%{http_code}'" + is_stream * " --max-time 3"
                result = run_shell(f"{command_line} {flags}")
                status_code = result.stderr.decode()
                assert status_code.startswith("2"), (command_line, result.stdout)
                assert status_code in operations[operation_name]["responses"], command_line
                assert not is_stream or b"event: job" in result.stdout
                for listed_job in service.client.list_jobs():
                    if listed_job["id"] != job["id"]:
                        service.client.cancel_job(listed_job["id"])
