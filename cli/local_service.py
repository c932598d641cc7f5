"""A temporary service in a subprocess, on a free loopback port."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from coteach3d.core.errors import UnavailableError

STARTUP_TIMEOUT_SECONDS = 180  # the first start compiles kernels
HARDWARE_VARIABLES = ("COTEACH3D_DEVICE", "COTEACH3D_KERNELS", "COTEACH3D_TRAINING_PROCESSES")
CLI_COMMAND = (sys.executable, "-P", "-m", "coteach3d.cli")


@dataclass(frozen=True, slots=True)
class LocalService:
    url: str
    process: subprocess.Popen[bytes]


def get_isolated_environment() -> dict[str, str]:
    """Return os.environ without the variables that could select the caller's real registry."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("COTEACH3D_") or name.upper() in HARDWARE_VARIABLES
    }


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_healthy(service: LocalService, http_client: httpx.Client, log_path: Path) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while service.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            http_client.get(f"{service.url}/healthz").raise_for_status()
            return
        time.sleep(0.1)
    raise UnavailableError(f"the service did not start:\n{log_path.read_text()[-2000:]}")


@contextmanager
def run_local_service(
    directory: Path,
    environment: Mapping[str, str] | None = None,
    command: Sequence[str] = CLI_COMMAND,
) -> Iterator[LocalService]:
    """Run `command serve` with `environment`, keeping its data and its log in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    port = find_free_port()
    log_path = directory / "service.log"
    arguments = ["serve", "--host", "127.0.0.1", "--port", str(port), "--data-dir", "data"]
    process_environment = {**get_isolated_environment(), **(environment or {})}
    with (
        httpx.Client(timeout=STARTUP_TIMEOUT_SECONDS, trust_env=False) as http_client,
        log_path.open("ab") as log_file,
        subprocess.Popen(
            [*command, *arguments],
            cwd=directory,
            env=process_environment,
            stdout=log_file,
            stderr=log_file,
        ) as process,
    ):
        try:
            service = LocalService(f"http://127.0.0.1:{port}", process)
            _wait_until_healthy(service, http_client, log_path)
            yield service
        finally:
            process.terminate()
