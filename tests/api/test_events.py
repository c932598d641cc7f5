"""Server-sent events from a server without a worker. The tests update the jobs directly."""

import json
import signal
from contextlib import contextmanager

import pytest

from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.schemas.jobs import JobPhase, JobStatus
from coteach3d.core.settings import Settings
from support.service import NO_WORKER_COMMAND, run_test_service


@pytest.fixture(scope="module")
def service(service_directory):
    with run_test_service(service_directory, command=NO_WORKER_COMMAND) as running_service:
        yield running_service


@pytest.fixture(scope="module")
def update_job(service, service_directory):
    registry = Registry(Settings(data_dir=service_directory / "data"))

    def update_fields(job, **fields):
        with registry.write_transaction() as db:
            row = jobs.get_job(db, job["id"])
            for field_name, value in fields.items():
                setattr(row, field_name, value)

    return update_fields


def parse_events(lines):
    for line in lines:
        if line.startswith("event: "):
            yield line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))


@contextmanager
def open_event_stream(client, path):
    with client.http.stream("GET", path, timeout=60) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        yield parse_events(response.iter_lines())


def test_job_stream_sends_each_change_once_and_ends_with_the_job(client, update_job):
    job = client.retire(["bed"])
    path = f"/jobs/{job['id']}/events"
    with open_event_stream(client, path) as events:
        assert next(events) == ("job", job)
        curve_point = {"step": 5, "losses": {"total": 1.5}, "pseudo_labels": 2}
        update_job(
            job,
            status=JobStatus.RUNNING,
            step=5,
            steps=10,
            curve=[curve_point],
            warnings=["a\n\nb"],
        )
        _, running_job = next(events)
        assert running_job == client.get_job(job["id"])
        assert (running_job["progress"], running_job["curve"]) == (0.5, [curve_point])
        cancelled_job = client.cancel_job(job["id"])
        assert list(events) == [("job", cancelled_job)]
    with open_event_stream(client, path) as events:
        assert list(events) == [("job", cancelled_job)]


def test_streams_send_a_change_of_only_the_phase(client, update_job):
    job = client.retire(["bed"])
    update_job(job, status=JobStatus.RUNNING, phase=JobPhase.GATING)
    with (
        open_event_stream(client, f"/jobs/{job['id']}/events") as job_events,
        open_event_stream(client, "/events") as all_events,
    ):
        assert [next(events)[1]["phase"] for events in (job_events, all_events)] == ["gating"] * 2
        assert next(all_events)[0] == "models"
        update_job(job, phase=JobPhase.PUBLISHING)
        for events in (job_events, all_events):
            assert next(events)[1]["phase"] == "publishing"
    assert client.cancel_job(job["id"])["phase"] is None


def test_job_stream_returns_404_for_an_unknown_job(client):
    response = client.http.get("/jobs/none/events")
    assert (response.status_code, response.json()["cause"]) == (404, "there is no job none")


def test_registry_stream_starts_at_the_current_state_and_misses_no_job(client):
    client.cancel_job(client.retire(["bed"])["id"])
    queued_job = client.retire(["sofa"])
    with open_event_stream(client, "/events") as events:
        assert next(events) == ("job", client.list_jobs()[0])
        assert next(events) == ("models", {"active": 1})
        cancelled_job = client.cancel_job(client.retire(["desk"])["id"])
        client.cancel_job(queued_job["id"])
        cancelled_ids = set()
        while len(cancelled_ids) < 2:
            event_name, job = next(events)
            assert event_name == "job"
            if job["status"] == "cancelled":
                cancelled_ids.add(job["id"])
        assert cancelled_ids == {cancelled_job["id"], queued_job["id"]}


def test_streams_end_cleanly_when_the_service_stops(client, service):
    """Stops the service, so it runs last. A stream cut by the shutdown timeout would raise."""
    job = client.retire(["bed"])
    with (
        open_event_stream(client, "/events") as all_events,
        open_event_stream(client, f"/jobs/{job['id']}/events") as job_events,
    ):
        assert [next(all_events)[0], next(all_events)[0], next(job_events)[0]] == [
            "job",
            "models",
            "job",
        ]
        service.process.send_signal(signal.SIGTERM)
        assert list(all_events) == list(job_events) == []
    assert service.process.wait(60) == 0
