"""A local service for tests, and helpers that poll jobs and processes."""

import os
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from coteach3d.cli.local_service import CLI_COMMAND, run_local_service
from support.http_client import Client

SHORT_INTERVAL_ENVIRONMENT = {
    "COTEACH3D_POLL_SECONDS": "0.1",
    "COTEACH3D_CHECKPOINT_SECONDS": "0.3",
    "COTEACH3D_LEASE_SECONDS": "3",
}
SMALL_BATCH_SETTINGS = {"batch_size": 2}
NO_WORKER_COMMAND = ("sh", "-c", 'exec "$@" --no-worker', "sh", *CLI_COMMAND)


@dataclass(frozen=True)
class RunningService:
    url: str
    process: subprocess.Popen
    client: Client


@contextmanager
def run_test_service(directory, environment=None, command=CLI_COMMAND):
    """Run a local service in `directory`, and yield it with a `support.http_client.Client`."""
    with run_local_service(directory, environment, command) as service:
        client = Client(service.url, (environment or {}).get("COTEACH3D_ADMIN_KEYS"))
        with closing(client.http):
            yield RunningService(service.url, service.process, client)


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` and return its first truthy value. Fail after `timeout_seconds`."""
    start_time = time.monotonic()
    while not (value := condition()):
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < timeout_seconds, f"condition not met within {timeout_seconds} s"
        time.sleep(
            0.05 if elapsed_seconds < 2 else 0.3
        )  # polling takes CPU time from the awaited job
    return value


def wait_for_job(client, job):
    return wait_until(
        lambda: (current_job := client.get_job(job["id"]))["finished_at"] and current_job, 900
    )


def wait_for_success(client, job):
    job = wait_for_job(client, job)
    assert job["status"] == "succeeded", job["reason"]
    return job


def list_child_pids(pid):
    children_files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in children_files for child in path.read_text().split()]


def is_process_alive(pid):
    """Return whether `pid` is running. A zombie has no /proc/PID/exe, so it counts as dead."""
    return os.access(f"/proc/{pid}/exe", os.F_OK)
