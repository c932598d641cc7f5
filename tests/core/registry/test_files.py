import io
import os
from datetime import timedelta

import pytest
from sqlalchemy import update

from coteach3d.core.errors import StorageError
from coteach3d.core.registry import datasets, jobs
from coteach3d.core.registry.db.schema import PendingDeletion, get_utc_now
from coteach3d.core.registry.storage import files


def expire_pending_deletions(harness):
    harness.run_transaction(
        lambda db: db.execute(
            update(PendingDeletion).values(delete_at=get_utc_now() - timedelta(hours=1))
        )
    )


@pytest.mark.parametrize("byte_count", [0, 1, 17 << 20])
def test_store_round_trips_and_deletes_a_file(harness, byte_count):
    store = harness.registry.store
    content = os.urandom(byte_count)
    store.put("models/a", io.BytesIO(content))
    with store.open("models/a") as file:
        assert file.read() == content
    for _ in range(2):
        store.delete("models/a")
    with pytest.raises(FileNotFoundError):
        store.open("models/a")


def test_expired_staged_file_cannot_be_committed_and_is_collected(harness):
    with files.stage_file(harness.registry, "checks/{}.bin", b"scans") as key:
        pass
    files.collect_garbage(harness.registry)
    assert harness.list_keys("checks") == [key]
    expire_pending_deletions(harness)
    with pytest.raises(StorageError, match="expired before it was committed"):
        harness.run_transaction(files.commit_file, key)
    files.collect_garbage(harness.registry)
    assert harness.list_keys("checks") == []


def test_committed_file_survives_a_lost_commit_response(harness):
    with (
        pytest.raises(ConnectionError),
        files.stage_file(harness.registry, "checks/{}.bin", b"x") as key,
    ):
        harness.run_transaction(files.commit_file, key)
        raise ConnectionError
    expire_pending_deletions(harness)
    files.collect_garbage(harness.registry)
    assert harness.list_keys("checks") == [key]


def test_rejected_publication_leaves_no_file(harness):
    job_id = harness.submit_job()
    lease = harness.claim_job()
    harness.run_transaction(jobs.cancel_job, job_id)
    with pytest.raises(jobs.LeaseLostError):
        harness.publish_version(lease, check_set_classes=["plant"])
    files.collect_garbage(harness.registry)
    assert (len(harness.list_keys("models")), harness.list_keys("checks")) == (1, [])


def test_collect_garbage_ignores_unrecorded_files(harness):
    harness.registry.store.put("models/of-another-database", io.BytesIO(b"weights"))
    expire_pending_deletions(harness)
    files.collect_garbage(harness.registry)
    assert len(harness.list_keys("models")) == 2


def test_corrupt_dataset_is_detected_and_repaired_by_reupload(harness):
    sha256 = harness.get_job(harness.submit_job()).dataset
    harness.registry.store.put(*harness.list_keys("datasets"), io.BytesIO(b"zap"))
    with pytest.raises(files.CorruptFileError, match="fails its checksum"):
        datasets.open_dataset_archive(harness.registry, sha256)
    harness.submit_job()
    files.collect_garbage(harness.registry)
    with datasets.open_dataset_archive(harness.registry, sha256) as file:
        assert (file.read(), len(harness.list_keys("datasets"))) == (b"zip", 1)


def test_open_dataset_archive_follows_a_concurrent_reupload(harness, monkeypatch):
    registry = harness.registry
    sha256 = harness.get_job(harness.submit_job()).dataset
    with monkeypatch.context() as patch:

        def reupload_and_open(key):
            patch.undo()
            harness.submit_job()
            files.collect_garbage(registry)
            assert key not in harness.list_keys("datasets")
            return registry.store.open(key)

        patch.setattr(registry.store, "open", reupload_and_open)
        with datasets.open_dataset_archive(registry, sha256) as file:
            assert file.read() == b"zip"
