"""The service under large scans, stalled uploads and many clients, on loopback.

    pip install '.[benchmarks]'
    python benchmarks/stress.py --scans ROOMS/val    # --part picks tables

The `memory` part needs 8 GB of memory and 8 GB of disk space.
"""

import io
import json
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy import ndarray

from coteach3d.cli.local_service import LocalService, run_local_service
from coteach3d.client import Client
from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets.reader import read_dataset, write_dataset
from coteach3d.core.io.limits import MAX_POINTS
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.ops.devices import choose_device
from coteach3d.core.runtime.free_memory import measure_resident_bytes
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.halls import merge_room_scans
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter import build, read_starter_file
from timing.clock import print_table
from timing.detection import resample_scans
from timing.hardware import describe_hardware
from timing.load import build_detect_request, open_http_connection, run_concurrent_clients
from timing.over_http import wait_until_training
from timing.throughput import CLIENT_COUNT, Row, compare_throughput

MEMORY_LIMIT_BYTES = 6 * 10**9
STALLED_UPLOAD_COUNT = 200
STALLED_UPLOAD_BYTES = 16 << 20
LARGE_POINT_COUNT = 5_000_000
JSON_BYTES = 63 << 20
FLOOR_ROOM_COUNT = 25
PROBE_SECONDS = 12
JOB_SECONDS = 10
TIMEOUT_SECONDS = 600
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"


@dataclass(frozen=True, slots=True)
class ServerUnderTest:
    service: LocalService
    directory: Path
    scans: Sequence[LabelledScan]
    small_bodies: Sequence[bytes]

    @property
    def port(self) -> int:
        return int(self.service.url.rpartition(":")[2])

    def build_small_requests(self) -> list[bytes]:
        return [build_detect_request(body) for body in self.small_bodies]


def _send_request(port: int, request: bytes) -> int:
    """Send `request` on a new connection, and return the status code."""
    with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as connection:
        connection.sendall(request)
        return int(connection.recv(12, socket.MSG_WAITALL)[9:])


def _upsample_points(xyz: ndarray, point_count: int) -> ndarray:
    """Return float32 [point_count, 3]: copies of `xyz` [N, 3], with 5 mm of noise."""
    noise = np.random.default_rng(0).standard_normal((point_count, 3), np.float32)
    return np.resize(xyz.astype(np.float32), (point_count, 3)) + 0.005 * noise


