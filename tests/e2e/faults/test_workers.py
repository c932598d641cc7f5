"""Fault injection for workers: kills, suspensions, and lost or duplicate broker messages."""

import random
import signal
import time
from contextlib import suppress

import psutil
import psycopg
import pytest

from coteach3d.core.jobs import notifier
from support.jobs import list_job_versions, submit_training_job, wait_until_running
from support.service import is_process_alive, wait_for_job, wait_for_success, wait_until

pytestmark = pytest.mark.slow

KILL_COUNT = 20
PUBLISH_KILL_COUNT = 5


def kill_processes(cluster, kill_target):
    worker = cluster.workers[-1]
    trainers = worker.children()
    for process in {"trainer": trainers, "worker": [worker], "both": [worker, *trainers]}[
        kill_target
    ]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(is_process_alive(trainer.pid) for trainer in trainers))
    if kill_target != "trainer":
        worker.wait()
        cluster.add_worker()


def stall_publishing(connection):
    """Block publishing transactions before commit while `connection` holds advisory lock 1."""
    connection.execute(
        """CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
        CREATE TRIGGER stall AFTER UPDATE ON jobs FOR EACH ROW
        WHEN (NEW.status = 'succeeded') EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(1)"""
    )


def get_blocked_publisher(connection):
    query = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted"
    return connection.execute(query).fetchone()


def test_repeatedly_killed_job_publishes_one_identical_version(start_cluster, minio, train_dataset):
    cluster = start_cluster(minio, max_attempts=99)
    rng = random.Random(0)
    api_client = cluster.replicas[0]
    kill_targets = ["trainer", "worker", "both"] * KILL_COUNT
    with psycopg.connect(cluster.settings["database_url"], autocommit=True) as connection:
        stall_publishing(connection)
        job = submit_training_job(api_client, train_dataset, 200)
        cluster.add_worker()
        for kill_index in range(KILL_COUNT):
            if kill_index < KILL_COUNT - PUBLISH_KILL_COUNT:
                # Alternate between kills during startup and kills during training.
                wait_until(lambda: cluster.workers[-1].children())
                if kill_index % 2:
                    wait_until_running(api_client, job)
                time.sleep(rng.uniform(0, 1.5 if kill_index % 2 else 4))
            else:
                wait_until(lambda: get_blocked_publisher(connection), 900)
            attempt_count = api_client.get_job(job["id"])["attempts"]
            kill_processes(cluster, kill_targets[kill_index])
            if get_blocked_publisher(connection):  # unblock the transaction of the killed client
                connection.execute("SELECT pg_advisory_unlock(1)")
                connection.execute("SELECT pg_advisory_lock(1)")
            wait_until(
                lambda attempt_count=attempt_count: (
                    api_client.get_job(job["id"])["attempts"] > attempt_count
                )
            )
            assert list_job_versions(api_client, job) == []
    job = wait_for_success(api_client, job)
    assert job["attempts"] > KILL_COUNT
    resumed_steps = [
        record["step"]
        for record in cluster.read_log_records()
        if record["message"].startswith("resuming")
    ]
    assert resumed_steps == sorted(resumed_steps)
    assert len(set(resumed_steps)) > 5
    assert resumed_steps[-1] == 200
    reference_job = wait_for_success(
        api_client, submit_training_job(api_client, train_dataset, 200)
    )
    (interrupted_version,) = list_job_versions(api_client, job)
    (reference_version,) = list_job_versions(api_client, reference_job)
    assert interrupted_version["sha256"] == reference_version["sha256"]
    assert len(api_client.list_models()["versions"]) == 3


