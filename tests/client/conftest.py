import pytest

from coteach3d.cli.local_service import run_local_service
from coteach3d.client import Client
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES
from support.service import SHORT_INTERVAL_ENVIRONMENT

ADMIN_KEY = "an-admin-key-for-tests"
DETECT_KEY = "a-detect-key-for-tests"


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """One real service with API keys, shared by the tests in this directory."""
    key_variables = {"COTEACH3D_ADMIN_KEYS": ADMIN_KEY, "COTEACH3D_DETECT_KEYS": DETECT_KEY}
    with run_local_service(
        tmp_path_factory.mktemp("service"), SHORT_INTERVAL_ENVIRONMENT | key_variables
    ) as local_service:
        with Client(local_service.url, ADMIN_KEY) as client:
            client.delete_check_set(
                1
            )  # evaluating this check set would dominate each job's duration
        yield local_service


@pytest.fixture
def detect_key():
    return DETECT_KEY


@pytest.fixture
def client(service, monkeypatch):
    monkeypatch.setenv("COTEACH3D_URL", service.url)
    monkeypatch.setenv("COTEACH3D_KEY", ADMIN_KEY)
    with Client() as client:
        client.activate(1)
        yield client
        for job in client.jobs():
            if not job.ended:
                job.cancel()


@pytest.fixture(scope="package")
def train_dataset(tmp_path_factory):
    """A dataset directory of four scans."""
    scans = simulate_scans(4, 0, STARTER_CLASSES, ["plant"])
    return write_dataset(tmp_path_factory.mktemp("train_dataset") / "plants", scans)


@pytest.fixture(scope="package")
def second_version(service, tmp_path_factory):
    """The number of a second version, which is an imported copy of the starter."""
    with Client(service.url, ADMIN_KEY) as client:
        model_path = client.export(
            tmp_path_factory.mktemp("second_version") / "starter.safetensors", 1
        )
        return client.import_version(model_path).version


@pytest.fixture(scope="package")
def increment_job(service, train_dataset):
    """A succeeded job that added the class `plant` in an inactive version."""
    with Client(service.url, ADMIN_KEY) as client:
        settings = {"batch_size": 2}
        job = client.learn(
            train_dataset, ["plant"], steps=2, settings=settings, promote="never", parent=1
        )
        return job.wait(timeout=900)
