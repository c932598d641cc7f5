"""Exercise the whole GPU path, in under nine minutes and without a network, and write one report.

    make gpu-check
    make gpu-check ARGS="--scans ROOMS/val"    # time real scans in place of simulated ones

Each stage is a subprocess with a timeout, so that a crash or a hang does not stop the others.
Without a GPU, it is a shorter run on the CPU. The exit code is 1 if any stage failed.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

import torch
import typer

from coteach3d.cli.local_service import get_isolated_environment
from coteach3d.core.ops.devices import choose_device, get_cpu_fallback_reason
from coteach3d.core.schemas.choices import DetectorName
from coteach3d.core.settings import Settings
from timing.hardware import describe_hardware

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
TEST_DIRECTORY = BENCHMARK_DIRECTORY.parent / "tests"
# Seconds from the start by which each phase ends, so that a hang leaves time for the later ones.
CORRECTNESS_DEADLINE_SECONDS = 290
SERVICE_DEADLINE_SECONDS = 400
SPEED_DEADLINE_SECONDS = 525
GPU_BYTES_PER_STAGE = 6 << 30
MAX_OUTPUT_CHARACTERS = 20_000  # per stage, in the report


@dataclass(frozen=True, slots=True)
class Stage:
    name: str
    python_arguments: Sequence[str]


@dataclass(frozen=True, slots=True)
class StageResult:
    name: str
    outcome: str  # "passed", or the failure mode
    seconds: float
    output: str


def run_stage(stage: Stage, deadline: float, environment: dict[str, str]) -> StageResult:
    """Run `stage` until it ends or `time.monotonic()` reaches `deadline`. Kill its descendants."""
    start_time = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as working_directory,
        tempfile.TemporaryFile("w+", errors="replace") as output_file,
        subprocess.Popen(
            [sys.executable, "-u", *stage.python_arguments],
            cwd=working_directory,
            env=environment,
            stdout=output_file,
            stderr=output_file,
            start_new_session=True,
        ) as process,
    ):
        try:
            exit_code = process.wait(max(deadline - start_time, 0))
            outcome = f"failed with exit code {exit_code}" if exit_code else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output_file.seek(0)
        result = StageResult(stage.name, outcome, time.monotonic() - start_time, output_file.read())
    print(f"{result.name}: {result.outcome}, {result.seconds:.0f} s", flush=True)
    return result


def list_correctness_stages(on_gpu: bool) -> list[Stage]:
    pytest_arguments = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    kernel_test_arguments = [
        str(TEST_DIRECTORY / "core/ops"),
        "-k",
        "gpu or rounds or pointnet2_ops",
    ]
    return [
        Stage("Kernel parity", [*pytest_arguments, *kernel_test_arguments]),
        Stage(
            "Fallback after injected faults",
            [*pytest_arguments, str(TEST_DIRECTORY / "core/verification")],
        ),
        Stage("coteach3d doctor", ["-m", "coteach3d.cli", "doctor"]),
        *(
            Stage(
                f"Training {detector_name} {preset}",
                ["-m", "gpu_stages.training", detector_name, preset],
            )
            for preset in (("paper", "small") if on_gpu else ("small",))
            for detector_name in get_args(DetectorName)
        ),
    ]


def count_parallel_stages(device: torch.device) -> int:
    """Return how many stages the CPU cores, and the free memory of `device`, allow at once."""
    core_count = len(os.sched_getaffinity(0))
    if device.type == "cpu":
        return core_count
    return max(1, min(core_count, torch.cuda.mem_get_info(device)[0] // GPU_BYTES_PER_STAGE))


def format_report(title: str, results: Sequence[StageResult], seconds: float) -> str:
    lines = [f"# {title}", "", f"{seconds:.0f} s in total.", ""]
    lines += ["| Stage | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {result.name} | {result.outcome} | {result.seconds:.0f} |" for result in results]
    for result in results:
        output = result.output[-MAX_OUTPUT_CHARACTERS:].strip()
        lines += ["", f"## {result.name}", "", "````", output, "````"]
    return "\n".join(lines) + "\n"


def main(
    scans_directory: Annotated[
        Path | None, typer.Option("--scans", help="A labelled dataset's directory.")
    ] = None,
    report_path: Annotated[Path, typer.Option("--report", help="The file to write.")] = Path(
        "gpu-check.md"
    ),
) -> None:
    start_time = time.monotonic()
    settings = Settings()
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    title = f"{'GPU check' if on_gpu else 'CPU check (no GPU)'}: {describe_hardware(device)}"
    print(title, flush=True)
    results = []
    if fallback_cause := get_cpu_fallback_reason(settings.device):
        results.append(StageResult("Using the GPU", "failed", 0, str(fallback_cause)))

    import_paths = filter(None, [str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH")])
    environment = get_isolated_environment() | {"PYTHONPATH": os.pathsep.join(import_paths)}
    run_single_threaded = partial(
        run_stage,
        deadline=start_time + CORRECTNESS_DEADLINE_SECONDS,
        environment=environment | {"OMP_NUM_THREADS": "1"},
    )
    with ThreadPoolExecutor(count_parallel_stages(device)) as pool:
        results += pool.map(run_single_threaded, list_correctness_stages(on_gpu))
    service_stage = Stage(
        "Detect, learn, swap and roll back under load", ["-m", "gpu_stages.service"]
    )
    results.append(run_stage(service_stage, start_time + SERVICE_DEADLINE_SECONDS, environment))
    scan_arguments = ["--scans", str(scans_directory.resolve())] if scans_directory else []
    speed_stage = Stage("Speed", ["-m", "speed", "--part", "headline", *scan_arguments])
    results.append(run_stage(speed_stage, start_time + SPEED_DEADLINE_SECONDS, environment))

    report_path.write_text(format_report(title, results, time.monotonic() - start_time))
    failure_count = sum(result.outcome != "passed" for result in results)
    print(f"{failure_count} of {len(results)} stages failed. The report is {report_path}")
    raise typer.Exit(1 if failure_count else 0)


if __name__ == "__main__":
    typer.run(main)
