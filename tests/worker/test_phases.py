"""The phases that real attempts, run in this process, commit to the registry."""

import json
from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.core.registry import jobs
from coteach3d.core.registry.db import dialects
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from coteach3d.worker.attempt import run_attempt
from coteach3d.worker.context import JobContext
from support.views import make_piano_files, write_views_zip

ONE_STEP_OPTIONS = {"steps": 1, "settings": json.dumps({"batch_size": 2}), "promote": "never"}


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path / "data", lease_seconds=3600)  # no runner renews it


@pytest.fixture
def http(settings):
    with TestClient(create_app(settings), "http://127.0.0.1") as http:
        http.delete("/models/1/check-set").raise_for_status()  # simulating it is slow
        yield http


def record_phases(settings, response):
    """Run the job of `response` to success. Return each phase that it commits, in order."""
    job_id = response.raise_for_status().json()["id"]
    phases = []

    class RecordingRegistry(Registry):
        @contextmanager
        def write_transaction(self):
            with super().write_transaction() as db:
                yield db
            with self.read_transaction() as db:
                phase = jobs.get_job(db, job_id).phase
            if phases[-1:] != [phase]:
                phases.append(phase)

    registry = RecordingRegistry(settings)
    with registry.write_transaction() as db:
        lease = jobs.claim_job(db, settings)
    run_attempt(registry, lease, settings)
    with registry.read_transaction() as db:
        job = jobs.get_job(db, job_id)
    assert job.status == "succeeded", job.reason
    return phases


def test_2d_increment_reports_each_phase(settings, http, tmp_path):
    files = {"file": write_views_zip(tmp_path, make_piano_files(3)).read_bytes()}
    options = {"classes": "piano", "supervision": "2d", **ONE_STEP_OPTIONS}
    phases = record_phases(settings, http.post("/classes", files=files, data=options))
    assert phases == ["preparing", "labelling", "training", "gating", "publishing", None]


def test_evaluation_reports_evaluating(settings, http, train_dataset):
    response = http.post("/models/1/evaluate", files={"file": train_dataset.read_bytes()})
    assert record_phases(settings, response) == ["preparing", "evaluating", None]


def test_retirement_reports_no_training(settings, http):
    response = http.post("/classes/retire", json={"classes": ["bed"], "promote": "never"})
    assert record_phases(settings, response) == ["preparing", "gating", "publishing", None]


def test_outage_during_a_phase_update_does_not_fail_the_job(settings, http, monkeypatch):
    lock_holder = Registry(settings)
    set_phase = JobContext.set_phase
    dropped_phases = []

    def set_phase_while_locked(context, phase):
        with lock_holder.write_transaction():
            set_phase(context, phase)
        dropped_phases.append(phase)

    response = http.post("/classes/retire", json={"classes": ["bed"], "promote": "never"})
    monkeypatch.setattr(dialects, "LOCK_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(JobContext, "set_phase", set_phase_while_locked)
    assert record_phases(settings, response) == ["preparing", None]
    assert dropped_phases == ["gating", "publishing"]


def test_phase_update_requires_the_lease(settings, http, monkeypatch):
    set_phase = JobContext.set_phase

    def cancel_and_set_phase(context, phase):
        http.post(f"/jobs/{context.job.id}/cancel").raise_for_status()
        set_phase(context, phase)

    monkeypatch.setattr(JobContext, "set_phase", cancel_and_set_phase)
    response = http.post("/classes/retire", json={"classes": ["bed"]})
    with pytest.raises(jobs.LeaseLostError):
        record_phases(settings, response)
    with Registry(settings).read_transaction() as db:
        job = jobs.get_job(db, response.json()["id"])
    assert (job.status, job.phase) == ("cancelled", None)
