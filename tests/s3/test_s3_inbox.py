"""The inbox's duplicate check and request count, and keys that are not printable."""

import hashlib
import io
import json
import zipfile
from collections import Counter
from contextlib import closing

import httpx
import pytest
from minio.sseconfig import Rule, SSEConfig
from sqlalchemy import select

from coteach3d.api.app import prepare_registry
from coteach3d.api.jobs import inbox_scanner
from coteach3d.api.jobs.inbox import Inbox
from coteach3d.api.jobs.submit import JobQueue
from coteach3d.api.serving.task_pool import TaskPool
from coteach3d.core.errors import BadInputError, OutageError, OverloadedError
from coteach3d.core.jobs.notifier import WorkerNotifier
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.storage.sources import DatasetSources
from coteach3d.core.registry.submissions import IdempotencyRecord
from support.s3_proxy import make_error_response

MANIFEST = b'{"classes": ["plant"]}'
INVALID_MANIFEST = b"{}"
SCREENSHOT_NAME = "Screenshot 2027-01-09 at 9.41.00\u202fAM.png"


@pytest.fixture
def queue(make_settings):
    settings = make_settings()
    registry = prepare_registry(settings)
    sources = DatasetSources(registry, settings)
    with closing(TaskPool(settings, max_queued_tasks=1)) as task_pool:
        yield JobQueue(registry, sources, WorkerNotifier(settings), task_pool)
    registry.engine.dispose()


@pytest.fixture
def put_object(server, bucket, queue):
    client = server.client
    return lambda key, content: client.put_object(
        bucket_name=bucket, object_name=key, data=io.BytesIO(content), length=len(content)
    )


def list_jobs(queue):
    with queue.registry.read_transaction() as db:
        return db.scalars(select(Job).order_by(Job.position)).all()


def test_encrypted_bucket_detects_duplicates_by_content(
    queue, put_object, server, bucket, train_dataset
):
    encryption = SSEConfig(Rule.new_sse_kms_rule(server.KMS_KEY_ID))
    server.client.set_bucket_encryption(bucket_name=bucket, config=encryption)
    inbox = Inbox(queue)
    etags = set()
    for _ in range(2):
        etags.add(put_object("inbox/a/train.zip", train_dataset.read_bytes()).etag)
        etags.add(put_object("inbox/a/job.json", MANIFEST).etag)
        inbox.poll_manifests()
    assert len(etags) == 4
    assert [(job.status, job.source) for job in list_jobs(queue)] == [
        ("queued", f"s3://{bucket}/inbox/a/")
    ]
    put_object("inbox/a/train.zip", b"other content")
    put_object("inbox/a/job.json", MANIFEST)
    inbox.poll_manifests()
    put_object("inbox/a/train.zip", train_dataset.read_bytes())
    put_object("inbox/a/job.json", b'{"classes": ["missing"]}')
    inbox.poll_manifests()
    assert [job.status for job in list_jobs(queue)] == ["queued", "failed", "failed"]


def test_record_of_e42b367_prevents_a_second_job(queue, put_object, bucket):
    def hash_as_e42b367(*parts):
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    dataset_etag = put_object("inbox/a/train.zip", b"dataset").etag
    put_object("inbox/a/job.json", MANIFEST)
    manifest = queue.sources.find_entry(bucket, "inbox/a/job.json")
    record = IdempotencyRecord(
        f"inbox {hash_as_e42b367(manifest.key, manifest.etag, manifest.modified_at.timestamp())}",
        hash_as_e42b367(manifest.key, manifest.etag, [[("inbox/a/train.zip", dataset_etag)]]),
    )
    queue.enqueue_job(Job(kind="incremental", classes=[], options={}, status="succeeded"), record)
    inbox = Inbox(queue)
    inbox.poll_manifests()
    put_object("inbox/a/job.json", MANIFEST)
    assert queue.sources.find_entry(bucket, manifest.key) != manifest
    inbox.poll_manifests()
    assert [job.status for job in list_jobs(queue)] == ["succeeded"]


