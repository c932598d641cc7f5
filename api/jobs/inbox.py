"""The S3 inbox: queue one job for each `inbox/NAME/job.json`.

Every replica polls. An idempotency record in the database prevents duplicate jobs.
"""

import hashlib
import logging
from functools import partial

from coteach3d.api.jobs import validation
from coteach3d.api.jobs.inbox_scanner import InboxScanner
from coteach3d.api.jobs.submit import JobQueue, compute_fingerprint
from coteach3d.api.request_body import (
    MAX_OPTIONS_BODY_BYTES,
    S3Source,
    get_source_field_names,
    parse_json_fields,
    pop_s3_source,
    validate_options,
)
from coteach3d.api.schemas.requests import IncrementRequest
from coteach3d.core.errors import (
    BadInputError,
    OutageError,
    OverloadedError,
    ProblemError,
    TooLargeError,
)
from coteach3d.core.registry import jobs, submissions
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.storage.sources import MANIFEST_FILENAME, ObjectEntry
from coteach3d.core.registry.storage.store import compute_sha256
from coteach3d.core.registry.submissions import IdempotencyRecord
from coteach3d.core.schemas.jobs import JobKind
from coteach3d.core.schemas.option_names import check_option_names

log = logging.getLogger(__name__)


class Inbox:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self._sources = queue.sources
        self._bucket = queue.sources.s3.service_bucket
        self._scanner = InboxScanner(queue.sources)

    def _get_directory_url(self, manifest: ObjectEntry) -> str:
        return f"s3://{self._bucket}/{manifest.key.removesuffix(MANIFEST_FILENAME)}"

    def _make_idempotency_key(self, manifest: ObjectEntry) -> str:
        """Return an idempotency key that differs for each upload of `manifest`."""
        timestamp = manifest.modified_at.timestamp()
        return f"inbox {compute_fingerprint(manifest.key, manifest.etag, timestamp)}"

    def poll_manifests(self) -> None:
        """Submit new manifests, oldest first. A transient error ends the poll, to keep order."""
        manifests_by_key = {
            self._make_idempotency_key(manifest): manifest
            for manifest in self._scanner.scan_manifests()
        }
        with self._queue.registry.read_transaction() as db:
            new_keys = manifests_by_key.keys() - submissions.find_recorded_keys(
                db, manifests_by_key
            )
        new_manifests = [manifests_by_key[idempotency_key] for idempotency_key in new_keys]
        for manifest in sorted(new_manifests, key=lambda entry: (entry.modified_at, entry.key)):
            try:
                self._submit_manifest(manifest)
            except (OutageError, OverloadedError):
                raise
            except ProblemError as error:
                self._record_failed_job(manifest, str(error))
            except Exception as error:
                log.exception("unexpected error in the inbox")
                self._record_failed_job(manifest, f"validating the job raised {error!r}")

    def _download_manifest(self, manifest: ObjectEntry) -> bytes:
        if manifest.size_bytes > MAX_OPTIONS_BODY_BYTES:
            raise TooLargeError(
                f"the manifest size of {manifest.size_bytes:,} bytes exceeds the limit of "
                f"{MAX_OPTIONS_BODY_BYTES:,} bytes",
                file=MANIFEST_FILENAME,
            )
        with self._sources.download_entry(self._bucket, manifest) as content:
            return content.read()

    def _parse_manifest(
        self, manifest: ObjectEntry, manifest_bytes: bytes
    ) -> tuple[IncrementRequest, S3Source]:
        manifest_fields = parse_json_fields(manifest_bytes, MANIFEST_FILENAME)
        valid_names = (
            *IncrementRequest.model_fields,
            *get_source_field_names(with_validation=True),
        )
        check_option_names(manifest_fields, valid_names, file_name=MANIFEST_FILENAME)
        fields = {"source": self._get_directory_url(manifest)} | manifest_fields
        s3_source = pop_s3_source(fields, with_validation=True)
        request = validate_options(IncrementRequest, fields, MANIFEST_FILENAME)
        if request.dry_run:
            raise BadInputError(
                "`dry_run` is true, but the inbox cannot return a dry run's report",
                file=MANIFEST_FILENAME,
            )
        return request, s3_source

    def _compute_legacy_fingerprint(self, manifest: ObjectEntry, s3_source: S3Source) -> str:
        """Return the fingerprint that release e42b367 stored. Equal ETags imply equal content."""
        urls = (s3_source.url, s3_source.validation_url)
        sources = [self._sources.resolve_source(url) for url in urls if url]
        etags = [[(entry.key, entry.etag) for entry in source.entries] for source in sources]
        return compute_fingerprint(manifest.key, manifest.etag, etags)

    def _find_duplicate_job(
        self, manifest: ObjectEntry, s3_source: S3Source, fingerprint: str
    ) -> Job | None:
        """Return a job for the same manifest and datasets, comparing content and not ETags."""
        legacy_fingerprint = self._compute_legacy_fingerprint(manifest, s3_source)
        with self._queue.registry.read_transaction() as db:
            if legacy_jobs := submissions.list_jobs_by_fingerprint(db, legacy_fingerprint):
                return legacy_jobs[0]
            candidates = submissions.list_jobs_by_fingerprint(db, fingerprint)
        if not candidates:
            return None
        with self._queue.open_as_upload(s3_source) as upload:
            checksums = [
                compute_sha256(snapshot.content) if snapshot else None
                for snapshot in (upload, upload.validation_upload)
            ]
        return next((job for job in candidates if [job.dataset, job.validation] == checksums), None)

    def _submit_manifest(self, manifest: ObjectEntry) -> None:
        manifest_bytes = self._download_manifest(manifest)
        request, s3_source = self._parse_manifest(manifest, manifest_bytes)
        fingerprint = compute_fingerprint(manifest.key, hashlib.sha256(manifest_bytes).hexdigest())
        record = IdempotencyRecord(self._make_idempotency_key(manifest), fingerprint, strict=False)
        if self._queue.find_existing_job(record):
            return  # another replica submitted it during this poll
        # Uploading an identical directory again must not create a second job.
        if duplicate_job := self._find_duplicate_job(manifest, s3_source, fingerprint):
            with self._queue.registry.write_transaction() as db:
                submissions.link_to_job(db, record, duplicate_job)
            return
        validate_job = partial(validation.validate_increment_job, self._queue.registry, request)
        self._queue.validate_and_enqueue_job(validate_job, s3_source, record)

    def _record_failed_job(self, manifest: ObjectEntry, error_message: str) -> None:
        if self._sources.find_entry(self._bucket, manifest.key) != manifest:
            return  # the manifest was replaced or deleted after it was listed
        source_url = self._get_directory_url(manifest)
        job = Job(kind=JobKind.INCREMENTAL, classes=[], options={}, source=source_url)
        jobs.fail_job(job, error_message)
        record = IdempotencyRecord(self._make_idempotency_key(manifest), "", strict=False)
        self._queue.enqueue_job(job, record)
