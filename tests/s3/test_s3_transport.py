"""Confirmed writes, retries and TLS."""

import io
import ssl
import subprocess

import certifi
import pytest

from coteach3d.core.errors import OutageError, StorageError
from coteach3d.core.registry.storage import s3
from support.s3_proxy import make_error_response, run_proxy
from support.servers import find_executable

PART_BYTES = 5 << 20
MULTIPART_CONTENT = bytes(PART_BYTES + 1)
TRANSIENT_RESPONSES = {
    "500": make_error_response(500, "InternalError"),
    "502": (502, {"Content-Type": "text/html"}, b"<h1>Bad Gateway</h1>"),
    "503": make_error_response(503, "SlowDown"),
    "504": (504, {}, b""),
    "400": make_error_response(400, "RequestTimeout"),
}


@pytest.fixture(autouse=True)
def use_smallest_parts(monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", PART_BYTES)


def is_completion(request):
    return request.method == "POST" and "uploadId=" in request.path


def read_object(store, key):
    with store.open(key) as file:
        return file.read()


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(200, "InternalError"),
        (200, {}, b"<CompleteMultipartUploadResult/>"),
        (200, {}, b"   "),
    ],
    ids=["error", "no-etag", "truncated"],
)
def test_unconfirmed_multipart_upload_is_an_outage(store, proxy, response):
    proxy.intercept = lambda request: response if is_completion(request) else None
    with pytest.raises(OutageError):
        store.put("file", io.BytesIO(MULTIPART_CONTENT))
    assert not store.has_objects()


def test_put_response_without_etag_is_an_outage(store, proxy):
    proxy.intercept = lambda request: (200, {}, b"")
    with pytest.raises(OutageError, match="did not confirm"):
        store.put("file", io.BytesIO(b"content"))


def test_multipart_upload_retries_each_post(store, proxy):
    creation_failures = [TRANSIENT_RESPONSES["500"]]
    completion_failures = [make_error_response(200, "InternalError"), TRANSIENT_RESPONSES["503"]]

    def fail_posts(request):
        failures = completion_failures if is_completion(request) else creation_failures
        return failures.pop() if request.method == "POST" and failures else None

    proxy.intercept = fail_posts
    store.put("file", io.BytesIO(MULTIPART_CONTENT))
    assert read_object(store, "file") == MULTIPART_CONTENT
    assert creation_failures == completion_failures == []


@pytest.mark.parametrize("status", TRANSIENT_RESPONSES)
def test_transient_failure_is_retried_and_then_an_outage(store, proxy, status):
    proxy.requests.clear()
    response = TRANSIENT_RESPONSES[status]
    proxy.intercept = lambda request: response if len(proxy.requests) % 3 else None
    store.put("file", io.BytesIO(b"content"))
    assert read_object(store, "file") == b"content"
    assert [request.method for request in proxy.requests] == ["PUT"] * 3 + ["GET"] * 3
    proxy.intercept = lambda request: response
    with pytest.raises(OutageError, match=f"status {status}.*Retry the request"):
        store.put("file", io.BytesIO(b"content"))


@pytest.mark.parametrize(
    ("status", "error_code", "remedy"),
    [(403, "AccessDenied", "permissions"), (507, "XMinioStorageFull", "Check its free space")],
)
def test_permanent_failure_is_not_retried(store, proxy, status, error_code, remedy):
    proxy.requests.clear()
    proxy.intercept = lambda request: make_error_response(status, error_code)
    with pytest.raises(StorageError, match=f"{error_code}.*{remedy}") as exception_info:
        store.put("file", io.BytesIO(b"content"))
    assert not isinstance(exception_info.value, OutageError)
    assert len(proxy.requests) == 1


def test_object_that_contains_an_error_document_is_read(store):
    _, _, content = TRANSIENT_RESPONSES["500"]
    store.put("file", io.BytesIO(content))
    assert read_object(store, "file") == content


@pytest.fixture
def subject_name():
    return "IP:127.0.0.1"


@pytest.fixture
def certificate_path(tmp_path, subject_name):
    """A self-signed certificate for `subject_name`, beside `key.pem`."""
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests"
    options += f" -addext subjectAltName={subject_name} -keyout key.pem -out certificate.pem"
    subprocess.run([find_executable("openssl"), *options.split()], cwd=tmp_path, check=True)
    return tmp_path / "certificate.pem"


@pytest.fixture
def tls_proxy(server, certificate_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, certificate_path.with_name("key.pem"))
    with run_proxy(server.port, context) as running_proxy:
        yield running_proxy


def test_untrusted_certificate_is_refused_with_its_cause(make_store, tls_proxy):
    with pytest.raises(StorageError, match=r"self.signed.*AWS_CA_BUNDLE") as exception_info:
        make_store(s3_endpoint=tls_proxy.url).ensure_exists()
    assert not isinstance(exception_info.value, OutageError)
    assert tls_proxy.requests == []


@pytest.mark.parametrize("subject_name", ["DNS:other.invalid"])
def test_certificate_of_another_host_is_refused(
    make_store, tls_proxy, certificate_path, monkeypatch
):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate_path))
    with pytest.raises(StorageError, match="IP address mismatch"):
        make_store(s3_endpoint=tls_proxy.url).ensure_exists()


@pytest.mark.parametrize("ca_source", ["AWS_CA_BUNDLE", "SSL_CERT_FILE", "certifi"])
def test_ca_is_trusted_without_system_certificates(
    make_store, tls_proxy, certificate_path, monkeypatch, ca_source
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path.with_name("missing")))
    monkeypatch.setenv("SSL_CERT_DIR", str(certificate_path.with_name("missing")))
    if ca_source == "certifi":
        monkeypatch.setattr(certifi, "where", lambda: str(certificate_path))
    else:
        monkeypatch.setenv(ca_source, str(certificate_path))
    store = make_store(s3_endpoint=tls_proxy.url)
    store.ensure_exists()
    store.put("file", io.BytesIO(b"content"))
    assert read_object(store, "file") == b"content"


def test_missing_ca_bundle_is_named(make_store, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "missing.pem"))
    with pytest.raises(StorageError, match=r"missing\.pem: AWS_CA_BUNDLE cannot be loaded"):
        make_store()


def test_https_to_a_plain_port_names_tls(make_store, server):
    with pytest.raises(OutageError, match="TLS: "):
        make_store(s3_endpoint=f"https://127.0.0.1:{server.port}").ensure_exists()
