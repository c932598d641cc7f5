"""Fixtures and hooks shared by all tests: servers, sample data and test order."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# No test, and no process that it starts, may query the real instance metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(autouse=True)
def deterministic_torch_state():
    torch.manual_seed(0)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"


@pytest.fixture(scope="session")
def real_data_directory():
    directory = os.environ.get("COTEACH3D_TEST_DATA")
    if not directory:
        pytest.skip("COTEACH3D_TEST_DATA is not set to the directory of real scans")
    return Path(directory)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skip_under_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_under_ci((yield))


def _fail_skip_under_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI is set, so a skip is a failure. {report.longrepr[-1]}"
    return report


def pytest_collection_modifyitems(items):
    """Deselect tests of an absent GPU extension, and run the slowest files first."""
    if not (torch.cuda.is_available() and find_spec("pointnet2_ops")):
        items[:] = [item for item in items if not item.get_closest_marker("pointnet2_ops")]
    slowest_files = ("test_workers.py", "test_servers.py", "test_main_job.py")
    items.sort(key=lambda item: item.path.name not in slowest_files)


def _make_server_fixture(class_name):
    @pytest.fixture(scope="session")
    def run_server():
        # Imported here, so that the operator tests run on a GPU host without the servers' clients.
        with getattr(import_module("support.servers"), class_name)() as server:
            yield server

    return run_server


postgres = _make_server_fixture("Postgres")
redis = _make_server_fixture("Redis")
minio = _make_server_fixture("MinioServer")
seaweed = _make_server_fixture("Seaweed")


@pytest.fixture(scope="module", params=["minio", pytest.param("seaweed", marks=pytest.mark.slow)])
def s3(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def train_dataset(tmp_path_factory):
    scans = simulate_scans(6, 0, STARTER_CLASSES, ["plant", "piano"])
    return write_dataset(tmp_path_factory.mktemp("train_dataset") / "train.zip", scans)


@pytest.fixture(scope="session")
def bedroom_scan(tmp_path_factory):
    path = tmp_path_factory.mktemp("scan") / "bedroom.npy"
    np.save(path, next(simulate_scans(1, 0, STARTER_CLASSES, ["bed"])).scan.xyz)
    return path
