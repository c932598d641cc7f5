"""End-to-end tests that share a registry. Each test depends on the state of the previous test."""

import hashlib
import json
import re

import pytest
from console.page_object import JOB_TIMEOUT_MS
from playwright.sync_api import expect

from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES
from coteach3d.core.training.config import MIN_DEFAULT_STEPS
from support.files import make_zip_bytes

pytestmark = pytest.mark.slow

MARKUP_CLASS_NAMES = ["<img src=x onerror=alert(1)>", "__proto__", "\"'&amp; \u202e" + "w" * 80]


def test_console_trains_compares_and_rolls_back_with_keyboard_only(admin_console, client):
    page = admin_console.page
    admin_console.activate_with_keyboard(admin_console.get_link("Teach a class"))
    admin_console.activate_with_keyboard(admin_console.get_button("Sample: plants"))
    admin_console.expect_text("The dataset can be used")
    expect(page.get_by_role("checkbox", name="plant")).to_be_checked()
    expect(admin_console.get_region("Labels on a scan").locator(".box-label").first).to_have_text(
        "plant"
    )
    assert client.list_jobs() == []
    admin_console.focus_with_keyboard(page.get_by_label("Steps"))
    page.keyboard.type(f"{MIN_DEFAULT_STEPS}\n")

    admin_console.expect_text(
        re.compile(rf"Step \d+ of {MIN_DEFAULT_STEPS} · .* left"), JOB_TIMEOUT_MS
    )
    expect(page.get_by_role("img", name="Total loss")).to_be_visible()
    admin_console.expect_text("Version 2 went live", JOB_TIMEOUT_MS)
    admin_console.expect_active_version(2)

    admin_console.activate_with_keyboard(admin_console.get_link("Open version 2"))
    admin_console.expect_text("Passed the gate")
    class_results = client.list_models()["versions"][1]["metrics"]["gate"]["classes"]
    expect(admin_console.get_row("plant")).to_contain_text(
        f"Learnt{class_results['plant']['candidate']['ap25']:.1f}"
    )
    candidate_ap = class_results["bed"]["candidate"]["ap25"]
    parent_ap = class_results["bed"]["before"]["1"]["ap25"]
    expect(admin_console.get_row("bed")).to_contain_text(f"Held{candidate_ap:.1f}{parent_ap:.1f}")

    admin_console.activate_with_keyboard(admin_console.get_link("Compare with v1"))
    admin_console.activate_with_keyboard(admin_console.get_button("Take a sample"))
    expect(admin_console.get_region("Found by v2")).to_contain_text("plant")
    expect(admin_console.get_region("Found by v1")).not_to_contain_text("plant")
    expect(page.get_by_role("application")).to_have_count(2)

    admin_console.activate_with_keyboard(admin_console.get_link("Versions"))
    admin_console.activate_with_keyboard(admin_console.get_button("Roll back to v1"))
    expect(admin_console.dialog).to_contain_text("It stops finding plant")
    assert client.list_models()["active"] == 2
    with page.expect_request("**/rollback") as request_info:
        page.keyboard.type("a drill\n")
    assert request_info.value.post_data_json == {"reason": "a drill", "expected_active": 2}
    admin_console.expect_active_version(1)
    assert client.list_models()["active"] == 1
    history = admin_console.get_region("What was live when").get_by_role("listitem")
    expect(history).to_contain_text(["version 2: a drill", "passed the gate", "starter"])
    expect(admin_console.get_button("Nothing to roll back to")).to_be_disabled()


