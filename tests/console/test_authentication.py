import pytest
from console.page_object import ADMIN_KEY, DETECT_KEY
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_sign_in_rejects_invalid_key_and_preserves_route(console):
    console.sign_in("not-a-key-of-this-service", "versions")
    expect(console.alert).to_contain_text("does not know that key")
    console.page.keyboard.type(f" {ADMIN_KEY} \n")
    expect(console.get_region("Version 1")).to_be_visible()
    console.expect_active_version(1)  # verifies that the event stream is authenticated


def test_api_key_persists_across_reload_until_sign_out(admin_console):
    admin_console.page.reload()
    admin_console.expect_text("No jobs yet")
    assert admin_console.page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    admin_console.get_button("Sign out").click()
    expect(admin_console.page.get_by_label("API key")).to_be_focused()
    assert admin_console.page.evaluate("sessionStorage.length") == 0


def test_detect_key_opens_only_detection_page(console):
    console.sign_in(DETECT_KEY)
    console.get_button("Take a sample").click()
    expect(console.get_region("Found by v1")).to_be_visible()
    console.get_link("Versions").click()
    console.expect_text("This page needs an admin key")
    console.get_button("Use another key").click()
    console.page.get_by_label("API key").fill(ADMIN_KEY)
    console.get_button("Sign in").click()
    expect(console.get_region("Version 1")).to_be_visible()
    console.open_route("try")
    console.expect_text("Drop a scan here")  # signing out discarded the previous scan


def test_key_rotation_signs_out_open_page(admin_console, service_directory):
    """Must run last in this module, because it replaces the admin key."""
    admin_console.expect_active_version(1)
    (service_directory / "admin-keys").write_text("the-key-that-replaces-it")
    expect(admin_console.alert).to_contain_text("does not know that key")
    admin_console.sign_in("the-key-that-replaces-it")
    admin_console.expect_text("No jobs yet")
