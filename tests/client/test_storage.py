"""Dataset uploads through object storage."""

import pytest

from coteach3d.cli.local_service import find_free_port, run_local_service
from coteach3d.client import Client, ConflictError, datasets
from support.servers import to_environment_variables


@pytest.fixture(autouse=True)
def remove_presigned_upload_threshold(monkeypatch):
    monkeypatch.setattr(datasets, "MIN_PRESIGNED_UPLOAD_BYTES", 0)


def test_upload_falls_back_to_api_without_object_storage(client, train_dataset):
    assert client.learn(train_dataset, "plant").source is None
    with pytest.raises(ConflictError, match="object storage"):
        client.learn("s3://scans/plants/", "plant", validation=train_dataset)


@pytest.mark.slow
def test_upload_uses_presigned_url(tmp_path, train_dataset, minio):
    admin_key = "an-admin-key-for-tests"  # the store would reject a request that carried this key
    environment = to_environment_variables(
        minio.make_isolated_settings() | {"admin_keys": admin_key}
    )
    with (
        run_local_service(tmp_path, environment) as service,
        Client(service.url, admin_key) as client,
    ):
        job = client.evaluate(train_dataset, unit="m")
        assert job.source.startswith("s3://")
        assert job.wait().scores.scans == 4

        job = client.learn(
            train_dataset, "plant", validation=train_dataset, steps=7, settings={"batch_size": 2}
        )
        assert (job.steps, bool(job.source), bool(job.validation)) == (7, True, True)
        job.cancel()

        minio.client.make_bucket(bucket_name="datasets")
        for file_path in train_dataset.iterdir():
            object_name = f"plants/{file_path.name}"
            minio.client.fput_object(
                bucket_name="datasets", object_name=object_name, file_path=str(file_path)
            )

    environment["COTEACH3D_S3_SOURCE_BUCKETS"] = "datasets"
    environment["COTEACH3D_S3_PUBLIC_ENDPOINT"] = f"http://127.0.0.1:{find_free_port()}"
    with (
        run_local_service(tmp_path, environment) as service,
        Client(service.url, admin_key) as client,
    ):
        assert client.check("s3://datasets/plants/", "plant").scans == 4
        assert client.evaluate(train_dataset).source is None, "the store should be unreachable"
