from concurrent.futures import ThreadPoolExecutor

import pytest

from coteach3d.core.errors import ConflictError
from coteach3d.core.registry import checkpoints, jobs
from coteach3d.core.registry.submissions import IdempotencyRecord
from coteach3d.core.schemas.jobs import JobKind


def test_concurrent_claims_lease_each_job_once(harness):
    submitted_ids = [harness.submit_job(kind=JobKind.EVALUATION, parent=1) for _ in range(5)]
    with ThreadPoolExecutor(8) as pool:
        leases = list(pool.map(lambda _: harness.claim_job(), range(16)))
    assert sorted(lease.job_id for lease in leases if lease) == sorted(submitted_ids)


def test_increments_run_in_order_and_chain_their_parents(harness):
    first_job_id = harness.submit_job("plant")
    second_job_id = harness.submit_job("piano")
    lease = harness.claim_job()
    assert (lease.job_id, harness.claim_job()) == (first_job_id, None)
    first_version = harness.publish_version(lease).version
    assert harness.claim_job().job_id == second_job_id
    assert harness.get_job(second_job_id).parent == first_version


def test_job_warns_about_unpromoted_classes(harness):
    harness.run_job("never", class_name="plant")
    assert "lacks plant" in harness.run_job(class_name="piano").warnings[0]


def test_resumed_job_keeps_its_parent(harness):
    harness.run_job()
    job_id = harness.submit_job("piano")
    harness.expire_lease(harness.claim_job())
    harness.activate_version(1)
    assert harness.claim_job() == jobs.Lease(job_id, 2)
    assert harness.get_job(job_id).parent == 2


def test_expired_lease_rejects_writes(harness):
    harness.submit_job()
    stale_lease = harness.expire_lease(harness.claim_job())
    with pytest.raises(jobs.LeaseLostError):
        harness.publish_version(stale_lease)
    current_lease = harness.claim_job()
    with pytest.raises(jobs.LeaseLostError):
        harness.publish_version(stale_lease)
    with pytest.raises(jobs.LeaseLostError):
        checkpoints.save_checkpoint(harness.registry, stale_lease, b"state")
    assert harness.publish_version(current_lease).version == 2


def test_job_fails_after_max_attempts_and_unblocks_the_queue(harness):
    failing_job_id = harness.submit_job()
    queued_job_id = harness.submit_job("piano")
    claimed_ids = [harness.expire_lease(harness.claim_job(max_attempts=2)).job_id for _ in range(3)]
    assert claimed_ids == [failing_job_id, failing_job_id, queued_job_id]
    assert "failed after 2 consecutive interruptions" in harness.get_job(failing_job_id).error


def test_checkpoint_resets_the_interruption_count(harness):
    job_id = harness.submit_job()
    for trainer_state in (b"1", b"2", b"3", b"4"):
        lease = harness.claim_job(max_attempts=2)
        checkpoints.save_checkpoint(harness.registry, lease, trainer_state)
        harness.expire_lease(lease)
    checkpoints.delete_stale_checkpoints(harness.registry)
    assert checkpoints.load_checkpoint(harness.registry, job_id) == b"4"
    assert len(harness.list_keys("checkpoints")) == 1
    harness.publish_version(harness.claim_job(max_attempts=2))
    checkpoints.delete_stale_checkpoints(harness.registry)
    assert checkpoints.load_checkpoint(harness.registry, job_id) is None
    assert harness.list_keys("checkpoints") == []


def test_cancellation_and_publication_exclude_each_other(harness):
    job_id = harness.submit_job()
    lease = harness.claim_job()
    harness.run_transaction(jobs.cancel_job, job_id)
    with pytest.raises(jobs.LeaseLostError):
        harness.publish_version(lease)
    assert harness.stored_versions == [1]
    with pytest.raises(ConflictError, match="already succeeded"):
        harness.run_transaction(jobs.cancel_job, harness.run_job().id)


def test_concurrent_submissions_with_one_key_create_one_job(harness):
    with ThreadPoolExecutor(4) as pool:
        job_ids = set(
            pool.map(lambda _: harness.submit_job(record=IdempotencyRecord("k", "a")), range(8))
        )
    checkpoints.delete_stale_checkpoints(harness.registry)
    assert (
        len(job_ids)
        == len(harness.run_transaction(jobs.list_unfinished_jobs))
        == len(harness.list_keys("datasets"))
        == 1
    )
    with pytest.raises(ConflictError, match="used for another request"):
        harness.submit_job(record=IdempotencyRecord("k", "b"))


def test_job_has_a_phase_only_while_it_runs(harness):
    transitions = [
        (jobs.requeue_job, "queued"),
        (lambda job: jobs.interrupt_job(job, "a test", harness.settings), "queued"),
        (lambda job: jobs.fail_job(job, "a test"), "failed"),
    ]
    job_id = harness.submit_job()
    assert harness.get_job(job_id).phase is None
    for transition, expected_status in transitions:
        harness.claim_job()
        assert harness.get_job(job_id).phase == "preparing"
        with harness.registry.write_transaction() as db:
            transition(jobs.get_job(db, job_id))
        job = harness.get_job(job_id)
        assert (job.status, job.phase) == (expected_status, None)
