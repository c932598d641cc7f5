"""Authentication and authorisation with API keys."""

import http.client
import re

import httpx
import pytest

from support.service import run_test_service, wait_until

ADMIN_KEY = "admin-0123456789abcdef"
DETECT_KEY = "detect-0123456789abcdef"
ROTATED_KEY = "next-0123456789abcdef"
PUBLIC_PATHS = {"/", "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "detect"
    path.write_bytes(f"\ufeff# robots\r\n\r\n {DETECT_KEY} \r\n".encode())
    return path


@pytest.fixture(scope="module")
def service(service_directory, key_file):
    environment = {"COTEACH3D_ADMIN_KEYS": ADMIN_KEY, "COTEACH3D_DETECT_KEYS_FILE": str(key_file)}
    with run_test_service(service_directory, environment) as running_service:
        yield running_service


@pytest.fixture(scope="module")
def fetch_status_code(service):
    with httpx.Client(base_url=service.url, trust_env=False, timeout=60) as http_client:

        def send_request(method, path, api_key=None, **headers):
            headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
            return http_client.request(method, path, headers=headers).status_code

        yield send_request


def test_auth_requires_the_documented_role_for_each_operation(service, fetch_status_code):
    paths = httpx.get(f"{service.url}/openapi.json", trust_env=False).json()["paths"]
    assert len(paths) > 20
    for path_template, operations in paths.items():
        path = re.sub(r"\{.*?\}", "9", path_template)
        is_detect_path = path.startswith(
            ("/v2", "/detect", "/metrics", "/preview", "/samples/scan")
        )
        for method in operations:
            if path in PUBLIC_PATHS or path.startswith("/console/"):
                assert fetch_status_code(method, path) != 401
                continue
            assert (
                fetch_status_code(method, path),
                fetch_status_code(method, path, ROTATED_KEY),
            ) == (
                401,
                401,
            ), path
            assert (fetch_status_code(method, path, DETECT_KEY) == 403) != is_detect_path, path


@pytest.mark.parametrize("path", ["/console/../jobs", "/console/%2e%2e/jobs", "//jobs", "/jobs/"])
def test_auth_is_not_bypassed_by_unnormalised_paths(service, path):
    connection = http.client.HTTPConnection(service.url.removeprefix("http://"), timeout=60)
    connection.request("GET", path)
    assert connection.getresponse().status in (401, 404)
    connection.close()


def test_auth_rejects_before_reading_the_body(service):
    connection = http.client.HTTPConnection(service.url.removeprefix("http://"), timeout=60)
    headers = {"content-length": str(2**30), "content-type": "multipart/form-data; boundary=b"}
    connection.request("POST", "/classes", headers=headers)
    response = connection.getresponse()
    assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")
    connection.close()


def test_auth_accepts_any_host_with_a_key(fetch_status_code):
    assert fetch_status_code("GET", "/jobs", ADMIN_KEY, host="scans.example.com") == 200


def test_key_file_rotates_and_grants_nothing_when_invalid_or_empty(fetch_status_code, key_file):
    def is_key_accepted(api_key):
        return fetch_status_code("GET", "/metrics", api_key) == 200

    key_file.write_text(f"{DETECT_KEY}\n{ROTATED_KEY}\n")
    wait_until(
        lambda: (
            is_key_accepted(ROTATED_KEY)
            if is_key_accepted(DETECT_KEY)
            else pytest.fail("the old key was revoked too early")
        )
    )
    key_file.write_text(f"{ROTATED_KEY}\n")
    wait_until(
        lambda: (
            not is_key_accepted(DETECT_KEY)
            if is_key_accepted(ROTATED_KEY)
            else pytest.fail("the new key was revoked")
        )
    )
    key_file.write_text("short\n")
    log_paths = list(key_file.parents[1].glob("service*/service.log"))
    wait_until(lambda: any("reading the keys failed" in path.read_text() for path in log_paths))
    assert is_key_accepted(ROTATED_KEY) and not is_key_accepted("short")
    key_file.write_text("")
    wait_until(lambda: not is_key_accepted(ROTATED_KEY))
    assert (fetch_status_code("GET", "/metrics"), is_key_accepted(ADMIN_KEY)) == (401, True)
