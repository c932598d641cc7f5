import io

import pytest

from coteach3d.core.registry import checkpoints, generated_labels, jobs
from coteach3d.core.registry.storage import files

pytestmark = pytest.mark.parametrize(
    ("prefix", "save_file", "load_file"),
    [
        ("checkpoints", checkpoints.save_checkpoint, checkpoints.load_checkpoint),
        ("labels", generated_labels.save_generated_labels, generated_labels.load_generated_labels),
    ],
    ids=["checkpoint", "labels"],
)


def test_save_replaces_the_file_only_under_a_valid_lease(harness, prefix, save_file, load_file):
    job_id = harness.submit_job()
    lease = harness.claim_job()
    assert load_file(harness.registry, job_id) is None
    save_file(harness.registry, lease, b"first")
    save_file(harness.registry, lease, b"second")
    assert len(harness.list_keys(prefix)) == 1
    with pytest.raises(jobs.LeaseLostError):
        save_file(harness.registry, harness.expire_lease(lease), b"third")
    assert load_file(harness.registry, job_id) == b"second"


def test_load_follows_a_concurrent_replacement_and_reports_corruption(
    harness, monkeypatch, prefix, save_file, load_file
):
    registry = harness.registry
    job_id = harness.submit_job()
    lease = harness.claim_job()
    save_file(registry, lease, b"first")

    with monkeypatch.context() as patch:

        def replace_and_open(key):
            patch.undo()
            save_file(registry, lease, b"second")  # deletes `key`
            return registry.store.open(key)

        patch.setattr(registry.store, "open", replace_and_open)
        assert load_file(registry, job_id) == b"second"

    registry.store.put(*harness.list_keys(prefix), io.BytesIO(b"noise"))
    with pytest.raises(files.CorruptFileError, match="fails its checksum"):
        load_file(registry, job_id)
