"""Server-sent event streams of job and version changes."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from coteach3d.api.middleware.api_keys import Role
from coteach3d.api.schemas.responses import ActiveVersionResponse, JobResponse, JobSummary
from coteach3d.api.state import AppState, AppStateDep
from coteach3d.core.errors import UnavailableError
from coteach3d.core.registry import activations, jobs, versions
from coteach3d.core.registry.db.schema import UNFINISHED_STATUSES, Job, Version

POLL_INTERVAL_SECONDS = 0.5

router = APIRouter(tags=["jobs"])


def _make_event(event_name: str, payload: BaseModel) -> ServerSentEvent:
    return ServerSentEvent(event=event_name, raw_data=payload.model_dump_json())


class _EventPoller:
    """The state that one stream last sent."""

    is_finished = False

    def poll_changes(self, db: Session) -> Iterable[ServerSentEvent]:
        """Yield an event for each change in the registry since the previous call."""
        raise NotImplementedError


class _JobPoller(_EventPoller):
    def __init__(self, id: str, state: AppStateDep) -> None:
        with state.registry.read_transaction() as db:
            jobs.get_job(db, id)  # raise before the stream starts, while a 404 can be sent
        self._job_id = id
        self._last_sent_job: JobResponse | None = None

    def poll_changes(self, db: Session) -> Iterable[ServerSentEvent]:
        job = JobResponse.model_validate(jobs.get_job(db, self._job_id))
        if job != self._last_sent_job:
            yield _make_event("job", job)
        self._last_sent_job = job
        self.is_finished = job.status not in UNFINISHED_STATUSES


class _RegistryPoller(_EventPoller):
    def __init__(self, state: AppStateDep) -> None:
        with state.registry.read_transaction() as db:
            self._max_position = db.scalar(select(func.max(Job.position))) or 0
        self._unfinished_jobs: dict[str, JobSummary] = {}
        self._version_state: tuple[int, ...] = ()

    def poll_changes(self, db: Session) -> Iterable[ServerSentEvent]:
        is_tracked = Job.status.in_(UNFINISHED_STATUSES) | Job.id.in_(self._unfinished_jobs)
        is_new = Job.position > self._max_position
        for row in db.scalars(select(Job).where(is_tracked | is_new).order_by(Job.position)).all():
            job = JobSummary.model_validate(row)
            if job != self._unfinished_jobs.pop(job.id, None):
                yield _make_event("job", job)
            if job.status in UNFINISHED_STATUSES:
                self._unfinished_jobs[job.id] = job
            self._max_position = max(self._max_position, row.position)
        activation = activations.get_latest_activation(db)
        version_state_query = versions.STORED_VERSIONS_QUERY.with_only_columns(
            func.count(), func.max(Version.version)
        )
        version_state = (activation.id, *db.execute(version_state_query).one())
        if version_state != self._version_state:
            yield _make_event("models", ActiveVersionResponse(active=activation.version))
        self._version_state = version_state


def _poll_events(state: AppState, poller: _EventPoller) -> list[ServerSentEvent]:
    with state.registry.read_transaction() as db:
        events = list(poller.poll_changes(db))
    if events:
        # A client that receives a promotion event may call /detect immediately.
        state.model_manager.sync_active_version()
    return events


async def _generate_events(
    request: Request, poller: _EventPoller
) -> AsyncIterator[ServerSentEvent]:
    shutdown_event: asyncio.Event = request.app.state.shutdown_event
    state: AppState = request.state.app_state
    get_role = partial(state.api_keys.get_role, request.headers.get("authorization", ""))
    # An outage or a revoked key ends the stream. The client gets the error when it reconnects.
    with suppress(UnavailableError):
        while get_role() == Role.ADMIN and not (poller.is_finished or shutdown_event.is_set()):
            for event in await run_in_threadpool(_poll_events, state, poller):
                yield event
            timeout_seconds = 0 if poller.is_finished else POLL_INTERVAL_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(shutdown_event.wait(), timeout_seconds)


@router.get(
    "/jobs/{id}/events",
    operation_id="job_events_jobs__id__events_get",
    response_class=EventSourceResponse,
)
async def stream_job_events(
    request: Request, poller: Annotated[_JobPoller, Depends()]
) -> AsyncIterator[ServerSentEvent]:
    """Send a `job` event, as in GET /jobs/{id}, now and on each change until the job ends."""
    async for event in _generate_events(request, poller):
        yield event


@router.get("/events", operation_id="all_events_events_get", response_class=EventSourceResponse)
async def stream_all_events(
    request: Request, poller: Annotated[_RegistryPoller, Depends()]
) -> AsyncIterator[ServerSentEvent]:
    """Send a `job` event, as in GET /jobs, for each unfinished job and on each change of any job.

    Send a `models` event, `{"active": n}`, now and whenever the versions or the active one change.
    """
    async for event in _generate_events(request, poller):
        yield event
