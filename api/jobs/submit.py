"""Idempotent job submission, with a dataset that is uploaded or in object storage."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from coteach3d.api.jobs.validation import DatasetValidator
from coteach3d.api.request_body import S3Source, Upload
from coteach3d.api.serving.task_pool import TaskPool
from coteach3d.core.errors import ErrorCode, ProblemError
from coteach3d.core.jobs.notifier import WorkerNotifier
from coteach3d.core.registry import submissions
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage.sources import DatasetSources
from coteach3d.core.registry.storage.store import compute_sha256
from coteach3d.core.registry.submissions import IdempotencyRecord
from coteach3d.core.validation.uploads import CheckResult, DatasetRequirements, check_upload

log = logging.getLogger(__name__)


def compute_fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def make_idempotency_record(
    idempotency_key: str,
    request_path: str,
    options: BaseModel,
    dataset_source: Upload | S3Source | None,
) -> IdempotencyRecord:
    """Fingerprint a request: an upload by its content, and an S3 source by its URL.

    A retry therefore finds its job even after the source has been deleted.
    """
    if isinstance(dataset_source, Upload):
        dataset_ids = [
            compute_sha256(upload.content)
            for upload in (dataset_source, dataset_source.validation_upload)
            if upload
        ]
    else:
        dataset_ids = (
            [dataset_source.url, dataset_source.validation_url or ""] if dataset_source else []
        )
    option_values = options.model_dump(mode="json", exclude_defaults=True)
    return IdempotencyRecord(
        f"header {idempotency_key}", compute_fingerprint(request_path, option_values, dataset_ids)
    )


@dataclass(frozen=True, slots=True)
class JobQueue:
    registry: Registry
    sources: DatasetSources
    notifier: WorkerNotifier
    task_pool: TaskPool

    @contextmanager
    def open_as_upload(self, dataset_source: Upload | S3Source) -> Iterator[Upload]:
        """Yield an Upload. Copy an S3 source, so validation and training read one copy."""
        if isinstance(dataset_source, Upload):
            yield dataset_source
            return
        with ExitStack() as stack:

            def copy_source(url: str, validation_upload: Upload | None = None) -> Upload:
                snapshot = self.sources.create_snapshot(self.sources.resolve_source(url))
                return Upload(url, stack.enter_context(snapshot), validation_upload)

            yield copy_source(
                dataset_source.url,
                copy_source(dataset_source.validation_url)
                if dataset_source.validation_url
                else None,
            )

    def find_existing_job(self, record: IdempotencyRecord | None) -> Job | None:
        """Return the job that `record` already identifies, if any.

        Call this before validation: once a job has succeeded, its request is a conflict.
        """
        if record is None:
            return None
        with self.registry.read_transaction() as db:
            return submissions.find_existing_job(db, record)

    def enqueue_job(
        self, job: Job, record: IdempotencyRecord | None, upload: Upload | None = None
    ) -> Job:
        """Store `job` and `upload`. Return `job`, or the existing job that matches `record`."""
        uploads = (upload, upload and upload.validation_upload)
        contents = (
            dataset_upload.content if dataset_upload else None for dataset_upload in uploads
        )
        stored_job = submissions.enqueue_job(self.registry, job, record, *contents)
        if stored_job is job:
            log.info("job %s is %s", job.id, job.status, extra={"job": job.id})
            self.notifier.notify_workers()
        return stored_job

    def _check_upload(
        self, upload: Upload, requirements: DatasetRequirements
    ) -> CheckResult | None:
        """A DatasetValidator. If the task pool cannot run the check, it is left to the job."""
        task = partial(check_upload, upload.content, upload.name, requirements)
        try:
            return self.task_pool.run_task(task, upload.size_bytes)
        except CancelledError:  # the service is stopping
            return None
        except ProblemError as error:
            if error.code not in (ErrorCode.INSUFFICIENT_MEMORY, ErrorCode.OVERLOADED):
                raise
            log.info("the check of a dataset is left to its job: %s", error.cause)
            return None

    def validate_and_enqueue_job(
        self,
        validate_job: Callable[[Upload, DatasetValidator], Job],
        dataset_source: Upload | S3Source,
        record: IdempotencyRecord | None,
    ) -> Job:
        if existing_job := self.find_existing_job(record):
            return existing_job
        with self.open_as_upload(dataset_source) as upload:
            job = validate_job(upload, self._check_upload)
            job.source = dataset_source.url if isinstance(dataset_source, S3Source) else None
            return self.enqueue_job(job, record, upload)
