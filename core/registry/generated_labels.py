"""The 3D labels that a job generated from images. They are deleted with the job's dataset."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from coteach3d.core.registry import jobs
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.job_files import JobFile
from coteach3d.core.registry.registry import Registry

_LABELS_FILE = JobFile("labels_file", "labels/{}.safetensors", remedy="Submit the dataset again.")


def save_generated_labels(registry: Registry, lease: jobs.Lease, content: bytes) -> None:
    """Replace the generated labels of the leased job with `content`."""
    _LABELS_FILE.save_content(registry, lease, content)


def load_generated_labels(registry: Registry, job_id: str) -> bytes | None:
    """Return the generated labels of job `job_id`, or None if it has none."""
    return _LABELS_FILE.load_content(registry, job_id)


def delete_labels_for_dataset(db: Session, dataset_sha256: str) -> None:
    for job in db.scalars(select(Job).where(Job.dataset == dataset_sha256)):
        _LABELS_FILE.schedule_deletion(db, job)
