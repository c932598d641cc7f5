"""Files attached to a job, each referenced by one column of the job's row."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy.orm import Session

from coteach3d.core.registry import jobs
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files


@dataclass(frozen=True, slots=True)
class JobFile:
    """A type of file of which each job has at most one."""

    column: Literal["checkpoint", "labels_file"]  # the attribute of `Job` that holds the key
    key_template: str
    remedy: str | None = None  # for the CorruptFileError that `load_content` may raise

    def save_content(self, registry: Registry, lease: jobs.Lease, content: bytes) -> None:
        """Replace the leased job's file. This is progress, so it resets `job.interruptions`."""
        with (
            files.stage_file(registry, self.key_template, content) as key,
            registry.write_transaction() as db,
        ):
            job = jobs.get_leased_job(db, lease)
            self.schedule_deletion(db, job)
            setattr(job, self.column, files.commit_file(db, key))
            job.interruptions = 0
        files.collect_garbage(registry)

    def load_content(self, registry: Registry, job_id: str) -> bytes | None:
        """Return the verified content of the file of job `job_id`, or None if it has none."""
        file = files.open_referenced_file(
            registry, lambda db: getattr(jobs.get_job(db, job_id), self.column), self.remedy
        )
        if file is None:
            return None
        with file:
            return file.read()

    def schedule_deletion(self, db: Session, job: Job) -> None:
        """Clear the column of `job`, and let garbage collection delete its file, if any."""
        files.schedule_deletion(db, getattr(job, self.column))
        setattr(job, self.column, None)
