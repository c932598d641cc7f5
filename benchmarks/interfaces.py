"""Detection latency through each interface, and the run time of CLI commands.

python benchmarks/interfaces.py
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
from numpy import ndarray
from tritonclient.http import InferenceServerClient, InferInput

from coteach3d.cli.local_service import CLI_COMMAND, run_local_service
from coteach3d.client import Client
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.local import Detector
from coteach3d.core.ops.devices import choose_device
from coteach3d.core.settings import Settings
from coteach3d.core.simulation.scanner import simulate_scans
from timing.clock import measure_median_ms, print_table
from timing.detection import resample_scans
from timing.hardware import describe_hardware
from timing.load import build_detect_request, open_http_connection

INTERFACE_NAMES = [
    "Bare socket",
    "Client, array",
    "Client, file",
    "tritonclient",
    "Detector, in process",
]
DIRECTORY_SCAN_COUNT = 100


def _save_arrays(arrays: Sequence[ndarray], directory: Path) -> list[Path]:
    directory.mkdir()
    for index, xyz in enumerate(arrays):
        np.save(directory / f"{index}.npy", xyz)
    return sorted(directory.iterdir())


def _measure_detections_ms(url: str, arrays: Sequence[ndarray], directory: Path) -> Iterator[float]:
    def infer_with_triton(xyz: ndarray) -> None:
        tensor = InferInput("points", list(xyz.shape), "FP32").set_data_from_numpy(xyz)
        triton_client.infer("coteach3d", [tensor]).as_numpy("boxes")

    with open_http_connection(httpx.URL(url).port) as send_request:
        yield measure_median_ms(
            send_request, [build_detect_request(encode_npy(xyz)) for xyz in arrays]
        )
    with Client(url, key="") as client:
        yield measure_median_ms(client.detect, arrays)
        yield measure_median_ms(client.detect, _save_arrays(arrays, directory))
    with closing(InferenceServerClient(url.removeprefix("http://"))) as triton_client:
        yield measure_median_ms(infer_with_triton, arrays)
    yield measure_median_ms(Detector().detect, arrays)


def _measure_commands_ms(url: str, scan_paths: list[Path]) -> Iterator[tuple[str, float]]:
    commands_by_title = {
        "`python -c pass`": [sys.executable, "-c", "pass"],
        "`--help`": [*CLI_COMMAND, "--help"],
        "`learn --help`": [*CLI_COMMAND, "learn", "--help"],
        "`models`": [*CLI_COMMAND, "models", "--url", url],
        "`detect`, one scan": [*CLI_COMMAND, "detect", scan_paths[0], "--url", url],
        f"`detect`, {len(scan_paths)} scans": [
            *CLI_COMMAND,
            "detect",
            scan_paths[0].parent,
            "--url",
            url,
        ],
    }
    for row_title, command in commands_by_title.items():
        yield row_title, measure_median_ms(subprocess.check_output, [command])


def main() -> None:
    print(describe_hardware(choose_device(Settings().device)))
    samples = list(simulate_scans(16, 11))
    with (
        tempfile.TemporaryDirectory() as directory_name,
        run_local_service(directory := Path(directory_name)) as service,
    ):
        rows = (
            [
                point_count,
                *_measure_detections_ms(
                    service.url, resample_scans(samples, point_count), directory / str(point_count)
                ),
            ]
            for point_count in (20_000, 200_000, 2_000_000)
        )
        print_table("One detection by the starter, ms", ["Points", *INTERFACE_NAMES], rows)
        scan_paths = _save_arrays(
            (resample_scans(samples, 20_000) * DIRECTORY_SCAN_COUNT)[:DIRECTORY_SCAN_COUNT],
            directory / "many",
        )
        print_table(
            "From start to exit", ["Command", "ms"], _measure_commands_ms(service.url, scan_paths)
        )


if __name__ == "__main__":
    main()
