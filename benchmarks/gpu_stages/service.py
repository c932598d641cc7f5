"""Detect, learn, swap and roll back through a real service, while clients keep it under load."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from coteach3d.cli.local_service import run_local_service
from coteach3d.client import Client
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES
from timing.clock import measure_median_ms
from timing.detection import resample_scans
from timing.load import build_detect_request, open_http_connection, run_concurrent_clients

NEW_CLASS = "plant"
SWAP_COUNT = 5
MIN_NEW_CLASS_AP = 50  # after a default job, on simulated scans that it did not train on
MAX_LOAD_SECONDS = 300
CPU_REQUEST_INTERVAL_SECONDS = 0.25  # it leaves most of the CPU to the jobs


def require_fast_path(client: Client) -> str:
    """Raise unless the service runs its fast kernels. Return its device."""
    readiness = client.ready()
    assert readiness.fallback is None, readiness.fallback
    return readiness.device


def learn_and_swap(client: Client, directory: Path, on_gpu: bool) -> None:
    """On a GPU, the job has its default length and must learn the class."""
    train_set_path = write_dataset(
        directory / "train.zip", simulate_scans(32, 1, STARTER_CLASSES, [NEW_CLASS])
    )
    start_time = time.monotonic()
    options = {} if on_gpu else {"steps": 4, "settings": {"batch_size": 2}}
    job = client.learn(train_set_path, [NEW_CLASS], promote="never", **options).wait()
    print(
        f"Trained {job.steps} steps on {job.device}; the job took "
        f"{time.monotonic() - start_time:.0f} s"
    )
    assert not [warning for warning in job.warnings if warning.startswith("using ")], job.warnings
    for _ in range(SWAP_COUNT):
        assert client.activate(job.version, expected_active=1) == job.version
        require_fast_path(client)
        assert client.rollback(expected_active=job.version) == 1
    print(f"Activated version {job.version} and rolled back {SWAP_COUNT} times")
    if on_gpu:
        test_set_path = write_dataset(
            directory / "test.zip", simulate_scans(24, 2, STARTER_CLASSES, [NEW_CLASS])
        )
        score = client.evaluate(test_set_path, version=job.version).wait().scores.classes[NEW_CLASS]
        print(f"{NEW_CLASS}: AP {score.ap25}, precision {score.precision}, recall {score.recall}")
        assert score.ap25 >= MIN_NEW_CLASS_AP


def main() -> None:
    arrays = resample_scans(list(simulate_scans(8, 3, STARTER_CLASSES, ["bed"])), 20_000)
    requests = [build_detect_request(encode_npy(xyz)) for xyz in arrays]
    with (
        tempfile.TemporaryDirectory() as directory_name,
        run_local_service(Path(directory_name)) as service,
    ):
        client = Client(service.url, progress=False)
        port = httpx.URL(service.url).port
        on_gpu = require_fast_path(client).startswith("cuda")
        first_detection = client.detect(arrays[0])
        assert "bed" in [box.label for box in first_detection.boxes], first_detection
        with open_http_connection(port) as send_request:
            latency_ms = measure_median_ms(send_request, requests)
        print(f"POST /detect, the starter, 20,000 points: {latency_ms:.2f} ms")

        client_count = 16 if on_gpu else 1

        def should_continue(elapsed_seconds: float) -> bool:
            if not on_gpu:
                time.sleep(CPU_REQUEST_INTERVAL_SECONDS)
            return not swap_future.done() and elapsed_seconds < MAX_LOAD_SECONDS

        with ThreadPoolExecutor(1) as pool:
            swap_future = pool.submit(learn_and_swap, client, Path(directory_name), on_gpu)
            status_code_counts, load_seconds = run_concurrent_clients(
                port,
                requests,
                client_count,
                should_continue,
            )
            print(
                f"Concurrent load, {client_count} clients for {load_seconds:.0f} s: "
                f"{dict(status_code_counts)}"
            )
            swap_future.result()
        assert status_code_counts.keys() == {200}
        assert client.detect(arrays[0]) == first_detection, "the rollback changed the response"


if __name__ == "__main__":
    main()
