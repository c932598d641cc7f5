"""Entry points of the long-running processes: server, worker, migration and starter training."""

import asyncio
import logging
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn
from pydantic import ValidationError
from rich.progress import Progress

from coteach3d.api.app import create_app, prepare_registry
from coteach3d.api.http_protocol import StallTimeoutHttpProtocol
from coteach3d.api.middleware.api_keys import ApiKeys
from coteach3d.core.errors import BadInputError
from coteach3d.core.io.labels.schema import format_validation_errors
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.runtime.logs import configure_logging
from coteach3d.core.runtime.network import is_loopback
from coteach3d.core.runtime.periodic import retry_on_outage
from coteach3d.core.runtime.start_method import disable_fork_start_method
from coteach3d.core.settings import Settings
from coteach3d.core.starter import build
from coteach3d.worker.main import run_worker_loop, supervise_embedded_worker
from coteach3d.worker.runner import JobRunner

log = logging.getLogger(__name__)


SHUTDOWN_TIMEOUT_SECONDS = 20
# Longer than a proxy's idle timeout, or it may reuse a connection as the server closes it.
KEEP_ALIVE_TIMEOUT_SECONDS = 75


class _StreamClosingServer(uvicorn.Server):
    """A server that ends the event streams of its app before it waits for open responses.

    The app cannot do this itself: uvicorn runs the lifespan's shutdown only after that wait.
    """

    def __init__(self, config: uvicorn.Config, shutdown_event: asyncio.Event) -> None:
        super().__init__(config)
        self._shutdown_event = shutdown_event

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._shutdown_event.set()
        await super().shutdown(sockets)


def load_settings(**flags: Any) -> Settings:
    """Load the COTEACH3D_* variables, overridden by the `flags` that are not None."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        remedy = "Check that flag, or its COTEACH3D_* variable."
        raise BadInputError(format_validation_errors(error.errors()), remedy=remedy) from None


def _initialize_process[Result](settings: Settings, initialize: Callable[[], Result]) -> Result:
    """Configure logging, and retry `initialize` while the database or the store is starting."""
    configure_logging(settings)
    disable_fork_start_method()
    return retry_on_outage(initialize)


def migrate_registry(settings: Settings) -> None:
    _initialize_process(settings, lambda: prepare_registry(settings).store.ensure_exists())


def _bind_socket(settings: Settings) -> socket.socket:
    """Bind the port without listening, so that a conflict is reported before any model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        raise BadInputError(
            f"port {settings.port} of {settings.host} cannot be used: {error.strerror}",
            remedy="Stop the process that uses the port; --port chooses another port.",
        ) from error
    return listener


def require_keys_unless_loopback(settings: Settings) -> None:
    """Raise BadInputError for an invalid key file, or a non-loopback host with no keys."""
    if not (ApiKeys(settings).is_key_required or is_loopback(settings.host)):
        raise BadInputError(
            f"{settings.host} is not a loopback address, and the service has no access keys",
            remedy="Set COTEACH3D_ADMIN_KEYS, for example to the output of `openssl rand -hex 24`.",
        )


def run_server(settings: Settings, with_worker: bool) -> None:
    require_keys_unless_loopback(settings)
    listener = _bind_socket(settings)
    app = _initialize_process(settings, lambda: create_app(settings))
    # Uploads may not fit in the system's temporary directory.
    tempfile.tempdir = str(settings.data_dir.resolve())
    # Uvicorn raises the signal again once it has stopped; unwinding lets the worker stop too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with supervise_embedded_worker(settings) if with_worker else nullcontext():
        config = uvicorn.Config(
            app,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
            log_config=None,
            access_log=False,
            http=cast(
                Any,
                partial(
                    StallTimeoutHttpProtocol, stall_timeout_seconds=settings.stall_timeout_seconds
                ),
            ),
            ws="none",
        )
        log.info("listening on http://%s:%d", settings.host, settings.port)
        with suppress(KeyboardInterrupt):
            _StreamClosingServer(config, app.state.shutdown_event).run([listener])


def run_worker(settings: Settings) -> None:
    # No probe: only the subprocess of a job attempt needs a CUDA context.
    first_device = choose_device(settings.device, probe=False)
    if first_device.type == "cuda":  # check that the last GPU that a job would use exists
        last_index = (first_device.index or 0) + settings.training_processes - 1
        choose_device(f"cuda:{last_index}", probe=False)
    stop_event = threading.Event()
    runner = _initialize_process(settings, lambda: JobRunner(settings, stop_event))
    run_worker_loop(settings, runner, stop_event)


def train_starter(
    settings: Settings, output_path: Path, step_count: int | None, excluded_classes: list[str]
) -> None:
    if unknown_classes := [name for name in excluded_classes if name not in build.STARTER_CLASSES]:
        raise BadInputError(
            f"the starter has no class {', '.join(unknown_classes)}",
            remedy=f"The starter's classes are {', '.join(build.STARTER_CLASSES)}.",
        )
    device = choose_device(settings.device)
    step_count = step_count or build.DEFAULT_STEPS
    configure_device(device, settings.kernels)
    with Progress() as progress:
        task_id = progress.add_task("Training the starter", total=step_count)
        for step in build.train_starter(output_path, device, step_count, excluded_classes):
            progress.update(task_id, completed=step)
