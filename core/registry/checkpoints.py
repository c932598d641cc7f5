"""Training checkpoints: the latest trainer state of each unfinished job."""

from sqlalchemy import select

from coteach3d.core.registry import jobs
from coteach3d.core.registry.db.schema import UNFINISHED_STATUSES, Job
from coteach3d.core.registry.job_files import JobFile
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files

_CHECKPOINT_FILE = JobFile("checkpoint", "checkpoints/{}.pt")


def save_checkpoint(registry: Registry, lease: jobs.Lease, trainer_state: bytes) -> None:
    """Replace the checkpoint of the leased job with `trainer_state`."""
    _CHECKPOINT_FILE.save_content(registry, lease, trainer_state)


def load_checkpoint(registry: Registry, job_id: str) -> bytes | None:
    """Return the checkpoint of job `job_id`, or None if it has none."""
    return _CHECKPOINT_FILE.load_content(registry, job_id)


def delete_stale_checkpoints(registry: Registry) -> None:
    """Delete the checkpoints of finished jobs, and every other file whose deletion is due."""
    finished_jobs_query = select(Job).where(
        Job.checkpoint.is_not(None), Job.status.not_in(UNFINISHED_STATUSES)
    )
    with registry.read_transaction() as db:
        if not (db.scalar(finished_jobs_query.limit(1)) or files.list_expired_keys(db)):
            return
    with registry.write_transaction() as db:
        for job in db.scalars(finished_jobs_query).all():
            _CHECKPOINT_FILE.schedule_deletion(db, job)
    files.collect_garbage(registry)
