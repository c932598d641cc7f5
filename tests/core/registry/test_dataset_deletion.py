"""Deleting a dataset deletes its other copies, or reports them."""

import io

from sqlalchemy import select

from coteach3d.core.registry.db.schema import CheckSetSource, Job, PendingDeletion
from coteach3d.core.registry.deletion import delete_check_set, delete_dataset, delete_version
from coteach3d.core.registry.publishing import CheckSetCandidate, VersionCandidate, publish_version
from coteach3d.core.registry.storage.sources import DatasetSources
from coteach3d.core.registry.submissions import enqueue_job
from coteach3d.core.settings import Settings


def publish_job(harness, dataset, validation, check_set_source, source_url=None):
    job = Job(kind="incremental", classes=["plant"], options={}, source=source_url)
    enqueue_job(harness.registry, job, None, io.BytesIO(dataset), io.BytesIO(validation))
    check_set = CheckSetCandidate(check_set_source, b"scans", 1, {"plant": 1})
    candidate = VersionCandidate(b"model", {"classes": [], "metrics": {}}, [check_set], [])
    publish_version(harness.registry, harness.claim_job(), candidate, "never")
    return job


def test_delete_dataset_returns_the_versions_that_hold_its_scans(harness):
    sha256 = publish_job(harness, b"a", b"b", CheckSetSource.HELD_OUT).dataset  # version 2
    publish_job(harness, b"b", b"a", CheckSetSource.VALIDATION)
    publish_job(harness, b"a", b"b", CheckSetSource.VALIDATION)
    publish_job(harness, b"b", b"a", CheckSetSource.HELD_OUT)
    for _ in range(2):
        publish_job(harness, b"a", b"b", CheckSetSource.HELD_OUT)
    delete_check_set(harness.registry, 6)
    delete_version(harness.registry, 7)
    assert delete_dataset(harness.registry, sha256) == [2, 3]
    assert len(harness.list_keys("checks")) == 4


def test_delete_dataset_deletes_its_presigned_uploads(open_harness, minio, tmp_path):
    harness = open_harness(Settings(data_dir=tmp_path, **minio.make_isolated_settings()))
    sources = DatasetSources(harness.registry, harness.settings)

    def upload_files(*file_names):
        source_url = sources.create_presigned_upload(file_names).source
        for file_name in file_names:
            key = source_url.partition("/registry/")[2] + file_name
            harness.registry.store.put(key, io.BytesIO(b"a"))
        return source_url

    for source_url in (upload_files("1.ply", "1.json"), upload_files("a.zip", "a.zip2") + "a.zip"):
        job = publish_job(harness, b"a", b"b", CheckSetSource.HELD_OUT, source_url)
    delete_dataset(harness.registry, job.dataset)
    assert [key.rpartition("/")[2] for key in harness.list_keys("uploads")] == ["a.zip2"]
    with harness.registry.read_transaction() as db:  # so a later PUT to their URLs still expires
        assert len(db.scalars(select(PendingDeletion.key)).all()) == 4
