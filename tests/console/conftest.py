"""Fixtures that run Chromium against a service. A script error or cross-origin request fails."""

import shutil
from urllib.parse import urlsplit

import pytest
from console.page_object import ADMIN_KEY, DEFAULT_TIMEOUT_MS, DETECT_KEY, ConsolePage
from playwright.sync_api import expect, sync_playwright

from support.service import SHORT_INTERVAL_ENVIRONMENT, run_test_service

VIEWPORT_SIZE = {"width": 1280, "height": 720}


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium_path:
        pytest.skip("Chromium is not on PATH: apt-get install chromium")
    expect.set_options(timeout=DEFAULT_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture(scope="module")
def service_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def service(service_directory):
    """Run a service with a worker and API keys. Tests can rotate the key in `admin-keys`."""
    admin_keys_path = service_directory / "admin-keys"
    admin_keys_path.write_text(ADMIN_KEY)
    auth_environment = {
        "COTEACH3D_ADMIN_KEYS_FILE": str(admin_keys_path),
        "COTEACH3D_DETECT_KEYS": DETECT_KEY,
    }
    with run_test_service(
        service_directory, SHORT_INTERVAL_ENVIRONMENT | auth_environment
    ) as running_service:
        running_service.client.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        yield running_service


@pytest.fixture
def client(service):
    return service.client


@pytest.fixture
def console(browser, service):
    browser_errors = []
    request_urls = []

    def record_console_error(message):
        # Chromium also logs HTTP error responses, which the page is expected to handle.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            browser_errors.append(message.text)

    with browser.new_context(viewport=VIEWPORT_SIZE, base_url=service.url) as context:
        context.set_default_timeout(DEFAULT_TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", browser_errors.append)
        page.on("console", record_console_error)
        page.on("request", lambda request: request_urls.append(request.url.removeprefix("blob:")))
        yield ConsolePage(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_SIZE["width"]
    assert browser_errors == []
    assert {urlsplit(url).netloc for url in request_urls} == {urlsplit(service.url).netloc}
    assert [url for url in request_urls if ADMIN_KEY in url or DETECT_KEY in url] == []


@pytest.fixture
def admin_console(console):
    console.sign_in(ADMIN_KEY)
    expect(console.page.get_by_role("heading", name="Jobs", exact=True)).to_be_visible()
    return console
