"""Fault injection into a real job attempt that runs in this process."""

import pytest
import torch

from coteach3d.api.app import prepare_registry
from coteach3d.api.jobs.validation import validate_increment_job
from coteach3d.api.request_body import Upload
from coteach3d.api.schemas.requests import IncrementRequest
from coteach3d.core.registry import jobs, versions
from coteach3d.core.registry.submissions import enqueue_job
from coteach3d.core.settings import Settings
from coteach3d.core.training.sampler import Batch
from coteach3d.core.validation.uploads import check_upload
from coteach3d.worker.attempt import run_attempt


@pytest.fixture
def run_with_fault(tmp_path, train_dataset, monkeypatch):
    # No runner renews the lease.
    settings = Settings(data_dir=tmp_path, max_attempts=2, lease_seconds=3600)
    build_batch = Batch.from_tensors
    registry = prepare_registry(settings)

    def run_job(fault, max_batch_size):
        """Run an increment in which each batch larger than `max_batch_size` raises `fault`."""

        def build_batch_or_fail(points, boxes, *metadata):
            if len(boxes) > max_batch_size:
                raise fault
            return build_batch(points, boxes, *metadata)

        monkeypatch.setattr(Batch, "from_tensors", build_batch_or_fail)
        with train_dataset.open("rb") as content:
            request = IncrementRequest(classes="plant", steps=2)
            upload = Upload("train.zip", content)
            job = validate_increment_job(
                registry,
                request,
                upload,
                lambda _, requirements: check_upload(content, upload.name, requirements),
            )
            job = enqueue_job(registry, job, dataset=content)
        while True:
            with registry.write_transaction() as db:
                if not (lease := jobs.claim_job(db, settings)):
                    stored_versions = db.scalars(versions.STORED_VERSIONS_QUERY).all()
                    return jobs.get_job(db, job.id), stored_versions
            run_attempt(registry, lease, settings)

    return run_job


def test_out_of_memory_halves_the_batch_size(run_with_fault):
    job, (_, version) = run_with_fault(torch.OutOfMemoryError(), max_batch_size=2)
    assert (job.status, version.manifest["settings"]["batch_size"]) == ("succeeded", 2)
    assert job.warnings[-1] == "out of memory; the batch size is now 2 scans"
    assert job.options["recipe"]["batch_size"] == 2


@pytest.mark.parametrize(
    ("fault", "attempt_count", "expected_error"),
    [
        (torch.OutOfMemoryError(), 1, "out of memory on one scan"),
        (OSError("disk full"), 2, "disk full"),
    ],
)
def test_persistent_fault_fails_the_job(run_with_fault, fault, attempt_count, expected_error):
    job, stored_versions = run_with_fault(fault, max_batch_size=0)
    assert (job.status, job.attempts, len(stored_versions)) == ("failed", attempt_count, 1)
    assert expected_error in job.error
