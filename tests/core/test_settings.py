import logging

import pytest

from coteach3d.cli.processes import load_settings
from coteach3d.core.errors import BadInputError
from coteach3d.core.runtime.logs import configure_logging
from coteach3d.core.settings import Settings

S3_SETTINGS = {
    "s3_endpoint": "http://s3:9000",
    "s3_access_key": "id",
    "s3_secret_key": 's3"secret\\',
}
CLUSTER_SETTINGS = S3_SETTINGS | {
    "database_url": "postgresql://me:data%2Fsecret@db/coteach3d",
    "broker_url": "redis://:brokersecret@redis",
    "admin_keys": "first-secret-0123456789, second-secret-0123456789",
    "s3_source_buckets": "one,two",
}


def test_to_environment_round_trips_the_settings(monkeypatch):
    monkeypatch.setenv("COTEACH3D_DETECT_KEYS", "not-for-the-child-0123456789")
    settings = Settings(**CLUSTER_SETTINGS, detect_keys=())
    for variable_name, value in settings.to_environment().items():
        monkeypatch.setenv(variable_name, value)
    assert Settings() == settings


@pytest.mark.parametrize(
    ("overrides", "expected_cause"),
    [
        ({"database_url": "postgresql://me:top@secret@db/x"}, "percent-encoded"),
        ({"database_url": "postgresql://me:secret/1@db/x"}, "percent-encoded"),
        ({"broker_url": "redis://:1234#secret@redis"}, "percent-encoded"),
        ({"broker_url": "amqp://:secret@host"}, "starts with redis://"),
        ({"s3_endpoint": "s3:9000"}, "starts with http://"),
        ({"s3_endpoint": "http://id:secret@s3"}, "only a scheme"),
        ({"s3_endpoint": ""}, "s3_endpoint"),
        ({"admin_keys": "secret"}, "16 or more"),
    ],
)
def test_invalid_setting_error_omits_the_value(overrides, expected_cause):
    with pytest.raises(BadInputError, match=expected_cause) as exception_info:
        load_settings(**CLUSTER_SETTINGS | overrides)
    assert "secret" not in str(exception_info.value)


def test_database_url_requires_s3_endpoint():
    with pytest.raises(BadInputError, match="needs S3_ENDPOINT"):
        load_settings(database_url=CLUSTER_SETTINGS["database_url"])


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_logging_redacts_secrets(log_format, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    settings = Settings(**CLUSTER_SETTINGS, log_format=log_format)
    configure_logging(settings)
    try:
        raise ValueError("data/secret", CLUSTER_SETTINGS["broker_url"])
    except ValueError:
        logging.exception(
            "with %s and %s", S3_SETTINGS["s3_secret_key"], CLUSTER_SETTINGS["admin_keys"]
        )
    output = capsys.readouterr().err
    assert output.count("[hidden]") >= 5
    assert [secret for secret in (*settings.get_secrets(), 's3\\"secret') if secret in output] == []
