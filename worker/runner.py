"""The job runner: it claims jobs, runs each attempt in subprocesses, and renews the lease."""

import logging
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from coteach3d.core.errors import OutageError
from coteach3d.core.registry import checkpoints, jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.runtime import subprocesses
from coteach3d.core.runtime.periodic import PeriodicTask
from coteach3d.core.settings import Settings

log = logging.getLogger(__name__)

# By default, a thread spins at a barrier for milliseconds, while detection has the other's core.
OPENMP_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000"}

Process = subprocess.Popen[bytes]


@contextmanager
def _spawn_attempt(
    lease: jobs.Lease, settings: Settings, world_size: int
) -> Iterator[Sequence[Process]]:
    """Yield the `world_size` processes of an attempt, in rank order. Kill them on exit."""
    with ExitStack() as stack:
        rendezvous_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="coteach3d-"))
        processes = []
        for rank in range(world_size):
            arguments = (lease.job_id, lease.attempt, rank, world_size, rendezvous_directory)
            process = subprocesses.spawn_child_process(
                "coteach3d.worker.attempt",
                settings,
                *map(str, arguments),
                environment=OPENMP_ENVIRONMENT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def _describe_exit(processes: Sequence[Process]) -> str | None:
    """Describe the exit that ended the attempt, or return None if it is still running.

    Ranks above 0 exit with code 0 after training, which does not end the attempt.
    """
    for rank, process in enumerate(processes):
        if (exit_code := process.poll()) or (exit_code == 0 and rank == 0):
            if exit_code < 0:
                return f"was killed by signal {-exit_code}"
            return f"exited with code {exit_code}"
    return None


class JobRunner:
    """Runs one job at a time. It is thread-safe, and logs errors instead of raising them."""

    def __init__(self, settings: Settings, stop_event: threading.Event) -> None:
        self._registry = Registry(settings)
        self._settings = settings
        self._stop_event = stop_event
        self._lock = threading.Lock()
        self._drain_task = PeriodicTask("polling the job queue", self._drain_queue)
        self._cleanup_task = PeriodicTask(
            "garbage collection", lambda: checkpoints.delete_stale_checkpoints(self._registry)
        )

    def run_pending_jobs(self) -> None:
        """Run jobs until none is runnable, or until `stop_event` requeues the current job."""
        with self._lock:
            self._drain_task()

    def _drain_queue(self) -> None:
        while not self._stop_event.is_set():
            self._cleanup_task()
            with self._registry.read_transaction() as db:
                if not jobs.has_claimable_job(db):
                    return
            # Check the store before claiming, so that an outage does not use up a job's attempts.
            self._registry.store.ensure_exists()
            with self._registry.write_transaction() as db:
                if not (lease := jobs.claim_job(db, self._settings)):
                    return
                requires_training = jobs.get_job(db, lease.job_id).requires_training
            log.info(
                "job %s: attempt %d starts",
                lease.job_id,
                lease.attempt,
                extra={"job": lease.job_id},
            )
            world_size = self._settings.training_processes if requires_training else 1
            with suppress(jobs.LeaseLostError):  # the normal exit: the attempt finished the job
                self._supervise_attempt(lease, world_size)

    def _supervise_attempt(self, lease: jobs.Lease, world_size: int) -> None:
        """Start an attempt, and renew `lease` until a process exits or `stop_event` is set."""
        settings = self._settings
        interval_seconds = min(settings.poll_seconds, settings.lease_seconds / 3)
        with _spawn_attempt(lease, settings, world_size) as processes:
            while not self._stop_event.wait(interval_seconds):
                exit_description = _describe_exit(processes)
                with suppress(OutageError), self._registry.write_transaction() as db:
                    job = jobs.get_leased_job(db, lease)
                    if exit_description:
                        jobs.interrupt_job(job, f"the attempt process {exit_description}", settings)
                        return
                    jobs.renew_lease(db, job, settings)
        with self._registry.write_transaction() as db:
            jobs.requeue_job(jobs.get_leased_job(db, lease))
