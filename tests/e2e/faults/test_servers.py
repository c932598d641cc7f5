"""Fault injection for servers: outages, full disks and corrupt model files."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from coteach3d.core.model.serialization import dump_model
from support.jobs import list_job_versions, submit_training_job, wait_until_running
from support.models import load_starter_model
from support.servers import MinioServer
from support.service import (
    SHORT_INTERVAL_ENVIRONMENT,
    run_test_service,
    wait_for_job,
    wait_for_success,
    wait_until,
)

pytestmark = pytest.mark.slow

OUTAGE_SECONDS = 30
MAX_SYNC_SECONDS = 2


@contextmanager
def simulate_outage(server, outage_mode):
    """Make `server` refuse connections ("stopped") or accept them and hang ("frozen")."""
    server.stop() if outage_mode == "stopped" else server.signal_process_tree(signal.SIGSTOP)
    end_time = time.monotonic() + OUTAGE_SECONDS
    try:
        yield
        time.sleep(max(end_time - time.monotonic(), 0))
    finally:
        server.start() if outage_mode == "stopped" else server.signal_process_tree(signal.SIGCONT)


def import_reduced_version(api_client, removed_class="bed"):
    content = dump_model(load_starter_model().copy_without_classes([removed_class]), {}, {})
    return (
        api_client.http.post("/models/import", content=content).raise_for_status().json()["version"]
    )


def get_active_version(replica):
    return replica.http.get("/readyz").raise_for_status().json()["active"]


@pytest.mark.parametrize(
    ("server_name", "outage_mode"),
    [
        ("postgres", "stopped"),
        ("postgres", "frozen"),
        ("minio", "stopped"),
        ("minio", "frozen"),
        ("seaweed", "stopped"),
    ],
)
def test_detection_and_jobs_survive_server_outage(
    request, start_cluster, train_dataset, bedroom_scan, server_name, outage_mode
):
    server = request.getfixturevalue(server_name)
    cluster = start_cluster(
        request.getfixturevalue("minio") if server_name == "postgres" else server, lease_seconds=15
    )
    api_client, other_replica = cluster.replicas
    pinned_result = api_client.detect(bedroom_scan, version=import_reduced_version(api_client))
    cluster.add_worker()
    running_job = wait_until_running(
        api_client, submit_training_job(api_client, train_dataset, 60, promote="always")
    )
    queued_job = api_client.evaluate(1, train_dataset)
    with simulate_outage(server, outage_mode):
        initial_request_count = cluster.load_generator.request_count
        assert api_client.detect(bedroom_scan, version=2) == pinned_result
        assert get_active_version(other_replica) == 1
        expected_metric = f"coteach3d_database_up {float(server_name != 'postgres')}"
        wait_until(lambda: expected_metric in other_replica.http.get("/metrics").text)
        if outage_mode == "stopped":
            response = api_client.http.post(
                "/models/1/evaluate", content=train_dataset.read_bytes()
            )
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert cluster.load_generator.request_count > initial_request_count + OUTAGE_SECONDS
    wait_until(lambda: api_client.http.get("/jobs").is_success)
    for job in (running_job, queued_job):
        wait_for_success(api_client, job)
    assert len(api_client.list_jobs()) == 2 and len(list_job_versions(api_client, running_job)) == 1
    wait_until(lambda: get_active_version(other_replica) == 3)


@contextmanager
def mount_tmpfs(directory, size):
    """Mount a tmpfs (needs root) and yield a function that fills it except for `free_bytes`."""
    directory.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory], check=True)

    def fill_disk(free_bytes):
        stats = os.statvfs(directory)
        with (directory / "filler").open("wb") as filler_file:
            os.posix_fallocate(
                filler_file.fileno(), 0, stats.f_bavail * stats.f_frsize - free_bytes
            )

    try:
        yield fill_disk
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.mark.parametrize("full_component", ["store", "worker"])
def test_full_disk_fails_job_with_cause(
    start_cluster, train_dataset, tmp_path_factory, full_component
):
    mount_directory = tmp_path_factory.mktemp("full") / "disk"
    with (
        mount_tmpfs(mount_directory, "256m") as fill_disk,
        MinioServer(mount_directory if full_component == "store" else None) as s3,
    ):
        cluster = start_cluster(s3, max_attempts=2)
        api_client = cluster.replicas[0]
        failing_job = submit_training_job(api_client, train_dataset, 5)
        fill_disk(free_bytes=200_000)
        cluster.add_worker(
            **{"data_dir": mount_directory / "scratch"} if full_component == "worker" else {}
        )
        failing_job = wait_for_job(api_client, failing_job)
        assert (failing_job["status"], failing_job["attempts"]) == ("failed", 2)
        assert (
            "Check its free space" if full_component == "store" else "No space left"
        ) in failing_job["error"]
        (mount_directory / "filler").unlink()
        wait_until(
            lambda: (
                api_client.http.post(
                    "/models/1/evaluate", content=train_dataset.read_bytes()
                ).is_success
            )
        )
        assert (
            wait_for_success(api_client, submit_training_job(api_client, train_dataset, 5))[
                "version"
            ]
            == 2
        )
        cluster.close()


def test_embedded_service_recovers_from_full_data_directory(train_dataset, bedroom_scan, tmp_path):
    with (
        mount_tmpfs(tmp_path / "data", "64m") as fill_disk,
        run_test_service(tmp_path, SHORT_INTERVAL_ENVIRONMENT) as service,
    ):
        api_client = service.client
        failing_job = submit_training_job(api_client, train_dataset, 5)
        fill_disk(free_bytes=200_000)
        assert "No space left" in wait_for_job(api_client, failing_job)["error"]
        response = api_client.http.post("/models/1/evaluate", content=train_dataset.read_bytes())
        assert response.status_code == 503 and "No space left" in response.json()["cause"]
        assert api_client.detect(bedroom_scan)["version"] == 1
        (tmp_path / "data/filler").unlink()
        assert (
            wait_for_success(api_client, submit_training_job(api_client, train_dataset, 5))[
                "version"
            ]
            == 2
        )


def test_corrupt_model_is_never_served(start_cluster, s3, bedroom_scan):
    cluster = start_cluster(s3)
    api_client, other_replica = cluster.replicas

    def corrupt_model_file(version):
        sha256 = api_client.http.get(f"/models/{version}").json()["sha256"]
        (object_key,) = cluster.list_object_keys(f"registry/models/{sha256}")
        original_bytes = api_client.http.get(f"/models/{version}/export").content
        cluster.put_object(object_key, original_bytes[:-1] + bytes([original_bytes[-1] ^ 1]))
        return lambda: cluster.put_object(object_key, original_bytes)

    version = import_reduced_version(api_client)
    api_client.detect(bedroom_scan, version=version)  # so one replica has it in memory
    restore_model_file = corrupt_model_file(version)
    for replica in cluster.replicas:
        response = replica.http.post(f"/models/{version}/activate")
        assert (response.status_code, response.json()["cause"]) == (503, "it fails its checksum")
    assert (api_client.list_models()["active"], set(cluster.load_generator.boxes_by_version)) == (
        1,
        {1},
    )

    restore_model_file()
    other_replica.process.suspend()  # the file becomes corrupt before this replica loads it
    api_client.activate(version, 1)
    corrupt_model_file(version)
    other_replica.process.resume()
    wait_until(lambda: not other_replica.http.get("/readyz").json()["following"])
    assert get_active_version(other_replica) == other_replica.detect(bedroom_scan)["version"] == 1
    (new_replica,) = cluster.add_replicas(1)
    assert new_replica.http.get("/readyz").status_code == 503
    restore_model_file()
    wait_until(
        lambda: (
            new_replica.http.get("/readyz").is_success
            and get_active_version(other_replica) == version
        )
    )


def test_repeated_activation_fails_no_request_and_syncs_replicas(start_cluster, s3, bedroom_scan):
    cluster = start_cluster(s3, poll_seconds=0.5)
    api_client = cluster.replicas[0]
    sync_delays = []
    imported_versions = [
        import_reduced_version(api_client, class_name)
        for class_name in ("bed", "night_stand", "chair", "sofa", "desk")
    ]
    for iteration in range(100):
        requested_replica, other_replica = cluster.replicas[:: 1 if iteration % 3 else -1]
        target_version = imported_versions[iteration // 2 % len(imported_versions)]
        active_version = (
            requested_replica.rollback(target_version)
            if iteration % 2
            else requested_replica.activate(target_version, 1)
        )
        start_time = time.monotonic()
        assert get_active_version(requested_replica) == active_version
        wait_until(
            lambda other_replica=other_replica, active_version=active_version: (
                get_active_version(other_replica) == active_version
            )
        )
        sync_delays.append(time.monotonic() - start_time)
        wait_until(
            lambda active_version=active_version: cluster.load_generator.boxes_by_version[
                active_version
            ]
        )
    print(f"the other replica synchronised within {max(sync_delays):.2f} s")
    assert max(sync_delays) < MAX_SYNC_SECONDS
    boxes_by_version = cluster.load_generator.boxes_by_version
    assert boxes_by_version[1] != boxes_by_version[imported_versions[0]], (
        "the versions must return different boxes"
    )
    cluster.load_generator.stop()
    for version in (1, *imported_versions):
        assert boxes_by_version[version] == {
            str(api_client.detect(bedroom_scan, version=version, min_score=0.1)["boxes"])
        }
