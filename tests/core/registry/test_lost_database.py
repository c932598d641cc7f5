"""A database that is missing, empty or corrupt is reported, never recreated, and restorable."""

import random
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest
from pydantic import SecretStr
from sqlalchemy import text

from coteach3d.api.app import prepare_registry
from coteach3d.cli.doctor.storage import check_registry
from coteach3d.cli.local_service import CLI_COMMAND, find_free_port, get_isolated_environment
from coteach3d.core.errors import UnavailableError
from coteach3d.core.registry import activations, backup
from coteach3d.core.registry.db.corruption import CorruptDatabaseError
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.settings import Settings
from coteach3d.worker.runner import JobRunner


def execute_script(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def replace_with_empty_schema(path):
    """Leave what commit e42b367 left when it opened a data directory with no database."""
    registry = Registry(Settings(data_dir=path.parents[1] / "empty"))
    registry.engine.dispose()
    registry.sqlite_path.replace(path)


FAULTS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "empty schema": replace_with_empty_schema,
    "half": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "one byte short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "zeroed page": lambda path: path.write_bytes(path.read_bytes()[:-4096] + bytes(4096)),
    "other file": lambda path: path.write_bytes(b"not a database" * 1000),
    "no table": lambda path: execute_script(path, "DROP TABLE submissions"),
    "no revision": lambda path: execute_script(path, "DELETE FROM alembic_version"),
    "invalid JSON": lambda path: execute_script(path, "UPDATE versions SET manifest = '{'"),
    "invalid time": lambda path: execute_script(path, "UPDATE activations SET at = 'x'"),
}


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def back_up_two_versions(harness, directory):
    harness.run_job()
    assert backup.create_backup(harness.settings, directory / "backup") == []
    harness.registry.engine.dispose()
    return harness


@pytest.fixture
def embedded(open_harness, tmp_path):
    return back_up_two_versions(open_harness(Settings(data_dir=tmp_path / "data")), tmp_path)


@pytest.fixture
def cluster(open_harness, tmp_path, postgres, minio):
    server_settings = postgres.make_isolated_settings() | minio.make_isolated_settings()
    settings = Settings(data_dir=tmp_path / "data", **server_settings)
    return back_up_two_versions(open_harness(settings), tmp_path)


def assert_every_entry_point_stops(settings, database_name, output_directory):
    for open_registry in (
        prepare_registry,
        lambda settings: JobRunner(settings, threading.Event()),
        lambda settings: backup.create_backup(settings, output_directory),
    ):
        with pytest.raises(CorruptDatabaseError, match="restore a backup") as error_info:
            open_registry(settings)
        assert error_info.value.file == database_name
    assert not output_directory.exists()
    result, *_ = check_registry(settings)
    assert (result.name, result.status) == ("database", "failed")
    assert result.detail.startswith(database_name)
    assert "coteach3d restore" in result.remedy


@pytest.mark.parametrize("fault", FAULTS)
def test_lost_sqlite_file_stops_startup_until_restored(embedded, open_harness, tmp_path, fault):
    settings = embedded.settings
    database_path = embedded.registry.sqlite_path
    FAULTS[fault](database_path)
    contents = read_directory(settings.data_dir)
    assert_every_entry_point_stops(settings, str(database_path), tmp_path / "new")
    assert read_directory(settings.data_dir) == contents

    assert backup.restore_backup(settings, tmp_path / "backup") == []
    assert open_harness(settings).active_version == 2
    if fault not in ("missing", "empty", "empty schema"):
        (renamed_path,) = settings.data_dir.glob("corrupt-*-registry.sqlite")
        assert renamed_path.read_bytes() == contents[database_path]


def test_empty_postgres_database_stops_startup_until_restored(
    cluster, open_harness, postgres, tmp_path
):
    database_url = postgres.make_isolated_settings()["database_url"]
    settings = cluster.settings.model_copy(update={"database_url": SecretStr(database_url)})
    assert_every_entry_point_stops(settings, "COTEACH3D_DATABASE_URL", tmp_path / "new")
    assert backup.restore_backup(settings, tmp_path / "backup") == []
    assert open_harness(settings).active_version == 2


