"""Regions, versioned buckets and object lock."""

import io
from datetime import timedelta
from urllib.parse import urlsplit

import httpx
import pytest
import urllib3
from minio.commonconfig import COMPLIANCE, ENABLED
from minio.objectlockconfig import DAYS, ObjectLockConfig
from minio.versioningconfig import SUSPENDED, VersioningConfig

from coteach3d.cli.doctor.storage import check_registry
from coteach3d.core.errors import BadInputError, StorageError
from coteach3d.core.registry.storage.s3 import S3
from coteach3d.core.registry.storage.store import PROBE_KEY_PREFIX
from support.s3_proxy import make_error_response, run_proxy


def set_versioning(server, bucket, status):
    server.client.set_bucket_versioning(bucket_name=bucket, config=VersioningConfig(status))


def list_version_names(server, bucket):
    versions = server.client.list_objects(bucket_name=bucket, recursive=True, include_version=True)
    return [version.object_name for version in versions]


def test_has_objects_ignores_directory_markers_and_probes(make_store, server, bucket):
    store = make_store()
    store.ensure_exists()
    server.client.put_object(
        bucket_name=bucket, object_name="registry/models/", data=io.BytesIO(), length=0
    )
    store.put(f"{PROBE_KEY_PREFIX}a", io.BytesIO(b"a"))
    assert not store.has_objects()


def test_has_objects_counts_only_registry_files(make_store, server, bucket):
    store = make_store()
    assert not store.has_objects()
    store.ensure_exists()
    for key in ("inbox/a/job.json", "registry/probe-0"):
        server.client.put_object(bucket_name=bucket, object_name=key, data=io.BytesIO(), length=0)
    assert not store.has_objects()
    store.put("models/a", io.BytesIO(b"content"))
    assert store.has_objects()


@pytest.mark.parametrize("final_status", [ENABLED, SUSPENDED])
def test_delete_removes_every_version_and_marker(
    store, make_store, server, bucket, final_status, caplog
):
    store.put("file", io.BytesIO(b"unversioned"))
    set_versioning(server, bucket, ENABLED)
    store.put("file", io.BytesIO(b"first"))
    server.client.remove_object(bucket_name=bucket, object_name="registry/file")
    store.put("file", io.BytesIO(b"second"))
    store.put("file-2", io.BytesIO(b"another key with that prefix"))
    set_versioning(server, bucket, final_status)
    make_store().ensure_exists()
    store.delete("file")
    store.delete("never-written")
    assert list_version_names(server, bucket) == ["registry/file-2"]
    assert caplog.messages == []


def test_object_lock_is_reported_once_at_start_and_on_delete(
    make_store, make_settings, server, bucket, caplog
):
    server.client.make_bucket(bucket_name=bucket, object_lock=True)
    server.client.set_object_lock_config(
        bucket_name=bucket, config=ObjectLockConfig(COMPLIANCE, 1, DAYS)
    )
    store = make_store()
    store.ensure_exists()
    store.ensure_exists()
    (warning,) = caplog.messages
    assert f"deleted files remain in the versioned bucket {bucket}" in warning
    assert "WORM" in warning and "lifecycle rule" in warning
    store.put("file", io.BytesIO(b"content"))
    store.delete("file")
    assert f"s3://{bucket}/registry/file remains" in caplog.messages[-1]
    assert not store.has_objects()
    results_by_name = {result.name: result for result in check_registry(make_settings())}
    assert results_by_name["deletion"].status == "warning"


@pytest.mark.parametrize("denied_query", ["versions=", "versionId="])
@pytest.mark.parametrize("is_versioned", [True, False])
def test_missing_permission_is_reported_only_for_a_versioned_bucket(
    store, server, proxy, bucket, denied_query, is_versioned
):
    if is_versioned:
        set_versioning(server, bucket, ENABLED)

    def deny_version_requests(request):
        if denied_query in request.path or "versioning=" in request.path:
            return make_error_response(403, "AccessDenied")

    proxy.intercept = deny_version_requests
    assert ("AccessDenied" in (store.check_retention() or "")) == is_versioned
    store.put("file", io.BytesIO(b"content"))
    store.delete("file")
    assert not store.has_objects()


def test_wrong_region_setting_names_the_right_region(store, make_store):
    with pytest.raises(StorageError, match=r"COTEACH3D_S3_REGION.*eu-west-1"):
        make_store(s3_region="us-east-1").ensure_exists()


def test_malformed_region_is_refused(make_store):
    with pytest.raises(BadInputError, match="invalid region eu west"):
        make_store(s3_region="eu west")


def test_presigning_uses_bucket_region_without_calling_public_endpoint(
    store, make_settings, server
):
    with run_proxy(server.port) as public_proxy:
        s3 = S3(make_settings(s3_public_endpoint=public_proxy.url))
        url = s3.presign_upload_url("registry/file", timedelta(minutes=1))
        assert public_proxy.requests == []
        assert url.startswith(public_proxy.url) and "eu-west-1" in url
        httpx.put(url, content=b"content", trust_env=False).raise_for_status()
    assert store.has_objects()


class RegionalService:
    """An in-memory replacement for urllib3's transport, with AWS's rules for one bucket."""

    def __init__(self, bucket_region):
        self.bucket_region = bucket_region
        self.write_regions = []

    def urlopen(self, method, url, **options):
        url_parts = urlsplit(url)
        region = url_parts.hostname.split(".")[-3]
        assert f"/{region}/s3/" in options["headers"]["Authorization"]
        if method == "PUT":
            self.write_regions.append(region)
            self.bucket_region = self.bucket_region or region
        if not self.bucket_region:
            return urllib3.HTTPResponse(io.BytesIO(), status=404)
        return urllib3.HTTPResponse(
            io.BytesIO(b"" if method == "HEAD" else b"<VersioningConfiguration/>"),
            {"x-amz-bucket-region": self.bucket_region, "ETag": "0"},
            status=200 if region == self.bucket_region else 301,
        )


@pytest.mark.parametrize(
    ("bucket_region", "expected_write_regions", "expected_warning_count"),
    [
        (None, ["eu-west-1"] * 2, 0),
        ("eu-west-1", ["eu-west-1"], 0),
        ("us-east-1", ["us-east-1"], 1),
    ],
    ids=["new", "existing", "created-by-e42b367"],
)
def test_endpoint_region_applies_unless_the_bucket_is_elsewhere(
    make_store, monkeypatch, caplog, bucket_region, expected_write_regions, expected_warning_count
):
    service = RegionalService(bucket_region)
    monkeypatch.setattr(urllib3.PoolManager, "urlopen", service.urlopen)  # no socket is opened
    store = make_store(s3_endpoint="https://s3.eu-west-1.amazonaws.com")
    store.ensure_exists()
    store.put("file", io.BytesIO(b"content"))
    assert service.write_regions == expected_write_regions
    assert caplog.text.count("is in us-east-1, not in the endpoint's") == expected_warning_count
