import io
import threading

import pytest

from coteach3d.core.errors import BadInputError, ConflictError
from coteach3d.core.registry import checkpoints, datasets, versions
from coteach3d.core.registry.backup import create_backup, restore_backup
from coteach3d.core.registry.deletion import delete_version
from coteach3d.core.registry.storage import files
from coteach3d.core.settings import Settings


def read_model_files(harness):
    stored_versions = (
        harness.run_transaction(versions.get_version, version_number)
        for version_number in harness.stored_versions
    )
    return [
        versions.read_model_file(harness.registry.store, version) for version in stored_versions
    ]


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_restore_continues_from_the_backup_state(harness, make_settings, open_harness, tmp_path):
    harness.run_job(check_set_classes=["plant"])
    harness.run_job("never")
    delete_version(harness.registry, 3)
    running_job_id = harness.submit_job("piano", dataset=b"pianos")
    checkpoints.save_checkpoint(harness.registry, harness.claim_job(), b"state")
    assert create_backup(harness.settings, tmp_path / "backup") == []
    backup_contents = read_directory(tmp_path / "backup")
    restored_harness = open_harness(make_settings())
    assert restore_backup(restored_harness.settings, tmp_path / "backup") == []
    assert read_directory(tmp_path / "backup") == backup_contents

    assert harness.get_job(running_job_id).phase == "preparing"
    assert restored_harness.get_job(running_job_id).phase is None
    files.collect_garbage(restored_harness.registry)
    assert (restored_harness.active_version, read_model_files(restored_harness)) == (
        2,
        read_model_files(harness),
    )
    for prefix in ("models", "checks"):
        assert sorted(restored_harness.list_keys(prefix)) == sorted(harness.list_keys(prefix))
    with datasets.open_dataset_archive(
        restored_harness.registry, restored_harness.get_job(running_job_id).dataset
    ) as file:
        assert file.read() == b"pianos"
    assert restored_harness.publish_version(restored_harness.claim_job()).version == 4
    assert restored_harness.run_job().version == 5
    assert [restored_harness.roll_back_version() for _ in range(3)] == [4, 2, 1]


def test_backup_is_consistent_under_concurrent_writes(harness, open_harness, tmp_path):
    stop_event = threading.Event()

    def add_and_delete_versions():
        for _ in range(30):
            if not stop_event.is_set():
                delete_version(harness.registry, harness.run_job("never").version)
                harness.run_job()

    writer = threading.Thread(target=add_and_delete_versions)
    writer.start()
    try:
        for directory_name in "abc":
            assert create_backup(harness.settings, tmp_path / directory_name) == []
            backup_harness = open_harness(Settings(data_dir=tmp_path / directory_name))
            assert len(read_model_files(backup_harness)) == len(backup_harness.list_keys("models"))
    finally:
        stop_event.set()
        writer.join()


def test_backup_reports_a_corrupt_file_and_copies_the_other_files(harness, tmp_path):
    harness.run_job()
    key = harness.run_transaction(versions.get_version, 1).file
    harness.registry.store.put(key, io.BytesIO(b"noise"))
    (error_message,) = create_backup(harness.settings, tmp_path / "backup")
    assert error_message.startswith(f"{key}: it fails its checksum")
    assert len(list((tmp_path / "backup/objects/models").iterdir())) == 1


def test_backup_and_restore_do_not_overwrite(harness, tmp_path):
    harness.run_job()
    create_backup(harness.settings, tmp_path / "backup")
    with pytest.raises(BadInputError, match="not empty"):
        create_backup(harness.settings, tmp_path / "backup")
    with pytest.raises(ConflictError, match="already has jobs"):
        restore_backup(harness.settings, tmp_path / "backup")
    with pytest.raises(BadInputError, match="has no registry"):
        restore_backup(harness.settings, tmp_path)