@pytest.mark.parametrize(
    ("page_size", "max_head_count", "max_poll_count"), [(1000, 0, 1), (10, 16, 3)]
)
def test_poll_request_count_is_independent_of_finished_directories(
    queue, put_object, proxy, monkeypatch, page_size, max_head_count, max_poll_count
):
    monkeypatch.setattr(inbox_scanner, "PAGE_SIZE", page_size)
    inbox = Inbox(queue)
    for indices in (range(18), range(18, 36)):
        for index in indices:
            put_object(f"inbox/{index}/job.json", INVALID_MANIFEST)
        inbox.poll_manifests()
        assert len(list_jobs(queue)) == indices.stop
        proxy.requests.clear()
        inbox.poll_manifests()
        counts_by_method = Counter(request.method for request in proxy.requests)
        assert counts_by_method["GET"] == 1 and counts_by_method["HEAD"] <= max_head_count
    for index in range(0, 36, 5):
        put_object(f"inbox/{index}/job.json", INVALID_MANIFEST + b"\n")
    for _ in range(max_poll_count):
        inbox.poll_manifests()
    assert len(list_jobs(queue)) == 36 + 8


def test_large_inbox_notices_late_and_corrected_manifests_at_once(
    queue, put_object, proxy, bucket, monkeypatch
):
    monkeypatch.setattr(inbox_scanner, "PAGE_SIZE", 2)
    monkeypatch.setattr(inbox_scanner, "MAX_FINISHED_CHECKS", 0)
    inbox = Inbox(queue)
    for key in ("unreadable/job.json", "late/scan.npy", "late/nested/job.json"):
        put_object(f"inbox/{key}", INVALID_MANIFEST)
    inbox.poll_manifests()
    proxy.intercept = lambda request: (
        make_error_response(403, "AccessDenied") if "/unreadable/" in request.path else None
    )
    for manifest in (INVALID_MANIFEST, INVALID_MANIFEST + b"\n"):
        put_object("inbox/late/job.json", manifest)
        inbox.poll_manifests()
    assert [job.source for job in list_jobs(queue)] == [
        f"s3://{bucket}/inbox/{name}/" for name in ("unreadable", "late", "late")
    ]


def test_transient_error_fails_no_job(queue, put_object, proxy, monkeypatch):
    def refuse_job(*_):
        raise OverloadedError("the task queue is full")

    put_object("inbox/a/train.zip", b"dataset")
    put_object("inbox/a/job.json", MANIFEST)
    proxy.intercept = lambda request: (
        make_error_response(500, "InternalError") if request.path.endswith("job.json") else None
    )
    with pytest.raises(OutageError):
        Inbox(queue).poll_manifests()
    proxy.intercept = lambda request: None
    monkeypatch.setattr(JobQueue, "validate_and_enqueue_job", refuse_job)
    with pytest.raises(OverloadedError):
        Inbox(queue).poll_manifests()
    assert list_jobs(queue) == []


def test_source_accepts_keys_that_are_not_printable(queue, put_object, bucket):
    file_names = ["scan\u202f1.npy", "scan\t2.npy", SCREENSHOT_NAME]
    for file_name in (*file_names, "Icon\r", ".hidden\r"):
        put_object(f"site\u202f4/{file_name}", file_name.encode())
    source = queue.sources.resolve_source(f"s3://{bucket}/site\u202f4/")
    with queue.sources.create_snapshot(source) as file, zipfile.ZipFile(file) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {
            name: name.encode() for name in file_names
        }


def test_presigned_zip_beside_a_macos_icon_is_the_dataset(queue):
    upload = queue.sources.create_presigned_upload(["train\u202f1.zip", "Icon\r"])
    for file_name, url in upload.urls.items():
        httpx.put(url, content=file_name.encode(), trust_env=False).raise_for_status()
    with queue.sources.create_snapshot(queue.sources.resolve_source(upload.source)) as file:
        assert file.read().decode() == "train\u202f1.zip"
    for file_name in ("a\0b", "a\nb", "a\ud800b"):
        with pytest.raises(BadInputError, match=f"U\\+{ord(file_name[1]):04X}"):
            queue.sources.create_presigned_upload([file_name])
