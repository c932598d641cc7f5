"""Throughput over HTTP, beside LitServe around the same engine."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import httpx
import torch

from coteach3d.cli.local_service import find_free_port
from coteach3d.core.inference.engine import MAX_BATCH_SIZES
from timing.load import build_detect_request, run_concurrent_clients

CLIENT_COUNT = 32
WARMUP_SECONDS = 0.5
LOAD_SECONDS = 3
ROUND_COUNT = 3
STARTUP_TIMEOUT_SECONDS = 90
Row = tuple[str, object]


def measure_throughput(port: int, requests: Sequence[bytes]) -> float:
    """Return the requests per second of CLIENT_COUNT closed-loop clients."""
    run_concurrent_clients(port, requests, CLIENT_COUNT, lambda seconds: seconds < WARMUP_SECONDS)
    status_code_counts, elapsed_seconds = run_concurrent_clients(
        port, requests, CLIENT_COUNT, lambda seconds: seconds < LOAD_SECONDS
    )
    assert status_code_counts.keys() == {200}, status_code_counts
    return status_code_counts[200] / elapsed_seconds


def _wait_until_healthy(server: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).raise_for_status()
            return True
        time.sleep(0.1)
    return False


@contextmanager
def _run_litserve(model_path: Path, batch_size: int, worker_count: int) -> Iterator[int | None]:
    """Yield LitServe's port, or None if it does not start. Its workers share the CPU's threads."""
    port = find_free_port()
    arguments = map(str, (model_path, port, batch_size, worker_count))
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // worker_count)),
    }
    with subprocess.Popen(
        [sys.executable, "-m", "timing.litserve_peer", *arguments],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        process_group=0,
    ) as server:
        try:
            yield port if _wait_until_healthy(server, port) else None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _measure_median_throughput(port: int, requests: Sequence[bytes]) -> float:
    return statistics.median(measure_throughput(port, requests) for _ in range(ROUND_COUNT))


def compare_throughput(
    port: int, model_path: Path, device: torch.device, bodies: Sequence[bytes]
) -> Iterator[Row]:
    """Yield the requests per second of the service at `port`, and of each LitServe setup."""
    prefix = f"{CLIENT_COUNT} clients, requests/s"
    raw_requests = [build_detect_request(body) for body in bodies]
    form_requests = [build_detect_request(body, as_form=True) for body in bodies]
    yield f"{prefix}: bodies", _measure_median_throughput(port, raw_requests)
    yield f"{prefix}: forms", _measure_median_throughput(port, form_requests)
    for worker_count, batch_size in product((1, 2), (1, MAX_BATCH_SIZES[device.type])):
        with _run_litserve(model_path, batch_size, worker_count) as peer_port:
            yield (
                f"{prefix}: LitServe, forms, workers={worker_count}, batch={batch_size}",
                peer_port and _measure_median_throughput(peer_port, form_requests),
            )
