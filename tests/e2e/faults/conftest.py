"""A cluster fixture with two replicas under constant load. Any failed request fails the test."""

import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import httpx
import pytest

from support.cluster import Cluster

SHORT_INTERVAL_SETTINGS = {"checkpoint_seconds": 0.5, "lease_seconds": 6, "poll_seconds": 0.3}
REQUEST_INTERVAL_SECONDS = 0.2  # it leaves most of the CPU to the jobs


class LoadGenerator:
    def __init__(self):
        self.failures = []
        self.boxes_by_version = defaultdict(set)
        self.request_count = 0
        self.max_latency_seconds = 0.0
        self._stop_event = threading.Event()

    def _send_requests(self, url, api_key, scan_bytes):
        headers = {"Authorization": f"Bearer {api_key}"}
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=30) as client:
            while not self._stop_event.wait(REQUEST_INTERVAL_SECONDS):
                start_time = time.monotonic()
                try:
                    response = client.post("/detect?format=npy&min_score=0.1", content=scan_bytes)
                    result = response.raise_for_status().json()
                    self.boxes_by_version[result["version"]].add(str(result["boxes"]))
                except Exception as error:
                    self.failures.append(repr(error))
                self.request_count += 1
                self.max_latency_seconds = max(
                    self.max_latency_seconds, time.monotonic() - start_time
                )

    @contextmanager
    def generate_load(self, cluster, scan_bytes):
        """Run one thread per replica, so requests are never batched and results are identical."""
        self._threads = [
            threading.Thread(
                target=self._send_requests,
                args=(replica.http.base_url, cluster.detect_key, scan_bytes),
            )
            for replica in cluster.replicas
        ]
        for thread in self._threads:
            thread.start()
        try:
            yield self
        finally:
            self.stop()

    def stop(self):
        self._stop_event.set()
        for thread in self._threads:
            thread.join()


@pytest.fixture
def start_cluster(tmp_path, postgres, redis, bedroom_scan, request):
    """Yield a factory `(s3, **settings)` of clusters whose `load_generator` is running."""
    clusters = []

    def create_cluster(s3, **settings):
        cluster = Cluster(tmp_path, postgres, redis, s3, **SHORT_INTERVAL_SETTINGS | settings)
        request.addfinalizer(cluster.close)
        clusters.append(cluster)
        cluster.add_replicas(2)
        cluster.load_generator = cluster.enter_context(
            LoadGenerator().generate_load(cluster, bedroom_scan.read_bytes())
        )
        return cluster

    yield create_cluster
    for cluster in clusters:
        load_generator = cluster.load_generator
        print(f"{load_generator.request_count} detections, {len(load_generator.failures)} failed")
        print(f"maximum latency {load_generator.max_latency_seconds:.2f} s")
        assert load_generator.request_count > 0 and load_generator.failures == []
        assert all(len(results) == 1 for results in load_generator.boxes_by_version.values()), (
            "one version returned different boxes"
        )
        servers = (cluster.postgres, cluster.redis, cluster.s3)
        assert not any(server.password in cluster.read_log_text() for server in servers)
        assert cluster.read_log_records()
