"""Job pages, on a service without API keys or a worker. Tests update jobs in the registry."""

import signal
import subprocess

import pytest
from playwright.sync_api import Error, expect

from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from support.service import NO_WORKER_COMMAND, run_test_service

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(service_directory):
    with run_test_service(service_directory, command=NO_WORKER_COMMAND) as running_service:
        yield running_service


@pytest.fixture(scope="module")
def registry(service, service_directory):
    return Registry(Settings(data_dir=service_directory / "data"))


def test_console_without_keys_skips_sign_in_and_shows_empty_states(console):
    console.open_route()
    console.expect_text("No jobs yet")
    console.expect_active_version(1)
    console.get_link("Teach a class").click()
    console.expect_text("Drop a dataset here")
    for route, resource in (("jobs/none", "job"), ("versions/9", "version"), ("nowhere", "page")):
        console.open_route(route)
        console.expect_text(f"There is no such {resource}")


def test_content_security_policy_blocks_other_origins_and_html_strings(console, client):
    for path, media_type in (("/", "text/html"), ("/console/main.js", "text/javascript")):
        headers = client.http.get(path).headers
        assert headers["content-type"].startswith(media_type)
        assert headers["content-security-policy"].startswith("default-src 'none'")
        assert "unsafe" not in headers["content-security-policy"]
    for path in ("/console/none.js", "/console/common", "/console/%00", "/console/%2e%2e/app.py"):
        assert client.http.get(path).status_code == 404
    # Use a separate tab: the `console` fixture fails on the error that this violation logs.
    with console.page.context.new_page() as tab:
        tab.goto("/")
        with pytest.raises(Error, match="TrustedHTML"):
            tab.evaluate("document.body.innerHTML = '<b>'")
    console.open_route()


def test_job_page_streams_progress_curves_and_failure(console, client, registry):
    console.open_route()
    console.expect_text("No jobs yet")
    job = client.retire(["bed"])
    expect(console.get_row(job["id"][:8])).to_contain_text("Waiting for a worker")
    console.focus_with_keyboard(console.get_link("Retire classes"))

    def report_progress(step, total_loss):
        with registry.write_transaction() as db:
            job_row = jobs.get_job(db, job["id"])
            curve_point = {
                "step": step,
                "losses": {"total": total_loss, "vote": 0.5},
                "pseudo_labels": 2.25,
            }
            job_row.step = step
            job_row.steps = 100
            job_row.eta_seconds = 100 - step
            job_row.curve = [*job_row.curve, curve_point]

    with registry.write_transaction() as db:
        jobs.claim_job(db, Settings())
    report_progress(10, 9.5)
    console.expect_text("Step 10 of 100 · 1 min 30 s left")
    report_progress(20, 8.5)
    console.expect_text("Step 20 of 100")
    console.page.keyboard.press("Enter")  # the link still has focus after the updates
    console.expect_text("Pseudo labels a scan")
    report_progress(60, 4.25)
    loss_chart = console.page.get_by_role("img", name="Total loss: from 9.5 to 4.25")
    loss_chart.hover(position={"x": 45, "y": 40})
    expect(console.page.locator("figcaption").first).to_have_text("Total lossstep 109.5")

    with registry.write_transaction() as db:
        jobs.fail_job(jobs.get_job(db, job["id"]), "<b>the disk</b> is full")
    expect(console.alert).to_contain_text("<b>the disk</b> is full")
    expect(console.get_button("Cancel job")).to_have_count(0)


def test_job_cancellation_requires_confirmation(console, client):
    job = client.retire(["bed"])
    console.open_route(f"jobs/{job['id']}")
    console.activate_with_keyboard(console.get_button("Cancel job"))
    expect(console.get_button("Keep it")).to_be_focused()
    console.page.keyboard.press("Escape")
    expect(console.get_button("Cancel job")).to_be_focused()
    assert client.get_job(job["id"])["status"] == "queued"
    console.get_button("Cancel job").click()
    console.click_dialog_button("Cancel the job")
    console.expect_text("The job was cancelled")
    assert client.get_job(job["id"])["status"] == "cancelled"


def test_job_list_paginates_and_filters_by_status(console, client):
    queued_ids = [client.retire(["bed"])["id"][:8] for _ in range(23)][::-1]
    id_cells = console.page.locator("tbody td:last-child")
    console.open_route()
    console.get_link("Queued").click()
    expect(id_cells).to_have_text(queued_ids[:20])
    console.get_button("Older").click()
    expect(id_cells).to_have_text(queued_ids[20:])
    expect(console.get_button("Older")).to_be_disabled()
    console.get_button("Newer").click()
    expect(id_cells).to_have_text(queued_ids[:20])
    console.get_link("Succeeded").click()
    console.expect_text("No succeeded jobs")


def test_console_reports_outage_and_reconnects(console, client, service, service_directory):
    """Must run last in this module, because it stops the module-scoped service."""
    console.open_route()
    console.expect_active_version(1)
    service.process.send_signal(signal.SIGTERM)
    console.expect_text("No connection to the service")
    console.get_link("Failed").click()
    expect(console.alert).to_contain_text("the service cannot be reached")
    service.process.wait(60)
    with subprocess.Popen([*service.process.args], cwd=service_directory) as restarted_process:
        try:
            console.expect_text("the disk</b> is full")
            console.expect_active_version(1)
        finally:
            restarted_process.terminate()
