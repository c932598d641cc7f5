"""`restore` rejects an altered or incomplete backup, but not one that has since been served."""

import io
import random
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.registry.backup import create_backup, restore_backup
from coteach3d.core.registry.backup_checksums import CHECKSUM_FILENAME, CorruptBackupError
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings


@pytest.fixture
def source(open_harness, tmp_path):
    harness = open_harness(Settings(data_dir=tmp_path / "source"))
    harness.run_job(check_set_classes=["plant"])
    return harness


@pytest.fixture
def backup_directory(source, tmp_path):
    assert create_backup(source.settings, tmp_path / "backup") == []
    return tmp_path / "backup"


@pytest.fixture
def target_settings(tmp_path):
    return Settings(data_dir=tmp_path / "target")


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def test_checksum_file_covers_every_file_in_sha256sum_format(backup_directory):
    output = subprocess.check_output(
        ["sha256sum", "--check", "--strict", CHECKSUM_FILENAME], cwd=backup_directory, text=True
    )
    checked_paths = [backup_directory / line.removesuffix(": OK") for line in output.splitlines()]
    expected_paths = set(list_files(backup_directory)) - {backup_directory / CHECKSUM_FILENAME}
    assert (set(checked_paths), len(checked_paths)) == (expected_paths, 5)


def test_restore_rejects_any_changed_truncated_or_missing_file(backup_directory, target_settings):
    rng = random.Random(0)

    def assert_rejected():
        with pytest.raises(BadInputError, match=r"altered or incomplete|has no registry"):
            restore_backup(target_settings, backup_directory)
        assert list_files(target_settings.data_dir) == []

    for path in list_files(backup_directory):
        content = path.read_bytes()
        for offset in (0, len(content) - 1, *rng.choices(range(len(content)), k=12)):
            changed_byte = bytes([content[offset] ^ rng.randrange(1, 256)])
            path.write_bytes(content[:offset] + changed_byte + content[offset + 1 :])
            assert_rejected()
            path.write_bytes(content[:offset])
            assert_rejected()
        path.unlink()
        assert_rejected()
        path.write_bytes(content)
    assert restore_backup(target_settings, backup_directory) == []


def test_backup_with_an_edited_row_is_neither_restored_nor_served(
    backup_directory, target_settings
):
    with closing(sqlite3.connect(backup_directory / "registry.sqlite")) as connection:
        connection.executescript("UPDATE activations SET version = 1")
    expected_message = r"registry\.sqlite: .* fails its checksum"
    with pytest.raises(CorruptBackupError, match=expected_message):
        restore_backup(target_settings, backup_directory)
    with pytest.raises(CorruptBackupError, match=expected_message):
        Registry(Settings(data_dir=backup_directory))


def test_served_backup_restores_with_its_changes(backup_directory, target_settings, open_harness):
    with ThreadPoolExecutor(3) as pool:
        harnesses = pool.map(open_harness, [Settings(data_dir=backup_directory)] * 3)
        list(pool.map(lambda harness: harness.activate_version(1), harnesses))
    assert restore_backup(target_settings, backup_directory) == []
    restored_harness = open_harness(target_settings)
    assert (restored_harness.active_version, restored_harness.stored_versions) == (1, [1, 2])


def test_reading_a_backup_keeps_its_checksums(backup_directory, tmp_path):
    assert create_backup(Settings(data_dir=backup_directory), tmp_path / "second") == []
    assert (backup_directory / CHECKSUM_FILENAME).exists()


def test_stopped_data_directory_restores_unless_its_database_is_corrupt(source, target_settings):
    database_path = source.registry.sqlite_path
    content = database_path.read_bytes()
    database_path.write_bytes(content[: len(content) // 2])
    with pytest.raises(BadInputError, match="the database is corrupt") as error_info:
        restore_backup(target_settings, source.settings.data_dir)
    assert error_info.value.file == str(database_path)
    assert list_files(target_settings.data_dir) == []
    database_path.write_bytes(content)
    assert restore_backup(target_settings, source.settings.data_dir) == []


def test_restore_replaces_a_corrupt_copy_of_a_backup(
    backup_directory, target_settings, open_harness
):
    shutil.copytree(backup_directory, target_settings.data_dir)
    (target_settings.data_dir / "registry.sqlite").write_bytes(b"")
    assert restore_backup(target_settings, backup_directory) == []
    assert open_harness(target_settings).active_version == 2


def test_allow_corrupt_restores_the_intact_files(backup_directory, target_settings, open_harness):
    (check_set_path,) = (backup_directory / "objects/checks").iterdir()
    check_set_path.write_bytes(b"noise")
    (error_message,) = restore_backup(target_settings, backup_directory, allow_corrupt=True)
    assert f"{check_set_path.name}: it fails its checksum" in error_message
    restored_harness = open_harness(target_settings)
    assert (restored_harness.active_version, restored_harness.list_keys("checks")) == (2, [])


def test_backup_that_omitted_a_corrupt_file_restores_the_rest(source, target_settings, tmp_path):
    (key,) = source.list_keys("checks")
    source.registry.store.put(key, io.BytesIO(b"noise"))
    assert len(create_backup(source.settings, tmp_path / "backup")) == 1
    assert restore_backup(target_settings, tmp_path / "backup") == [
        f"{key}: the file is missing from the store."
    ]
