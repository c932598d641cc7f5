"""HTTP benchmarks: latency, throughput, restart time, and latency during a training job."""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from coteach3d.cli.local_service import LocalService, run_local_service
from coteach3d.client import Client, Job
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.io.scans.load import DEFAULT_SCAN_OPTIONS, array_to_scan, encode_npy
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import dump_model, read_manifest
from coteach3d.core.registry import versions
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter import build
from timing.clock import measure_latencies_ms, measure_median_ms, print_table
from timing.detection import resample_scans
from timing.load import build_detect_request, open_http_connection, run_concurrent_clients
from timing.throughput import CLIENT_COUNT, Row, compare_throughput, measure_throughput
from timing.training import get_private_memory_mb

TAIL_SECONDS = 5
SWAP_COUNT = 20


def _measure_single_requests(
    port: int, model: Model, scans: Sequence[LabelledScan]
) -> Iterator[Row]:
    engine = Engine(model)
    for point_count in (20_000, 200_000, 2_000_000):
        arrays = resample_scans(scans, point_count)
        in_process_ms = measure_median_ms(
            lambda xyz: detect_objects(engine, array_to_scan(xyz, DEFAULT_SCAN_OPTIONS)), arrays
        )
        with open_http_connection(port) as send_request:
            http_ms = measure_median_ms(
                send_request, [build_detect_request(encode_npy(xyz)) for xyz in arrays]
            )
        yield (
            f"{point_count:,} points, ms: in process; POST /detect",
            f"{in_process_ms:.2f}; {http_ms:.2f}",
        )


def _measure_tail_latency(port: int, requests: Sequence[bytes]) -> str:
    """Return the median and p99 in ms. A pause after each request leaves CPU time for a job."""
    with open_http_connection(port) as send_request:
        pause_seconds = statistics.median(measure_latencies_ms(send_request, requests, 0.2)) / 1000
        latencies_ms = []
        deadline = time.monotonic() + TAIL_SECONDS
        while time.monotonic() < deadline:
            time.sleep(pause_seconds)
            start_time = time.perf_counter()
            send_request(requests[len(latencies_ms) % len(requests)])
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return "{:.2f}; {:.2f}".format(*np.percentile(latencies_ms, [50, 99]))


def wait_until_training(job: Job) -> Job:
    return next(update for update in job.watch() if update.eta_seconds or update.ended)


def _measure_during_training(
    service: LocalService, port: int, requests: Sequence[bytes], train_set_path: Path
) -> Iterator[Row]:
    client = Client(service.url, progress=False)
    yield "Median and p99, ms, alone", _measure_tail_latency(port, requests)
    job = wait_until_training(client.learn(train_set_path, ["plant"], steps=10**6))
    yield "The same, beside a training job", _measure_tail_latency(port, requests)
    yield "Steps that the job took meanwhile", client.cancel(job.id).step - job.step

    def learn_and_swap() -> None:
        finished_job = client.learn(train_set_path, ["plant"], steps=10, promote="never").wait()
        for _ in range(SWAP_COUNT // 2):
            client.activate(finished_job.version, expected_active=1)
            client.rollback(expected_active=finished_job.version)

    with ThreadPoolExecutor(1) as pool:
        swap_future = pool.submit(learn_and_swap)
        status_code_counts, _ = run_concurrent_clients(
            port, requests, CLIENT_COUNT, lambda seconds: not swap_future.done() and seconds < 600
        )
        swap_future.result()
    failure_count = status_code_counts.total() - status_code_counts[200]
    yield (
        f"Requests, and failures, while a class is learnt and swapped {SWAP_COUNT} times",
        f"{status_code_counts.total():,}; {failure_count}",
    )


def _generate_rows(model: Model, scans: Sequence[LabelledScan], directory: Path) -> Iterator[Row]:
    model_bytes = dump_model(model, {}, {"check_set": {"scans": 0, "classes": {}}})
    manifest = read_manifest(model_bytes).model_dump(mode="json")
    versions.add_starter(
        Registry(Settings().to_embedded_mode(directory / "data")), model_bytes, manifest
    )
    bodies = [encode_npy(xyz) for xyz in resample_scans(scans, 20_000)]
    requests = [build_detect_request(body) for body in bodies]
    with run_local_service(directory) as service:
        Client(service.url).delete_check_set(1)  # exclude its evaluation from the timings
    start_time = time.perf_counter()
    with run_local_service(directory) as service:
        yield "A second start, seconds until ready", time.perf_counter() - start_time
        port = httpx.URL(service.url).port
        yield from _measure_single_requests(port, model, scans)
        (directory / "model").write_bytes(model_bytes)
        yield from compare_throughput(port, directory / "model", model.device, bodies)
        initial_memory_mb = get_private_memory_mb(service.process.pid)
        measure_throughput(port, requests)
        yield (
            "Memory gained over a further round, MB",
            get_private_memory_mb(service.process.pid) - initial_memory_mb,
        )
        train_set_path = write_dataset(
            directory / "train.zip", simulate_scans(16, 1, build.STARTER_CLASSES, ["plant"])
        )
        yield from _measure_during_training(service, port, requests, train_set_path)


def time_service(model_name: str, model: Model, scans: Sequence[LabelledScan]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            f"Over HTTP, {model_name}",
            ["Figure", "Value"],
            _generate_rows(model, scans, Path(directory)),
        )