def measure_memory_rows(target: ServerUnderTest) -> Iterator[Row]:
    room_xyz = target.scans[0].scan.xyz.astype(np.float32)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, points=room_xyz.repeat(MAX_POINTS // len(room_xyz), axis=0))
    large_requests = 10 * [
        build_detect_request(buffer.getvalue(), format="npz"),
        build_detect_request(encode_npy(_upsample_points(room_xyz, MAX_POINTS))),
    ]
    stalled_request = build_detect_request(bytes(STALLED_UPLOAD_BYTES))[:-1]
    with ExitStack() as stack, ThreadPoolExecutor(len(large_requests)) as pool:
        for _ in range(STALLED_UPLOAD_COUNT):
            address = ("127.0.0.1", target.port)
            stack.enter_context(socket.create_connection(address)).sendall(stalled_request)
        start_time = time.perf_counter()
        futures = [pool.submit(_send_request, target.port, request) for request in large_requests]
        peak_bytes = 0
        while not all(future.done() for future in futures):
            peak_bytes = max(peak_bytes, measure_resident_bytes(target.service.process.pid))
            time.sleep(0.02)
        yield "Seconds until the last response", time.perf_counter() - start_time
    status_counts = Counter(future.result() for future in futures)
    for status_code, count in sorted(status_counts.items()):
        yield f"Scans of {MAX_POINTS:,} points with status {status_code}", count
    yield "Peak resident memory of all processes, GB", peak_bytes / 1e9
    yield (
        "Status of a small scan afterwards",
        _send_request(target.port, target.build_small_requests()[0]),
    )


def _probe_latencies_ms(
    port: int, requests: Sequence[bytes], should_continue: Callable[[], bool]
) -> list[float]:
    """Send `requests` in turn from one client, which pauses 20 ms after each."""
    latencies_ms: list[float] = []
    with open_http_connection(port) as send_request:
        while should_continue():
            start_time = time.perf_counter()
            send_request(requests[len(latencies_ms) % len(requests)])
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
            time.sleep(0.02)
    return latencies_ms


def _measure_under_load(
    target: ServerUnderTest, name: str, large_requests: Sequence[bytes]
) -> Sequence[object]:
    """Probe the service while each of `large_requests` is sent again and again."""
    deadline = time.monotonic() + PROBE_SECONDS

    def repeat_request(request: bytes) -> list[int]:
        status_codes = []
        while time.monotonic() < deadline:
            status_codes.append(_send_request(target.port, request))
        return status_codes

    def is_loaded() -> bool:
        return time.monotonic() < deadline or not all(future.done() for future in futures)

    with ThreadPoolExecutor(len(large_requests) + 1) as pool:
        futures = [pool.submit(repeat_request, request) for request in large_requests]
        health_future = pool.submit(_probe_latencies_ms, target.port, [HEALTH_REQUEST], is_loaded)
        latencies_ms = _probe_latencies_ms(target.port, target.build_small_requests(), is_loaded)
    status_counts = Counter(code for future in futures for code in future.result())
    assert status_counts.keys() <= {200}, status_counts
    median_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
    return name, status_counts[200], median_ms, p99_ms, max(health_future.result())


def measure_fairness_rows(target: ServerUnderTest) -> Iterator[Sequence[object]]:
    room_xyz = target.scans[0].scan.xyz
    floor_xyz = merge_room_scans(target.scans[:FLOOR_ROOM_COUNT]).scan.xyz
    rows = _upsample_points(room_xyz, JSON_BYTES // 16).astype(np.float64).round(3).tolist()
    json_text = json.dumps(rows, separators=(",", ":"))[:JSON_BYTES].rpartition(",[")[0] + "]"
    del rows
    yield _measure_under_load(target, "Nothing", [])
    for name, xyz in (("rooms", room_xyz), (f"floors of {FLOOR_ROOM_COUNT} rooms", floor_xyz)):
        request = build_detect_request(encode_npy(_upsample_points(xyz, LARGE_POINT_COUNT)))
        yield _measure_under_load(target, f"Eight {name}, 5 million points each", 8 * [request])
    json_request = build_detect_request(json_text.encode(), format="json")
    yield _measure_under_load(target, "A JSON scan of 63 MiB", [json_request])


def measure_throughput_rows(target: ServerUnderTest) -> Iterator[Row]:
    model_path = target.directory / "model"
    model_path.write_bytes(read_starter_file())
    device = choose_device(Settings().device)
    return compare_throughput(target.port, model_path, device, target.small_bodies)


def measure_job_rows(target: ServerUnderTest) -> Iterator[Sequence[object]]:
    client = Client(target.service.url, progress=False)
    scans = simulate_scans(16, 1, build.STARTER_CLASSES, ["plant"])
    dataset_path = write_dataset(target.directory / "train.zip", scans)
    job = wait_until_training(client.learn(dataset_path, ["plant"], steps=10**6))
    requests = target.build_small_requests()
    for client_count in (0, 1, CLIENT_COUNT):
        with ThreadPoolExecutor(1) as pool:
            load_future = pool.submit(
                run_concurrent_clients,
                target.port,
                requests,
                client_count,
                lambda seconds: seconds < JOB_SECONDS + 1,
            )
            # A job reports its step at intervals, so the rate is taken between two reports.
            times_by_step: dict[int, float] = {}
            deadline = time.monotonic() + JOB_SECONDS
            while time.monotonic() < deadline:
                times_by_step.setdefault(client.job(job.id).step, time.monotonic())
                time.sleep(0.1)
        step_rate = 0.0
        with suppress(ValueError):
            _, (first_step, first_time), *_, (last_step, last_time) = times_by_step.items()
            step_rate = (last_step - first_step) / (last_time - first_time)
        status_counts, elapsed_seconds = load_future.result()
        yield client_count, step_rate, status_counts[200] / elapsed_seconds
    client.cancel(job.id)


TABLES_BY_PART = {
    "fairness": (
        "A small scan beside large ones",
        ["Beside", "Large scans answered", "Median, ms", "p99, ms", "Slowest /healthz, ms"],
        measure_fairness_rows,
    ),
    "throughput": ("Throughput", ["Figure", "Value"], measure_throughput_rows),
    "job": (
        "A job beside steady detection",
        ["Clients", "Steps/s", "Requests/s"],
        measure_job_rows,
    ),
    "memory": (
        f"Twenty scans at the limit and {STALLED_UPLOAD_COUNT} stalled uploads, under 6 GB",
        ["Figure", "Value"],
        measure_memory_rows,
    ),
}
Part = StrEnum("Part", list(TABLES_BY_PART))


def main(
    scans_directory: Annotated[
        Path | None, typer.Option("--scans", help="A labelled dataset's directory.")
    ] = None,
    part: Annotated[list[Part] | None, typer.Option(help="By default, all.")] = None,
) -> None:
    print(describe_hardware(choose_device(Settings().device)))
    scans = list(
        read_dataset(list_directory_members(scans_directory))
        if scans_directory
        else simulate_scans(64, 11)
    )
    bodies = [encode_npy(xyz) for xyz in resample_scans(scans, 20_000)]
    environment = {"COTEACH3D_MEMORY_LIMIT": str(MEMORY_LIMIT_BYTES)}
    with (
        tempfile.TemporaryDirectory() as directory,
        run_local_service(Path(directory), environment) as service,
    ):
        target = ServerUnderTest(service, Path(directory), scans, bodies)
        for part_name in part or Part:
            title, columns, measure_rows = TABLES_BY_PART[part_name]
            print_table(title, columns, measure_rows(target))


if __name__ == "__main__":
    typer.run(main)
