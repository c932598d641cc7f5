"""Smoke tests against PostgreSQL, Redis and S3. All tests share one cluster."""

import json
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.service import SMALL_BATCH_SETTINGS, wait_for_success, wait_until

JOB_OPTIONS = {
    "classes": ["plant"],
    "steps": 4,
    "settings": SMALL_BATCH_SETTINGS,
    "parent": 1,
    "promote": "never",
}


@pytest.fixture(autouse=True)
def reset_cluster(cluster):
    yield
    cluster.stop_workers()
    for job in (api_client := cluster.replicas[0]).list_jobs():
        if not job["finished_at"]:
            api_client.cancel_job(job["id"])


def read_zip_files(path):
    with zipfile.ZipFile(path) as archive:
        return {file_name: archive.read(file_name) for file_name in archive.namelist()}


def list_jobs_by_source(cluster, source_substring):
    return [
        job for job in cluster.replicas[0].list_jobs() if source_substring in (job["source"] or "")
    ]


def wait_for_inbox_poll(cluster, sentinel_name):
    """Upload a sentinel manifest and wait for its job. Manifests are processed in order."""
    cluster.put_object(f"inbox/after-{sentinel_name}/job.json", b"{}")
    wait_until(lambda: list_jobs_by_source(cluster, f"inbox/after-{sentinel_name}/"))
    time.sleep(1)  # for the other replica


def test_broker_message_starts_job_on_snapshot_and_replicas_sync(
    cluster, train_dataset, bedroom_scan
):
    first_replica, second_replica = cluster.replicas
    files = read_zip_files(train_dataset)
    presigned_upload = first_replica.http.post("/uploads", json={"files": list(files)}).json()
    for file_name, url in presigned_upload["urls"].items():
        httpx.put(url, content=files[file_name], trust_env=False).raise_for_status()
    body = JOB_OPTIONS | {"source": presigned_upload["source"], "promote": "always"}
    job = second_replica.http.post("/classes", json=body).raise_for_status().json()
    for url in presigned_upload["urls"].values():
        httpx.put(url, content=b"corrupt", trust_env=False).raise_for_status()
    cluster.add_worker(poll_seconds=1000)  # so that only the message can start it
    new_version = wait_for_success(first_replica, job)["version"]
    wait_until(lambda: second_replica.detect(bedroom_scan)["version"] == new_version)
    assert "plant" in second_replica.http.get(f"/models/{new_version}").json()["classes"]
    assert second_replica.rollback(new_version) == 1
    wait_until(lambda: first_replica.detect(bedroom_scan)["version"] == 1)
    assert {
        record.get("job") for record in cluster.read_log_records() if "worker" in record["logger"]
    } >= {job["id"]}


def test_inbox_creates_one_job_per_manifest_and_reports_errors(cluster, train_dataset):
    for file_name, content in read_zip_files(train_dataset).items():
        cluster.put_object(f"inbox/grüne pflanzen/{file_name}", content)
    manifest_key = "inbox/grüne pflanzen/job.json"
    for job_count, (manifest, expected_message) in enumerate(
        [
            (b'{"classes": [', "not valid JSON"),
            (JOB_OPTIONS | {"classes": ["plamt"]}, "'plamt'"),
            (JOB_OPTIONS | {"validation": "s3://missing/a/"}, "a/"),
        ],
        1,
    ):
        cluster.put_object(manifest_key, manifest)
        wait_until(
            lambda job_count=job_count: len(list_jobs_by_source(cluster, "pflanzen")) >= job_count
        )
        newest_job = list_jobs_by_source(cluster, "pflanzen")[0]
        assert newest_job["status"] == "failed" and expected_message in newest_job["error"]
    bom_crlf_manifest = (
        b"\xef\xbb\xbf" + json.dumps(JOB_OPTIONS, indent=1).replace("\n", "\r\n").encode()
    )
    cluster.put_object(manifest_key, bom_crlf_manifest)
    wait_until(lambda: len(list_jobs_by_source(cluster, "pflanzen")) >= 4)
    time.sleep(1.1)  # so that the repeated upload has a later timestamp
    cluster.put_object(manifest_key, bom_crlf_manifest)
    wait_for_inbox_poll(cluster, "repeat")
    cluster.put_object("inbox/grüne pflanzen/more.txt", b"no new manifest")
    wait_for_inbox_poll(cluster, "addition")
    assert [job["status"] for job in list_jobs_by_source(cluster, "pflanzen")] == [
        "queued",
        *["failed"] * 3,
    ]


