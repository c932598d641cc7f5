"""Estimated and ambiguous frames, blank scans and meshes on the detection and training pages."""

import json
import re

import pytest
from playwright.sync_api import expect

from coteach3d.core.io.archives import write_files
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.io.scans.load import encode_npy
from support.files import CRATE_BOX, make_crate_files, make_zip_bytes
from support.frames import (
    BLANK_XYZ,
    DEPTH_INTRINSICS,
    LEVEL_XYZ,
    TILTED_MM_XYZ,
    assert_box_fits_tilted_bed,
    make_depth_png,
)
from support.meshes import BOX_TRIANGLES, BOX_VERTICES, encode_binary_stl, encode_glb, encode_obj
from support.service import NO_WORKER_COMMAND, run_test_service

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(service_directory):
    with run_test_service(service_directory, command=NO_WORKER_COMMAND) as running_service:
        yield running_service


@pytest.fixture
def detection_console(console):
    console.open_route("try")
    console.expect_text("Drop a scan here")
    return console


def read_saved_labels(console, directory, scan_name, scan_bytes):
    """Click "Save JSON", and read the file and the scan as a dataset."""
    label_file = console.download_file(console.get_button("Save JSON"))
    with open_dataset(write_files(directory, [label_file, (scan_name, scan_bytes)])) as members:
        (sample,) = read_dataset(members)
    return sample


def test_page_shows_and_saves_estimated_frame(detection_console, tmp_path):
    page = detection_console.page
    expect(page.locator("[name=unit] :checked, [name=up] :checked")).to_have_text(["Auto"] * 2)
    scan_bytes = encode_npy(TILTED_MM_XYZ)
    detection_console.select_file("Choose a scan", "tilted.npy", scan_bytes)
    tilt_pattern = re.compile(r"^(19|20|21)° \(estimated\)$")
    frame_values = page.get_by_role("definition")
    expect(frame_values).to_have_text(["mm (estimated)", "z (estimated)", tilt_pattern])
    sample = read_saved_labels(detection_console, tmp_path, "tilted.npy", scan_bytes)
    assert (sample.frame.unit, sample.frame.estimated) == ("mm", ())
    bed = next(box for box in sample.boxes if box.label == "bed")
    assert_box_fits_tilted_bed(bed.center, bed.size, bed.rotation)
    page.get_by_label("Unit").select_option("mm")
    expect(frame_values).to_have_text(["mm", "z (estimated)", tilt_pattern])


def test_ambiguous_frame_focuses_its_field(detection_console, tmp_path):
    page = detection_console.page
    page.get_by_text("More about the file").click()
    page.get_by_label("Depth image's intrinsics").fill(DEPTH_INTRINSICS)
    page.get_by_text("More about the file").click()
    scan_bytes = make_depth_png(10_000)
    detection_console.select_file("Choose a scan", "depth.png", scan_bytes)
    expect(detection_console.alert).to_contain_text("Set “Depth scale” to")
    expect(page.get_by_label("Depth scale")).to_be_focused()
    expect(page.locator("[aria-invalid]")).to_have_attribute("name", "depth_scale")
    page.keyboard.type("10000\n")
    expect(page.get_by_role("definition")).to_have_text(["m", "-y (estimated)"])
    expect(page.locator("[aria-invalid], [role=alert]")).to_have_count(0)
    sample = read_saved_labels(detection_console, tmp_path, "depth.png", scan_bytes)
    assert sample.scan.xyz[:, 2].max() == pytest.approx(4)


def test_blank_scan_shows_warning_instead_of_previous_scan(detection_console):
    viewport = detection_console.page.get_by_role("application")
    detection_console.select_file("Choose a scan", "level.npy", encode_npy(LEVEL_XYZ))
    expect(viewport).to_be_visible()
    detection_console.select_file("Choose a scan", "blank.npy", encode_npy(BLANK_XYZ))
    detection_console.expect_text("the scan has no finite points")
    detection_console.expect_text("The scan is blank")
    expect(viewport).to_be_hidden()
    expect(detection_console.alert).to_have_count(0)


def test_file_picker_accepts_meshes(detection_console):
    assert detection_console.page.get_by_label("Choose a scan").get_attribute("accept") is None
    detection_console.page.get_by_label("Unit").select_option("m")
    detection_console.page.get_by_label("Up axis").select_option("z")
    for file_name, content in {
        "box.obj": encode_obj(BOX_VERTICES, BOX_TRIANGLES),
        "box.glb": encode_glb(),
        "box.stl": encode_binary_stl(BOX_VERTICES, BOX_TRIANGLES),
    }.items():
        detection_console.select_file("Choose a scan", file_name, content)
        expect(detection_console.page.locator(".file-name")).to_have_text(file_name)
        detection_console.expect_text("200,000 points")


def test_training_report_marks_field_of_ambiguous_frame(console):
    console.open_route("teach")
    files = {
        "depth.png": make_depth_png(10_000),
        "depth.json": json.dumps({"boxes": [], "intrinsics": DEPTH_INTRINSICS}).encode(),
    }
    console.select_file("Choose a dataset", "depth.zip", make_zip_bytes(files))
    expect(console.alert).to_contain_text("Set “Depth scale” to")
    expect(console.page.get_by_label("Depth scale")).to_be_visible()
    expect(console.page.locator("[aria-invalid]")).to_have_attribute("name", "depth_scale")


def test_training_page_submits_class_name_with_comma(console, client):
    console.open_route("teach")
    files = make_crate_files(a_json={"boxes": [CRATE_BOX | {"label": "crate, large"}]})
    console.select_file("Choose a dataset", "crates.zip", make_zip_bytes(files))
    expect(console.page.get_by_role("checkbox", name="crate, large")).to_be_checked()
    console.get_button("Start the job").click()
    console.expect_text("Waiting for a worker")
    assert "crate, large" in client.list_jobs()[0]["classes"]
