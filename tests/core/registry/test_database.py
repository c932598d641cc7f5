import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.script import ScriptDirectory
from sqlalchemy import select, text

from coteach3d.core.errors import NotFoundError, OutageError, UnavailableError
from coteach3d.core.registry import activations, jobs
from coteach3d.core.registry.db import dialects
from coteach3d.core.registry.db.migrate import build_alembic_config
from coteach3d.core.registry.db.pagination import fetch_page
from coteach3d.core.registry.db.schema import SCHEMA_REVISION, Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.settings import Settings
from coteach3d.worker.runner import JobRunner


def test_migrations_match_the_orm_schema(harness):
    with harness.registry.engine.begin() as connection:
        command.check(config := build_alembic_config(connection))
    assert ScriptDirectory.from_config(config).get_current_head() == SCHEMA_REVISION


@pytest.mark.parametrize("revision", ["0003", "9999"])
def test_registry_rejects_an_unknown_revision(harness, revision):
    statement = text("UPDATE alembic_version SET version_num = :revision")
    harness.run_transaction(lambda db: db.execute(statement, {"revision": revision}))
    expected_message = f"schema revision {revision} is not supported; expected {SCHEMA_REVISION}"
    with pytest.raises(UnavailableError, match=expected_message):
        Registry(harness.settings)


def test_concurrent_startup_creates_one_starter(make_settings, open_harness):
    with ThreadPoolExecutor(4) as pool:
        harness, *_ = pool.map(open_harness, [make_settings()] * 4)
    files.collect_garbage(harness.registry)
    assert (harness.stored_versions, len(harness.list_keys("models"))) == ([1], 1)


def test_text_columns_replace_nul_and_surrogates(harness):
    job_id = harness.submit_job()
    harness.run_transaction(lambda db: jobs.fail_job(jobs.get_job(db, job_id), "a\0b\ud800ü"))
    assert harness.get_job(job_id).error == "a�b�ü"
    with pytest.raises(NotFoundError):
        harness.get_job("\0")


def test_fetch_page_is_stable_under_inserts(harness):
    submitted_ids = [harness.submit_job() for _ in range(6)]
    listed_ids = []
    cursor = None
    for _ in range(3):
        page = harness.run_transaction(fetch_page, select(Job), Job.position, 2, cursor, True)
        listed_ids += [job.id for job in page.rows]
        cursor = page.next_cursor
        harness.submit_job()
    assert (listed_ids, cursor) == (submitted_ids[::-1], None)


def test_idle_postgres_writer_blocks_no_reader_and_loses_the_lock(
    postgres, minio, open_harness, tmp_path, monkeypatch
):
    harness = open_harness(
        Settings(
            data_dir=tmp_path, **postgres.make_isolated_settings(), **minio.make_isolated_settings()
        )
    )
    job_id = harness.submit_job()
    with pytest.raises(OutageError), monkeypatch.context() as patch:
        patch.setattr(dialects, "IDLE_TRANSACTION_TIMEOUT_SECONDS", 1)
        with harness.registry.write_transaction() as idle_session:
            patch.undo()
            jobs.cancel_job(idle_session, job_id)
            idle_session.flush()
            with harness.registry.read_transaction() as db:
                assert jobs.get_job(db, job_id).status == "queued"
            assert harness.claim_job().job_id == job_id
    assert harness.get_job(job_id).status == "running"


def test_sqlite_commit_timeout_releases_the_lock(tmp_path, open_harness, monkeypatch):
    monkeypatch.setattr(dialects, "LOCK_TIMEOUT_SECONDS", 0.1)
    harness, replica = (open_harness(Settings(data_dir=tmp_path)) for _ in range(2))
    job_id = harness.submit_job()
    with replica.registry.read_transaction() as db, pytest.raises(OutageError, match="locked"):
        activations.get_active_version(db)
        harness.run_transaction(jobs.cancel_job, job_id)
    assert replica.claim_job().job_id == job_id
    assert harness.get_job(job_id).status == "running"


def test_idle_worker_collects_garbage(harness):
    harness.submit_job()
    # The second job's copy of the dataset replaces the first job's copy.
    harness.run_transaction(jobs.cancel_job, harness.submit_job())
    harness.publish_version(harness.claim_job())
    JobRunner(harness.settings, threading.Event()).run_pending_jobs()
    assert len(harness.list_keys("datasets")) == 1
