"""Recovery of a running job after its trainer, worker or server process is killed."""

import os
import random
import signal
import sys
import time
from contextlib import suppress

import pytest

from support.jobs import submit_training_job, wait_until_running
from support.service import (
    SHORT_INTERVAL_ENVIRONMENT,
    is_process_alive,
    list_child_pids,
    run_test_service,
    wait_for_success,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

# Training is bit-for-bit reproducible on the CPU.
CPU_ENVIRONMENT = SHORT_INTERVAL_ENVIRONMENT | {"COTEACH3D_DEVICE": "cpu"}


def get_pids_by_role(service):
    worker_pids = list_child_pids(service.process.pid)
    trainer_pids = [
        trainer_pid for worker_pid in worker_pids for trainer_pid in list_child_pids(worker_pid)
    ]
    return {"server": [service.process.pid], "worker": worker_pids, "trainer": trainer_pids}


def assert_matches_uninterrupted_job(client, job, train_dataset):
    job = wait_for_success(client, job)
    wait_for_success(client, submit_training_job(client, train_dataset, job["steps"]))
    _, interrupted_version, uninterrupted_version = client.list_models()["versions"]
    assert (interrupted_version["job"], interrupted_version["sha256"]) == (
        job["id"],
        uninterrupted_version["sha256"],
    )


def kill_process_during_job(service, job, role):
    job_state = wait_until_running(service.client, job, job["attempts"] + 1)
    pids_by_role = get_pids_by_role(service)
    os.kill(pids_by_role[role][0], signal.SIGKILL)
    wait_until(lambda: not is_process_alive(pids_by_role["trainer"][0]))
    return job_state


def test_job_resumes_after_any_process_is_killed(tmp_path, train_dataset):
    with run_test_service(tmp_path, CPU_ENVIRONMENT) as service:
        job = submit_training_job(service.client, train_dataset, 150)
        for role in ("trainer", "worker", "server"):
            assert len(service.client.list_models()["versions"]) == 1
            job = kill_process_during_job(service, job, role)
    with run_test_service(tmp_path, CPU_ENVIRONMENT) as service:
        steps = [job_state["step"] for job_state in service.client.watch_job(job["id"])]
        assert min(steps) > 0, "the job restarted from step 0"
        assert_matches_uninterrupted_job(service.client, job, train_dataset)


@pytest.mark.slow
def test_job_creates_one_version_despite_random_kills(tmp_path, train_dataset, bedroom_scan):
    rng = random.Random(0)
    with run_test_service(tmp_path, CPU_ENVIRONMENT | {"COTEACH3D_MAX_ATTEMPTS": "99"}) as service:
        job = submit_training_job(service.client, train_dataset, 200)
        for _ in range(15):
            time.sleep(rng.uniform(0, 7))
            with suppress(ProcessLookupError, FileNotFoundError):
                for pid in get_pids_by_role(service)[rng.choice(["worker", "trainer"])]:
                    os.kill(pid, signal.SIGKILL)
            assert service.client.detect(bedroom_scan)["boxes"]
        assert service.client.get_job(job["id"])["attempts"] > 3
        assert_matches_uninterrupted_job(service.client, job, train_dataset)
