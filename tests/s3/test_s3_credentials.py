"""Session tokens and IAM roles. Every credential source is a loopback mock."""

import io
import json
import traceback
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from minio.credentials import AssumeRoleProvider

from coteach3d.core.errors import OutageError, StorageError
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import s3_credentials
from coteach3d.core.registry.storage.sources import DatasetSources
from support.s3_proxy import run_proxy

NO_KEYS = {"s3_access_key": None, "s3_secret_key": None}
IDENTITY_TOKEN = "identity-token-0123456789"
ROLE_SOURCES = ["web identity", "pod identity", "container", "instance"]
ROLES_PATH = "/latest/meta-data/iam/security-credentials/"


@pytest.fixture
def issue_credentials(server):
    """A factory for temporary credentials that the S3 server accepts."""
    return lambda: AssumeRoleProvider(
        sts_endpoint=f"http://127.0.0.1:{server.port}",
        access_key="tests",
        secret_key=server.password,
        region=server.REGION,
    ).retrieve()


@pytest.fixture
def clock(monkeypatch):
    """A replacement for the provider's `datetime`, which is ahead by `clock.offset`."""

    class Clock:
        offset = timedelta()

        @classmethod
        def now(cls, timezone):
            return datetime.now(timezone) + cls.offset

    monkeypatch.setattr(s3_credentials, "datetime", Clock)
    return Clock


@pytest.fixture
def role_server(source, issue_credentials, clock, monkeypatch, tmp_path):
    """A mock of `source` that issues credentials for one hour, and the variables that select it."""

    def respond(request):
        if request.method == "PUT":
            return 200, {}, IDENTITY_TOKEN.encode()
        if IDENTITY_TOKEN not in (
            request.headers["Authorization"],
            request.headers["X-aws-ec2-metadata-token"],
            *parse_qs(urlsplit(request.path).query).get("WebIdentityToken", ()),
        ):
            return 401, {}, b""
        if request.path == ROLES_PATH:
            return 200, {}, b"role"
        credentials = issue_credentials()
        fields = {
            "AccessKeyId": credentials.access_key,
            "SecretAccessKey": credentials.secret_key,
            "SessionToken" if request.method == "POST" else "Token": credentials.session_token,
            "Expiration": f"{clock.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}",
        }
        if request.method == "GET":
            return 200, {}, json.dumps(fields).encode()
        xml = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "Response"):
            xml = f"<{tag}>{xml}</{tag}>"
        return 200, {}, xml.encode()

    token_path = tmp_path / "token"
    token_path.write_text(IDENTITY_TOKEN)
    with run_proxy() as mock_server:
        mock_server.intercept = respond
        variables = {
            "web identity": {
                "AWS_ENDPOINT_URL_STS": mock_server.url,
                "AWS_WEB_IDENTITY_TOKEN_FILE": token_path,
                "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/tests",
            },
            "pod identity": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{mock_server.url}/v1/credentials",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token_path,
            },
            "container": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{mock_server.url}/v2/credentials",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN": IDENTITY_TOKEN,
            },
            "instance": {
                "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{mock_server.url}/",
                "AWS_EC2_METADATA_DISABLED": "false",
            },
        }
        for name, value in variables[source].items():
            monkeypatch.setenv(name, str(value))
        yield mock_server


def write_object(store, proxy):
    """Write an object, and return the session token of the request."""
    store.put("file", io.BytesIO(b"content"))
    return proxy.requests[-1].headers["X-Amz-Security-Token"]


def test_session_token_setting_is_used(store, make_store, proxy, issue_credentials):
    credentials = issue_credentials()
    keys = {"s3_access_key": credentials.access_key, "s3_secret_key": credentials.secret_key}
    token = credentials.session_token
    assert write_object(make_store(**keys, s3_session_token=token), proxy) == token


def test_aws_variables_apply_only_without_key_settings(
    store, make_store, proxy, issue_credentials, monkeypatch
):
    credentials = issue_credentials()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials.access_key)
    with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY must be set"):
        make_store(**NO_KEYS)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials.secret_key)
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials.session_token)
    assert write_object(make_store(**NO_KEYS), proxy) == credentials.session_token
    assert write_object(make_store(), proxy) is None


@pytest.mark.parametrize("source", ROLE_SOURCES)
def test_role_credentials_are_cached_and_refreshed(store, make_store, proxy, role_server, clock):
    role_store = make_store(**NO_KEYS)
    first_token = write_object(role_store, proxy)
    clock.offset = timedelta(minutes=25)
    assert write_object(role_store, proxy) == first_token
    clock.offset = timedelta(minutes=35)
    assert write_object(role_store, proxy) not in (first_token, None)


@pytest.mark.parametrize("source", ["instance"])
def test_failed_refresh_keeps_credentials_until_they_expire(
    store, make_store, proxy, role_server, clock
):
    role_store = make_store(**NO_KEYS)
    first_token = write_object(role_store, proxy)
    role_server.intercept = lambda request: (503, {}, b"")
    clock.offset = timedelta(minutes=35)
    assert write_object(role_store, proxy) == first_token
    clock.offset = timedelta(minutes=65)
    with pytest.raises(OutageError, match="instance metadata service"):
        write_object(role_store, proxy)


@pytest.mark.parametrize("source", ["web identity"])
def test_presigned_upload_expires_with_the_credentials(store, make_settings, role_server):
    settings = make_settings(**NO_KEYS)
    upload = DatasetSources(Registry(settings), settings).create_presigned_upload(["a.zip"])
    assert timedelta(minutes=30) < upload.expires_at - datetime.now(UTC) < timedelta(minutes=90)
    httpx.put(upload.urls["a.zip"], content=b"content", trust_env=False).raise_for_status()


@pytest.mark.parametrize("source", ["web identity"])
@pytest.mark.parametrize(("status", "error_type"), [(403, StorageError), (500, OutageError)])
def test_sts_error_names_the_status_and_omits_the_token(
    make_store, role_server, status, error_type
):
    role_server.intercept = lambda request: (status, {}, b"")
    with pytest.raises(StorageError, match=f"STS .*{status}") as exception_info:
        make_store(**NO_KEYS).ensure_exists()
    assert exception_info.type is error_type
    assert IDENTITY_TOKEN not in "".join(traceback.format_exception(exception_info.value))


@pytest.mark.parametrize("source", ["web identity", "pod identity"])
def test_missing_token_file_is_named(make_store, role_server, tmp_path):
    (tmp_path / "token").unlink()
    with pytest.raises(StorageError, match=f"gave no credentials .*{tmp_path}/token"):
        make_store(**NO_KEYS).ensure_exists()


@pytest.mark.parametrize("source", ["instance"])
@pytest.mark.parametrize("is_disabled", [True, False])
def test_no_credentials_error_names_the_remedy(
    make_store, proxy, role_server, monkeypatch, is_disabled
):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", str(is_disabled))
    role_server.intercept = lambda request: (404, {}, b"")
    with pytest.raises(s3_credentials.NoCredentialsError, match=r"S3_ACCESS_KEY.*IAM role"):
        make_store(**NO_KEYS).ensure_exists()
    assert len(role_server.requests) == (0 if is_disabled else 1)
    assert proxy.requests == []