def test_inbox_retries_reuploaded_manifest_after_data_arrives(cluster, train_dataset):
    cluster.put_object("inbox/early/job.json", JOB_OPTIONS)
    (failed_job,) = wait_until(lambda: list_jobs_by_source(cluster, "inbox/early/"))
    assert "nothing is stored there" in failed_job["error"]
    time.sleep(1.1)
    cluster.put_object("inbox/early/train.zip", train_dataset.read_bytes())
    cluster.put_object("inbox/early/job.json", JOB_OPTIONS)
    wait_until(
        lambda: (
            [job["status"] for job in list_jobs_by_source(cluster, "inbox/early/")]
            == ["queued", "failed"]
        )
    )


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("s3://elsewhere/data/", "not in a bucket"),
        ("/etc", "not in a bucket"),
        ("file:///etc", "not in a bucket"),
        ("{endpoint}/{bucket}/inbox/", "not in a bucket"),
        ("s3://{bucket}", "not a plain path"),
        ("s3://{bucket}/registry", "own files"),
        ("s3://{bucket}/registry/datasets/", "own files"),
        ("s3://{bucket}/registry/uploads/", "own files"),
        ("s3://{bucket}/registry/uploads/a/../../models/", "not a plain path"),
        ("s3://{bucket}//registry/", "not a plain path"),
        ("s3://probe/../{bucket}/registry/", "not a plain path"),
        ("s3://{bucket}/nothing/", "nothing is stored"),
    ],
)
def test_source_is_restricted_to_user_files_in_configured_buckets(
    cluster, source, expected_message
):
    url = source.format(bucket=cluster.bucket, endpoint=cluster.settings["s3_endpoint"])
    for body in ({"source": url}, {"source": url, "validation": url}):
        response = cluster.replicas[0].http.post("/classes", json=JOB_OPTIONS | body)
        assert response.status_code == 422 and expected_message in response.json()["cause"]


@pytest.mark.parametrize(
    "file_name", ["../../models/x", "/x", "a//b", "a/", "", "a\nb", "x" * 2000]
)
def test_upload_rejects_unsafe_file_names(cluster, file_name):
    assert cluster.replicas[0].http.post("/uploads", json={"files": [file_name]}).status_code == 422


def test_idempotency_key_deduplicates_across_replicas_after_source_changes(cluster, train_dataset):
    cluster.put_object(f"{cluster.bucket}/train.zip", train_dataset.read_bytes(), "probe")
    url = f"s3://probe/{cluster.bucket}/train.zip"

    def submit_job(replica, **overrides):
        body = JOB_OPTIONS | {"source": url, "validation": url} | overrides
        return replica.http.post("/classes", json=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as executor:
        (job_id,) = {
            response.json()["id"] for response in executor.map(submit_job, cluster.replicas * 2)
        }
    cluster.put_object(f"{cluster.bucket}/train.zip", b"corrupt", "probe")
    assert submit_job(cluster.replicas[0]).json()["id"] == job_id
    assert submit_job(cluster.replicas[0], steps=5).status_code == 409
    assert len(list_jobs_by_source(cluster, url)) == 1

    def get_queued_count():
        families = text_string_to_metric_families(cluster.replicas[1].http.get("/metrics").text)
        (jobs_metric,) = (family for family in families if family.name == "coteach3d_jobs")
        return {sample.labels["status"]: sample.value for sample in jobs_metric.samples}["queued"]

    wait_until(lambda: get_queued_count() == 1)


@pytest.mark.slow
def test_worker_trains_with_two_processes(cluster, train_dataset):
    api_client = cluster.replicas[0]
    worker = cluster.add_worker(training_processes=2)
    job = api_client.learn(train_dataset, **JOB_OPTIONS | {"settings": {"batch_size": 4}})
    wait_until(lambda: len(worker.children()) == 2)
    job = wait_for_success(api_client, job)
    assert (job["device"], job["attempts"], job["step"]) == ("cpu x 2", 1, 4)


def test_logs_and_responses_contain_no_secrets(cluster):
    api_client = cluster.replicas[0]
    secrets = [cluster.admin_key, cluster.detect_key]
    secrets += [server.password for server in (cluster.postgres, cluster.redis, cluster.s3)]
    api_client.http.get(f"/{cluster.detect_key}", params={"key": cluster.admin_key})
    endpoint_paths = ("/jobs", "/models", "/datasets", "/readyz", "/metrics", "/openapi.json")
    output = cluster.read_log_text() + "".join(
        api_client.http.get(path).text for path in endpoint_paths
    )
    assert [secret for secret in secrets if secret in output] == []
