import pytest

from coteach3d.core.errors import ConflictError, NotFoundError
from coteach3d.core.registry import check_sets, jobs, versions
from coteach3d.core.registry.deletion import delete_check_set, delete_dataset, delete_version
from coteach3d.core.schemas.jobs import JobKind


def find_uncovered_classes(harness, version_number):
    with harness.registry.read_transaction() as db:
        return check_sets.find_uncovered_classes(db, versions.get_version(db, version_number))


def test_delete_version_rejects_versions_in_use(harness):
    for _ in range(3):
        harness.run_job()
    job_id = harness.submit_job(kind=JobKind.EVALUATION, parent=2)
    for version_number, expected_message in (
        (4, "is active"),
        (3, "a rollback would restore"),
        (2, f"job {job_id} needs"),
    ):
        with pytest.raises(ConflictError, match=expected_message):
            delete_version(harness.registry, version_number)
    harness.run_transaction(jobs.cancel_job, job_id)
    delete_version(harness.registry, 2)
    assert (harness.stored_versions, len(harness.list_keys("models"))) == ([1, 3, 4], 3)
    for use_deleted_version in (
        lambda: harness.activate_version(2),
        lambda: harness.submit_job(parent=2),
    ):
        with pytest.raises(NotFoundError, match="version 2 was deleted"):
            use_deleted_version()


def test_rollback_skips_deleted_versions_and_numbers_are_not_reused(harness):
    for _ in range(3):
        harness.run_job()
    delete_version(harness.registry, 2)
    assert [harness.roll_back_version() for _ in range(2)] == [3, 1]
    delete_version(harness.registry, 4)
    assert harness.run_job().version == 5


def test_delete_version_retains_check_sets_of_stored_descendants(harness):
    harness.run_job("never", classes=["chair", "plant"], check_set_classes=["plant"])
    harness.run_job(
        "never", parent=2, classes=["chair", "plant", "piano"], check_set_classes=["piano"]
    )
    delete_version(harness.registry, 2)
    assert find_uncovered_classes(harness, 3) == []
    assert len(harness.list_keys("checks")) == 2
    delete_version(harness.registry, 3)
    assert harness.list_keys("checks") == []
    assert find_uncovered_classes(harness, 1) == []


def test_delete_check_set_returns_uncovered_classes(harness):
    harness.run_job(classes=["chair", "plant"], check_set_classes=["plant"])
    harness.run_job(classes=["chair", "plant", "piano"], check_set_classes=["piano"])
    assert delete_check_set(harness.registry, 2) == {2: ["plant"], 3: ["plant"]}
    assert len(harness.list_keys("checks")) == 1
    assert delete_check_set(harness.registry, 3) == {3: ["plant", "piano"]}
    assert harness.list_keys("checks") == []
    with pytest.raises(NotFoundError, match="no check set"):
        delete_check_set(harness.registry, 3)


def test_delete_dataset_requires_finished_jobs_and_allows_reupload(harness):
    sha256 = harness.get_job(harness.submit_job()).dataset
    with pytest.raises(ConflictError, match=f"needs dataset {sha256}"):
        delete_dataset(harness.registry, sha256)
    harness.publish_version(harness.claim_job())
    delete_dataset(harness.registry, sha256)
    assert (harness.list_keys("datasets"), harness.stored_versions) == ([], [1, 2])
    with pytest.raises(NotFoundError):
        delete_dataset(harness.registry, sha256)
    assert harness.get_job(harness.submit_job()).dataset == sha256
    assert len(harness.list_keys("datasets")) == 1