def test_console_renders_markup_in_names_as_text(admin_console, client):
    page = admin_console.page
    dataset_files = {}
    for index, sample in enumerate(simulate_scans(9, 2, STARTER_CLASSES, ["piano"])):
        piano_boxes = [box.model_dump() for box in sample.boxes if box.label == "piano"]
        # A class that occurs in a single scan cannot be evaluated, so the gate must fail.
        boxes = [
            box | {"label": MARKUP_CLASS_NAMES[index and 1 + index % 2]} for box in piano_boxes
        ]
        dataset_files[f"<u>{index}.npy"] = encode_npy(sample.scan.xyz)
        dataset_files[f"<u>{index}.json"] = json.dumps({"boxes": boxes})

    def expect_names_rendered_as_text():
        for class_name in MARKUP_CLASS_NAMES:
            expect(page.locator("main, dialog").last).to_contain_text(class_name)
        expect(page.locator("main img, dialog img, u")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    admin_console.open_route("teach")
    admin_console.select_file("Choose a dataset", "<u>.zip", make_zip_bytes(dataset_files))
    expect_names_rendered_as_text()
    expect(page.locator(".viewport .caption")).to_contain_text("<u>")
    page.get_by_label("Steps").fill("2")
    admin_console.get_button("Start the job").click()
    admin_console.expect_text("Version 3 was kept inactive", JOB_TIMEOUT_MS)
    assert sorted(client.list_jobs()[0]["classes"]) == sorted(MARKUP_CLASS_NAMES)
    expect_names_rendered_as_text()
    admin_console.open_route("jobs")
    expect(admin_console.get_row("Kept inactive")).to_be_visible()
    expect_names_rendered_as_text()
    admin_console.get_link("v3").click()
    admin_console.expect_text("Failed the gate")
    expect_names_rendered_as_text()
    admin_console.get_button("Activate").click()
    expect(admin_console.dialog).to_contain_text("This version failed the gate")
    expect_names_rendered_as_text()


def test_activation_fails_if_active_version_changed_during_dialog(admin_console, client):
    admin_console.open_route("versions/3")
    admin_console.get_button("Activate").click()
    client.activate(2, expected_active=1)
    admin_console.expect_active_version(2)
    admin_console.click_dialog_button("Activate")
    expect(admin_console.alert).to_contain_text("version 2 is active, not 1")
    assert client.list_models()["active"] == 2
    admin_console.click_dialog_button("Cancel")
    admin_console.get_button("Activate").click()
    expect(admin_console.dialog).to_contain_text("from version 2 to version 3")
    admin_console.click_dialog_button("Activate")
    admin_console.expect_active_version(3)


def test_retire_dialog_removes_classes(admin_console, client):
    admin_console.open_route("versions/3")
    admin_console.get_button("Retire classes").click()
    admin_console.click_dialog_button("Retire")
    expect(admin_console.alert).to_contain_text("select at least one class")
    for class_name in MARKUP_CLASS_NAMES:
        admin_console.dialog.get_by_role("checkbox", name=class_name).check()
    admin_console.click_dialog_button("Retire")
    admin_console.expect_text("Version 4 went live", JOB_TIMEOUT_MS)
    assert client.list_models()["versions"][-1]["classes"] == STARTER_CLASSES


def test_versions_page_exports_imports_evaluates_and_deletes(admin_console, client):
    admin_console.open_route("versions/2")
    file_name, content = admin_console.download_file(admin_console.get_button("Export"))
    assert hashlib.sha256(content).hexdigest() == client.list_models()["versions"][1]["sha256"]
    admin_console.get_button("Import").click()
    admin_console.select_file("Exported file", file_name, content[:-10])
    admin_console.click_dialog_button("Import")
    expect(admin_console.alert).to_contain_text(file_name)
    admin_console.select_file("Exported file", file_name, content)
    admin_console.click_dialog_button("Import")
    expect(admin_console.get_region("Version 5")).to_contain_text("Inactive")

    admin_console.get_button("Evaluate").click()
    admin_console.select_file(
        "Labelled dataset", "test_set.zip", client.http.get("/samples/dataset").content
    )
    admin_console.click_dialog_button("Evaluate")
    expect(admin_console.get_region("Scores")).to_be_visible(timeout=JOB_TIMEOUT_MS)
    class_metrics = client.list_jobs()[0]["metrics"]["classes"]["plant"]
    expect(admin_console.get_row("plant")).to_contain_text(
        f"{class_metrics['ap25']:.1f}{class_metrics['ap50']:.1f}"
    )

    admin_console.open_route("versions/3")  # the rollback target
    admin_console.get_button("Delete").click()
    admin_console.click_dialog_button("Delete")
    expect(admin_console.alert).to_contain_text("roll")
    admin_console.open_route("versions/5")
    expect(admin_console.get_region("Version 5")).to_be_visible()
    admin_console.get_button("Delete").click()
    admin_console.click_dialog_button("Delete")
    expect(admin_console.get_region("Lineage").get_by_role("link")).to_have_count(4)
    assert [version["version"] for version in client.list_models()["versions"]] == [1, 2, 3, 4]


def test_lineage_and_history_paginate(admin_console, client):
    admin_console.open_route("versions")
    model_bytes = client.http.get("/models/1/export").content
    active_version = client.list_models()["active"]
    for _ in range(8):
        import_response = client.http.post("/models/import", files={"file": model_bytes})
        imported_version = import_response.json()["version"]
        active_version = client.activate(imported_version, expected_active=active_version)
    lineage = admin_console.get_region("Lineage")
    history = admin_console.get_region("What was live when")
    expected_labels = [f"v{version_number}" for version_number in (*range(13, 5, -1), 4, 3)]
    expect(lineage.locator("strong")).to_have_text(expected_labels)
    lineage.get_by_role("button", name="Older").click()
    expect(lineage.locator("strong")).to_have_text(["v2", "v1"])
    lineage.get_by_role("link").first.click()
    expect(admin_console.get_region("Version 2")).to_be_visible()
    admin_console.page.go_back()
    expect(admin_console.get_region("Version 13")).to_be_visible()
    history.get_by_role("button", name="Older").click()
    expect(history.locator("strong")).to_have_text(["v7", "v6", "v4", "v3", "v2", "v1"])
    expect(history).not_to_contain_text("until now")
