"""Prometheus metrics. A scrape reads only memory, so it works during a database outage."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector

from coteach3d.core.registry import activations, jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.schemas.jobs import JobStatus

LATENCY_BUCKETS_SECONDS = (
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    10,
    60,
)
DATABASE_DOWN_TIMEOUT_SECONDS = 10


class Metrics:
    def __init__(self) -> None:
        self.collector_registry = CollectorRegistry()
        ProcessCollector(registry=self.collector_registry)
        common_options: dict[str, Any] = {
            "namespace": "coteach3d",
            "registry": self.collector_registry,
        }
        self._request_histogram = Histogram(
            "request_seconds",
            "Request latency",
            ["call", "status"],
            buckets=LATENCY_BUCKETS_SECONDS,
            **common_options,
        )
        self._stage_histogram = Histogram(
            "detection_stage_seconds",
            "Latency of each detection stage",
            ["stage"],
            buckets=LATENCY_BUCKETS_SECONDS,
            **common_options,
        )
        self.in_flight_gauge = Gauge(
            "detections_in_hand", "Detections waiting or running", **common_options
        )
        self.reserved_memory_gauge = Gauge(
            "reserved_memory_bytes", "Memory reserved for reading large inputs", **common_options
        )
        self.serving_version_gauge = Gauge(
            "serving_version", "The version that this replica serves, or 0", **common_options
        )
        self._active_version_gauge = Gauge(
            "active_version", "The active version in the registry", **common_options
        )
        self._job_count_gauge = Gauge("jobs", "Jobs in the registry", ["status"], **common_options)
        self._queue_wait_gauge = Gauge(
            "queue_wait_seconds", "Age of the oldest queued job", **common_options
        )
        # A hung database raises no error, so availability is measured from the last success.
        self._last_refresh_time = -math.inf
        self.running_job_count = 0
        database_up_gauge = Gauge(
            "database_up", "1 if a database query succeeded recently", **common_options
        )
        database_up_gauge.set_function(
            lambda: time.monotonic() - self._last_refresh_time < DATABASE_DOWN_TIMEOUT_SECONDS
        )

    def observe_request(self, endpoint: str, status_code: int, duration_seconds: float) -> None:
        self._request_histogram.labels(endpoint, status_code).observe(duration_seconds)

    def time_stage(self, stage_name: str) -> AbstractContextManager[object]:
        return self._stage_histogram.labels(stage_name).time()

    def observe_stages(self, seconds_by_stage: Mapping[str, float]) -> None:
        for stage_name, seconds in seconds_by_stage.items():
            self._stage_histogram.labels(stage_name).observe(seconds)

    def refresh_gauges(self, registry: Registry) -> None:
        with registry.read_transaction() as db:
            self._active_version_gauge.set(activations.get_latest_activation(db).version)
            self._queue_wait_gauge.set(jobs.get_max_queue_wait(db).total_seconds())
            job_counts = jobs.count_jobs_by_status(db)
        self._last_refresh_time = time.monotonic()
        self.running_job_count = job_counts.get(JobStatus.RUNNING, 0)
        for job_status in JobStatus:
            self._job_count_gauge.labels(job_status).set(job_counts.get(job_status, 0))