@pytest.mark.parametrize("is_replaced", [True, False])
def test_worker_with_expired_lease_cannot_publish(start_cluster, minio, train_dataset, is_replaced):
    cluster = start_cluster(minio)
    api_client = cluster.replicas[0]
    frozen_worker = cluster.add_worker()
    job = wait_until_running(api_client, submit_training_job(api_client, train_dataset, 120))
    (trainer,) = frozen_worker.children()
    for process in (frozen_worker, trainer):
        process.suspend()
    if is_replaced:
        cluster.add_worker()
        wait_until_running(api_client, job, attempt=2)
    else:
        time.sleep(cluster.settings["lease_seconds"] + 1)
    trainer.resume()  # first, so that only the lease check can stop it
    wait_until(lambda: trainer.status() == psutil.STATUS_ZOMBIE)
    assert is_replaced or (
        list_job_versions(api_client, job) == [] and api_client.get_job(job["id"])["step"] < 120
    )
    frozen_worker.resume()
    assert wait_for_success(api_client, job)["attempts"] == 2
    assert len(api_client.list_models()["versions"]) == 2


def test_jobs_run_once_despite_lost_or_duplicate_messages(
    start_cluster, minio, redis, train_dataset
):
    cluster = start_cluster(minio, lease_seconds=30)
    api_client = cluster.replicas[0]
    celery_app = notifier.create_celery_app(redis.url)
    jobs = [api_client.evaluate(1, train_dataset)]
    wait_until(lambda: redis.client.llen(notifier.QUEUE_NAME))
    redis.client.flushall()
    for _ in range(2):
        cluster.add_worker()
    wait_for_success(api_client, jobs[-1])

    jobs.append(submit_training_job(api_client, train_dataset, 40))
    for _ in range(6):
        celery_app.send_task(notifier.TASK_NAME, task_id="duplicate")
    wait_until_running(api_client, jobs[-1])
    redis.stop()
    try:
        jobs.append(api_client.evaluate(1, train_dataset))
        for job in jobs:
            wait_for_success(api_client, job)
    finally:
        redis.start()
    jobs.append(wait_for_success(api_client, api_client.evaluate(1, train_dataset)))
    wait_until(lambda: not redis.client.llen(notifier.QUEUE_NAME))  # the workers reconnected

    started_job_ids = [
        record["job"]
        for record in cluster.read_log_records()
        if record["message"].endswith(" starts")
    ]
    assert sorted(started_job_ids) == sorted(job["id"] for job in jobs)
    assert len(api_client.list_models()["versions"]) == 2


def test_crashing_job_fails_without_blocking_queue(start_cluster, minio, train_dataset):
    cluster = start_cluster(minio, max_attempts=3)
    api_client = cluster.replicas[0]
    worker = cluster.add_worker()
    crashing_job = submit_training_job(api_client, train_dataset, 20)
    queued_job = submit_training_job(api_client, train_dataset, 5)
    for attempt in (1, 2, 3):
        wait_until(
            lambda attempt=attempt: api_client.get_job(crashing_job["id"])["attempts"] == attempt
        )
        (trainer,) = wait_until(worker.children)
        trainer.send_signal(signal.SIGSEGV)
    crashing_job = wait_for_job(api_client, crashing_job)
    assert (crashing_job["status"], crashing_job["attempts"]) == ("failed", 3)
    assert "killed by signal 11" in crashing_job["error"]
    assert wait_for_success(api_client, queued_job)["version"] == 2


def test_terminated_worker_requeues_job_without_consuming_attempt(
    start_cluster, minio, train_dataset
):
    cluster = start_cluster(minio, max_attempts=1, lease_seconds=600)
    api_client = cluster.replicas[0]
    worker = cluster.add_worker()
    job = wait_until_running(api_client, submit_training_job(api_client, train_dataset, 100))
    worker.terminate()
    assert (worker.wait(30), api_client.get_job(job["id"])["status"]) == (0, "queued")
    cluster.add_worker()
    assert wait_for_success(api_client, job)["attempts"] == 2


def test_distributed_job_resumes_after_process_is_killed(start_cluster, minio, train_dataset):
    cluster = start_cluster(minio, training_processes=2, lease_seconds=30)
    api_client = cluster.replicas[0]
    worker = cluster.add_worker()
    job = wait_until_running(api_client, submit_training_job(api_client, train_dataset, 100))
    max(worker.children(), key=lambda process: process.cmdline()[-3]).kill()
    assert wait_for_success(api_client, job)["attempts"] == 2
    assert any(record["message"].startswith("resuming") for record in cluster.read_log_records())
