"""The FastAPI application factory: state, background tasks, routes and middleware."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from coteach3d.api.errors import ProblemDetails, register_exception_handlers
from coteach3d.api.jobs.inbox import Inbox
from coteach3d.api.jobs.submit import JobQueue
from coteach3d.api.metrics import Metrics
from coteach3d.api.middleware.api_keys import ApiKeys
from coteach3d.api.middleware.auth import AuthMiddleware
from coteach3d.api.middleware.request_logging import RequestLoggingMiddleware
from coteach3d.api.openapi.document import add_security_requirements
from coteach3d.api.openapi.examples import add_examples
from coteach3d.api.openapi.schema_names import apply_public_schema_names
from coteach3d.api.option_fields import check_query_parameters
from coteach3d.api.routes import (
    console,
    datasets,
    detect,
    events,
    health,
    jobs,
    kserve,
    labels,
    models,
)
from coteach3d.api.serving.concurrency import ConcurrencyLimiter
from coteach3d.api.serving.model_manager import ModelManager
from coteach3d.api.serving.task_pool import TaskPool
from coteach3d.api.state import AppState
from coteach3d.core.inference.batching import DynamicBatcher, get_stream_count
from coteach3d.core.jobs.notifier import WorkerNotifier
from coteach3d.core.model.serialization import read_manifest
from coteach3d.core.ops.devices import choose_device, configure_device, get_cpu_fallback_reason
from coteach3d.core.registry import versions
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage.sources import DatasetSources
from coteach3d.core.runtime.periodic import PeriodicTask, run_periodically
from coteach3d.core.settings import Settings
from coteach3d.core.starter import read_starter_file

KEY_RELOAD_INTERVAL_SECONDS = 0.5
GAUGE_REFRESH_INTERVAL_SECONDS = 2
MIN_LARGE_SCANS = 8
DETECTIONS_PER_LARGE_SCAN = 4


def prepare_registry(settings: Settings) -> Registry:
    """Open the registry, creating its schema, bucket and starter version if they are missing.

    Concurrent calls from several processes are safe.
    """
    registry = Registry(settings)
    starter_file = read_starter_file()
    manifest = read_manifest(starter_file).model_dump(mode="json")
    versions.add_starter(registry, starter_file, manifest)
    return registry


def _create_periodic_tasks(state: AppState, settings: Settings) -> list[tuple[PeriodicTask, float]]:
    """Return each background task with its interval in seconds, and refresh the gauges once."""
    gauge_task = PeriodicTask(
        "refreshing the gauges", partial(state.metrics.refresh_gauges, state.registry)
    )
    gauge_task()
    tasks: list[tuple[PeriodicTask, float]] = [(gauge_task, GAUGE_REFRESH_INTERVAL_SECONDS)]
    if settings.admin_keys_file or settings.detect_keys_file:
        key_task = PeriodicTask("reading the keys", state.api_keys.reload_keys)
        tasks.append((key_task, KEY_RELOAD_INTERVAL_SECONDS))
    if settings.s3_endpoint:
        # Once, so that the log warns at startup about a bucket that retains deleted files.
        PeriodicTask("checking the bucket", state.registry.store.ensure_exists)()
        inbox_task = PeriodicTask("reading the inbox", Inbox(state.job_queue).poll_manifests)
        tasks.append((inbox_task, settings.inbox_seconds))
    return tasks


def _create_state(settings: Settings) -> AppState:
    api_keys = ApiKeys(settings)
    device = choose_device(settings.device)
    kernels = configure_device(device, settings.kernels)
    registry = prepare_registry(settings)
    cpu_fallback = get_cpu_fallback_reason(settings.device)
    limiter = ConcurrencyLimiter(settings.max_detections)
    # Large scans are limited separately while they wait to be read, and while their tiles run.
    max_large_scans = max(MIN_LARGE_SCANS, settings.max_detections // DETECTIONS_PER_LARGE_SCAN)
    task_pool = TaskPool(settings, max_large_scans)
    metrics = Metrics()

    def has_concurrent_work() -> bool:
        # With SQLite, every job runs on this machine.
        return limiter.in_flight > 1 or (
            not settings.database_url and metrics.running_job_count > 0
        )

    batcher = DynamicBatcher(max_large_scans, get_stream_count(device), has_concurrent_work)
    model_manager = ModelManager(
        registry, device, kernels, str(cpu_fallback) if cpu_fallback else None, batcher
    )
    metrics.in_flight_gauge.set_function(lambda: limiter.in_flight)
    metrics.serving_version_gauge.set_function(lambda: model_manager.active_version)
    metrics.reserved_memory_gauge.set_function(lambda: task_pool.scheduler.reserved_bytes)
    sources = DatasetSources(registry, settings)
    job_queue = JobQueue(registry, sources, WorkerNotifier(settings), task_pool)
    return AppState(registry, model_manager, limiter, task_pool, metrics, job_queue, api_keys)


def create_app(settings: Settings) -> FastAPI:
    state = _create_state(settings)

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[dict[str, AppState]]:
        with ExitStack() as stack:
            stack.callback(state.task_pool.close)
            stack.enter_context(state.model_manager.run_background_tasks(settings.poll_seconds))
            for task, interval_seconds in _create_periodic_tasks(state, settings):
                stack.enter_context(run_periodically(task, interval_seconds))
            yield {"app_state": state}

    app = FastAPI(
        title="coteach3d",
        version=version("coteach3d"),
        lifespan=run_lifespan,
        dependencies=[Depends(check_query_parameters)],
        responses={"4XX": {"model": ProblemDetails}, "503": {"model": ProblemDetails}},
        docs_url=None,  # these pages would run third-party scripts on the service's origin
        redoc_url=None,
    )
    app.state.shutdown_event = asyncio.Event()  # the server sets it to end the event streams
    for module in (detect, jobs, labels, events, models, datasets, health, kserve, console):
        app.include_router(module.router)
    app.add_middleware(AuthMiddleware, api_keys=state.api_keys)
    app.add_middleware(RequestLoggingMiddleware, metrics=state.metrics)
    register_exception_handlers(app)
    generate_document = app.openapi

    @cache
    def build_document() -> dict[str, Any]:
        document = generate_document()
        apply_public_schema_names(document)
        add_security_requirements(document)
        add_examples(document)
        return document

    app.openapi = build_document  # type: ignore[method-assign]
    return app