def test_dropped_postgres_table_is_reported_while_running_and_at_startup(cluster):
    cluster.run_transaction(lambda db: db.execute(text("DROP TABLE activations CASCADE")))
    with pytest.raises(CorruptDatabaseError, match="activations"):
        cluster.run_transaction(activations.get_active_version)
    with pytest.raises(CorruptDatabaseError, match="activations"):
        Registry(cluster.settings)


def test_intact_database_opens_while_s3_is_down(cluster, open_harness):
    endpoint = f"http://127.0.0.1:{find_free_port()}"
    settings = cluster.settings.model_copy(update={"s3_endpoint": endpoint})
    assert open_harness(settings).active_version == 2


@pytest.mark.parametrize(
    "fault",
    ["missing", "empty", "empty schema", "half", "other file", "invalid JSON", "invalid time"],
)
def test_corruption_while_running_raises_corrupt_database_error(embedded, fault):
    FAULTS[fault](embedded.registry.sqlite_path)
    with pytest.raises(CorruptDatabaseError, match=r"registry\.sqlite: .* restore a backup"):
        embedded.run_transaction(activations.get_active_version)


def test_write_on_an_open_connection_reports_a_deleted_sqlite_file(embedded):
    assert embedded.active_version == 2
    embedded.registry.sqlite_path.unlink()
    with pytest.raises(CorruptDatabaseError, match="restore a backup"):
        embedded.activate_version(1)


@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")
def test_randomly_corrupted_sqlite_file_opens_or_is_reported(embedded):
    path = embedded.registry.sqlite_path
    content = path.read_bytes()
    used_offsets = [offset for offset, value in enumerate(content) if value]
    rng = random.Random(0)
    rejected_count = 0
    for offset in rng.sample(used_offsets, 40):
        path.write_bytes(content[:offset] + rng.randbytes(4) + content[offset + 4 :])
        try:
            Registry(embedded.settings).engine.dispose()
        except UnavailableError:
            rejected_count += 1
    assert rejected_count > 20


def test_first_start_that_crashed_after_writing_the_starter_completes(make_settings, open_harness):
    registry = Registry(settings := make_settings())
    registry.store.ensure_exists()
    assert not registry.store.has_objects()
    with files.stage_file(registry, "models/{}.safetensors", b"uncommitted"):
        assert registry.store.has_objects()
    registry.engine.dispose()
    assert open_harness(settings).active_version == 1


def interrupt_restore(settings, backup_directory):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backup.dialects, "sync_sequences", raise_interrupt)
        backup.restore_backup(settings, backup_directory)


def test_interrupted_restore_leaves_a_new_registry_usable(
    embedded, make_settings, open_harness, tmp_path
):
    settings = make_settings()
    interrupt_restore(settings, tmp_path / "backup")
    harness = open_harness(settings)
    assert (harness.stored_versions, len(harness.list_keys("models"))) == ([1], 3)
    assert backup.restore_backup(settings, tmp_path / "backup") == []
    files.collect_garbage(harness.registry)
    assert harness.active_version == 2
    assert sorted(harness.list_keys("models")) == sorted(embedded.list_keys("models"))
    assert (
        harness.run_transaction(lambda db: db.scalar(text("SELECT key FROM loose_files"))) is None
    )


def test_interrupted_restore_leaves_a_lost_registry_stopped(embedded, open_harness, tmp_path):
    embedded.registry.sqlite_path.unlink()
    interrupt_restore(embedded.settings, tmp_path / "backup")
    with pytest.raises(CorruptDatabaseError, match="is empty"):
        Registry(embedded.settings)
    assert backup.restore_backup(embedded.settings, tmp_path / "backup") == []
    assert open_harness(embedded.settings).active_version == 2


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "worker", "migrate", "backup new"])
def test_command_prints_the_file_and_the_remedy(embedded, tmp_path, command):
    FAULTS["half"](embedded.registry.sqlite_path)
    process = subprocess.run(
        [*CLI_COMMAND, *command.split(), "--data-dir", "data"],
        cwd=tmp_path,
        env=get_isolated_environment() | {"COTEACH3D_PORT": str(find_free_port())},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 1
    assert "data/registry.sqlite: the database is corrupt" in process.stderr
    assert "restore a backup" in process.stderr
    assert "Traceback" not in process.stderr
