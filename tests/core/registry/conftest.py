import io
from datetime import timedelta

import pytest
import safetensors.numpy

from coteach3d.core.model.checksum import METADATA_KEY, add_checksum
from coteach3d.core.registry import activations, jobs, versions
from coteach3d.core.registry.db.schema import CheckSetSource, Job
from coteach3d.core.registry.publishing import CheckSetCandidate, VersionCandidate, publish_version
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.submissions import enqueue_job
from coteach3d.core.schemas.jobs import JobKind
from coteach3d.core.settings import Settings


def make_manifest(*class_names):
    report = {"scans": 1, "classes": {name: {"boxes": 1} for name in class_names}}
    return {"classes": [{"name": name} for name in class_names], "metrics": {"check_set": report}}


class RegistryHarness:
    """A real registry with a starter version, and a shorthand for each operation on it."""

    STARTER_FILE = add_checksum(safetensors.numpy.save({}, {METADATA_KEY: "starter"}))

    def __init__(self, settings):
        self.settings = settings
        self.registry = Registry(settings)
        versions.add_starter(self.registry, self.STARTER_FILE, make_manifest("chair"))

    def run_transaction(self, operation, *arguments):
        with self.registry.write_transaction() as db:
            return operation(db, *arguments)

    def get_job(self, job_id):
        return self.run_transaction(jobs.get_job, job_id)

    def submit_job(
        self, class_name="plant", kind=JobKind.INCREMENTAL, parent=None, record=None, dataset=b"zip"
    ):
        job = Job(kind=kind, classes=[class_name], options={}, parent=parent)
        return enqueue_job(self.registry, job, record, io.BytesIO(dataset)).id

    def claim_job(self, **overrides):
        return self.run_transaction(jobs.claim_job, Settings(**overrides))

    def expire_lease(self, lease):
        with self.registry.write_transaction() as db:
            jobs.get_job(db, lease.job_id).lease_until -= timedelta(hours=1)
        return lease

    def publish_version(
        self, lease, promote="auto", failure_reasons=(), classes=("chair",), check_set_classes=()
    ):
        box_counts = dict.fromkeys(check_set_classes, 1)
        check_set = CheckSetCandidate(CheckSetSource.HELD_OUT, b"scans", 1, box_counts)
        check_sets = [check_set] if check_set_classes else []
        model_file = lease.job_id.encode()
        manifest = make_manifest(*classes)
        candidate = VersionCandidate(model_file, manifest, check_sets, failure_reasons)
        publish_version(self.registry, lease, candidate, promote)
        return self.get_job(lease.job_id)

    def run_job(
        self,
        promote="auto",
        kind=JobKind.INCREMENTAL,
        parent=None,
        class_name="plant",
        **candidate_options,
    ):
        """Submit, claim and publish a job, and return it."""
        self.submit_job(class_name, kind, parent)
        return self.publish_version(self.claim_job(), promote, **candidate_options)

    def activate_version(self, version_number):
        with self.registry.write_transaction() as db:
            activations.activate_version(db, versions.get_version(db, version_number), "a test")

    def roll_back_version(self):
        return self.run_transaction(activations.roll_back_version).version

    @property
    def active_version(self):
        return self.run_transaction(activations.get_active_version).version

    @property
    def stored_versions(self):
        with self.registry.read_transaction() as db:
            return sorted(version.version for version in db.scalars(versions.STORED_VERSIONS_QUERY))

    def list_keys(self, prefix):
        """Return the keys under `prefix`, from the store itself and not from the database."""
        if s3 := self.registry.s3:
            entries = s3.list_objects(s3.service_bucket, f"registry/{prefix}/", recursive=True)
            return [entry.object_name.removeprefix("registry/") for entry in entries]
        objects_directory = self.settings.data_dir / "objects"
        return [
            str(path.relative_to(objects_directory))
            for path in (objects_directory / prefix).glob("*")
        ]


@pytest.fixture(params=["embedded", "minio", pytest.param("seaweed", marks=pytest.mark.slow)])
def make_settings(request, tmp_path_factory):
    """A factory for the settings of a new, empty registry, on each backend."""
    server_names = () if request.param == "embedded" else ("postgres", request.param)
    servers = [request.getfixturevalue(name) for name in server_names]

    def make_isolated_settings():
        overrides = {}
        for server in servers:
            overrides |= server.make_isolated_settings()
        return Settings(data_dir=tmp_path_factory.mktemp("data"), **overrides)

    return make_isolated_settings


@pytest.fixture
def open_harness():
    harnesses = []

    def create_harness(settings):
        harness = RegistryHarness(settings)
        harnesses.append(harness)
        return harness

    yield create_harness
    for harness in harnesses:
        harness.registry.engine.dispose()


@pytest.fixture
def harness(make_settings, open_harness):
    return open_harness(make_settings())
