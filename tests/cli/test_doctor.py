import json
import subprocess

import pytest
import torch

from coteach3d.api.app import prepare_registry
from coteach3d.cli.doctor import compute
from coteach3d.cli.doctor.command import run_checks
from coteach3d.cli.doctor.storage import check_broker, check_registry
from coteach3d.cli.local_service import CLI_COMMAND, find_free_port, get_isolated_environment
from coteach3d.core.errors import UnavailableError
from coteach3d.core.ops.backends import load_backend
from coteach3d.core.registry.db import migrate
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from coteach3d.core.verification.operators import TOLERANCES_BY_OPERATOR


def index_results_by_name(results):
    return {result.name: result for result in results}


def run_doctor(directory, *arguments, **variables):
    environment = get_isolated_environment() | variables
    command = [*CLI_COMMAND, "doctor", *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_doctor_passes_checks_every_kernel_and_leaves_no_files(tmp_path):
    process = run_doctor(tmp_path, "--json")
    report = json.loads(process.stdout)
    assert (process.returncode, report["ok"]) == (0, True), process.stdout
    passed_check_names = {check["name"] for check in report["checks"] if check["status"] == "ok"}
    assert {f"kernel {name}" for name in TOLERANCES_BY_OPERATOR} <= passed_check_names
    assert {"device", "training step", "database", "store"} <= passed_check_names
    assert not list(tmp_path.iterdir())


def test_doctor_fails_with_remedies_and_without_secrets(tmp_path):
    password = "a-password-for-this-test"
    process = run_doctor(
        tmp_path,
        COTEACH3D_DEVICE="cuda:99",
        COTEACH3D_DATABASE_URL=f"postgresql://user:{password}@127.0.0.1:{find_free_port()}/registry",
        COTEACH3D_BROKER_URL=f"redis://:{password}@127.0.0.1:{find_free_port()}/0",
        COTEACH3D_S3_ENDPOINT=f"http://127.0.0.1:{find_free_port()}",
        COTEACH3D_S3_ACCESS_KEY="tests",
        COTEACH3D_S3_SECRET_KEY=password,
    )
    assert process.returncode == 1
    failed_rows_by_check = {
        line.split()[0]: line for line in process.stdout.splitlines() if " failed " in line
    }
    assert "COTEACH3D_DEVICE" in failed_rows_by_check["device"]
    assert "COTEACH3D_DATABASE_URL" in failed_rows_by_check["database"]
    assert "COTEACH3D_S3_" in failed_rows_by_check["store"]
    assert "COTEACH3D_BROKER_URL" in failed_rows_by_check["broker"]
    assert password not in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("variable", "value", "expected_detail"),
    [("COTEACH3D_PORT", "0", "port"), ("COTEACH3D_HOST", "0.0.0.0", "no access keys")],
)
def test_doctor_fails_on_invalid_settings(monkeypatch, variable, value, expected_detail):
    monkeypatch.setenv(variable, value)
    *_, result = run_checks(None)
    assert (result.name, result.status) == ("settings", "failed")
    assert expected_detail in result.detail


def test_doctor_passes_cluster_without_migrating(tmp_path, postgres, redis, minio):
    settings = Settings(
        data_dir=tmp_path,
        **postgres.make_isolated_settings(),
        **redis.make_isolated_settings(),
        **minio.make_isolated_settings(),
    )
    results = [*check_registry(settings), check_broker(settings)]
    assert [result.status for result in results] == ["ok"] * 5, results
    with Registry(settings, upgrade=False).read_transaction() as db:
        assert not migrate.is_schema_current(db.connection())
    assert not list(minio.client.list_objects(bucket_name=settings.s3_bucket, recursive=True))


def test_check_registry_names_corrupt_files(tmp_path):
    settings = Settings(data_dir=tmp_path)
    prepare_registry(settings).engine.dispose()
    assert (
        "version 1 passes"
        in index_results_by_name(check_registry(settings))["active version"].detail
    )

    next(tmp_path.glob("objects/models/*")).write_bytes(b"truncated")
    result = index_results_by_name(check_registry(settings))["active version"]
    assert result.status == "failed"
    assert "checksum" in result.detail
    assert "backup" in result.remedy

    (tmp_path / "registry.sqlite").write_bytes(b"not a database" * 1000)
    result = index_results_by_name(check_registry(settings))["database"]
    assert result.status == "failed"
    assert "coteach3d restore" in result.remedy


def test_check_compute_fails_only_faulty_kernel(monkeypatch):
    monkeypatch.setattr(compute, "OTHER_DETECTORS", ())
    monkeypatch.setattr(load_backend("cpu"), "box_iou", lambda first, second: torch.zeros(0))
    results = compute.check_compute(Settings(device="cpu"))
    (failure,) = (result for result in results if result.status == "failed")
    assert failure.name == "kernel box_iou"
    assert "COTEACH3D_KERNELS=plain" in failure.remedy


def test_check_compute_warns_of_unused_gpu(monkeypatch):
    fallback_error = UnavailableError("the driver is too old", remedy="Upgrade it.")
    monkeypatch.setattr(compute, "get_cpu_fallback_reason", lambda _: fallback_error)
    result = next(compute.check_compute(Settings(device="cpu")))
    assert (result.name, result.status, result.remedy) == ("device", "warning", "Upgrade it.")
