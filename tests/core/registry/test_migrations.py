"""Upgrades of a registry at the released revision 0004, on SQLite and PostgreSQL."""

import pytest
from alembic import command
from sqlalchemy import inspect, text

from coteach3d.cli.doctor.storage import check_registry
from coteach3d.core.registry import jobs
from coteach3d.core.registry.db.migrate import build_alembic_config
from coteach3d.core.registry.db.schema import SCHEMA_REVISION
from coteach3d.core.registry.registry import Registry

INSERT_JOB_STATEMENT = text(
    "INSERT INTO jobs (id, kind, status, classes, options, attempts, interruptions, step, curve, "
    "promoted, warnings, created_at) "
    "VALUES ('a', 'base', 'queued', '[\"bed\"]', '{}', 1, 0, 7, '[]', false, '[]', '2026-01-01')"
)


@pytest.fixture
def settings(make_settings):
    return make_settings()


@pytest.fixture
def registry(settings):
    """A registry at revision 0004 that holds job `a`."""
    registry = Registry(settings, upgrade=False)
    with registry.write_transaction() as db:
        command.upgrade(build_alembic_config(db.connection()), "0004")
        db.execute(INSERT_JOB_STATEMENT)
    yield registry
    registry.engine.dispose()


def test_upgrade_adds_a_null_phase_and_keeps_the_job(registry, settings):
    Registry(settings).engine.dispose()
    with registry.read_transaction() as db:
        job = jobs.get_job(db, "a")
    assert (job.status, job.classes, job.step, job.phase) == ("queued", ["bed"], 7, None)


def test_doctor_rolls_back_its_trial_migration(registry, settings):
    database_check, *_ = check_registry(settings)
    assert database_check.status == "ok"
    assert database_check.detail.endswith(f"can be migrated to revision {SCHEMA_REVISION}")
    with registry.read_transaction() as db:
        assert db.scalar(text("SELECT version_num FROM alembic_version")) == "0004"
        column_names = {column["name"] for column in inspect(db.connection()).get_columns("jobs")}
    assert "step" in column_names
    assert "phase" not in column_names
