"""The application state that routes share, and its FastAPI dependencies."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from coteach3d.api.jobs.submit import JobQueue
from coteach3d.api.metrics import Metrics
from coteach3d.api.middleware.api_keys import ApiKeys
from coteach3d.api.serving.concurrency import ConcurrencyLimiter
from coteach3d.api.serving.model_manager import ModelManager
from coteach3d.api.serving.task_pool import TaskPool
from coteach3d.core.registry.registry import Registry


@dataclass(frozen=True, slots=True)
class AppState:
    registry: Registry
    model_manager: ModelManager
    limiter: ConcurrencyLimiter
    task_pool: TaskPool
    metrics: Metrics
    job_queue: JobQueue
    api_keys: ApiKeys


async def get_app_state(request: Request) -> AppState:
    return request.state.app_state


AppStateDep = Annotated[AppState, Depends(get_app_state)]


async def sync_active_version(state: AppStateDep) -> AsyncIterator[None]:
    """Load the active version after the route returns and before its response is sent.

    Detection on this replica is then at least as recent as anything that the response reports.
    """
    yield
    await run_in_threadpool(state.model_manager.sync_active_version)


# With the default scope, the code after `yield` would run only after the response is sent.
READ_YOUR_WRITES = Depends(sync_active_version, scope="function")
