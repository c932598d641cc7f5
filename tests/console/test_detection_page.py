import json

import numpy as np
import pytest
from playwright.sync_api import expect

from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.simulation.solids import make_rotation_matrix
from coteach3d.core.starter.build import STARTER_CLASSES
from support.frames import WORLD_FROM_SCAN
from support.service import wait_until

BEDROOM_XYZ = next(simulate_scans(1, 0, STARTER_CLASSES, ["bed"])).scan.xyz  # contains two beds
TILT_ROTATION = make_rotation_matrix(0.7, 0.4)
# Returns [mean x, mean y, count] of the class-coloured pixels (red >= blue + 30), or 0 if none.
MEASURE_COLOURED_PIXELS_JS = """canvas => {
    const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let sumX = 0;
    let sumY = 0;
    let pixelCount = 0;
    for (let index = 0; index < data.length / 4; index++) {
        if (data[4 * index] < data[4 * index + 2] + 30) continue;
        sumX += index % width;
        sumY += index / width;
        pixelCount++;
    }
    return pixelCount && [sumX / pixelCount, sumY / pixelCount, pixelCount];
}"""
# Colours are assigned on first use, so they otherwise depend on the order of near-equal scores.
ASSIGN_CLASS_COLOURS_JS = """async () => {
    const { getClassColour } = await import("/console/viewer/boxes.js");
    ["bed", "refrigerator", "night_stand", "bookshelf"].forEach(getClassColour);
}"""


@pytest.fixture
def detection_console(admin_console):
    admin_console.get_link("Try it").click()
    admin_console.expect_text("Drop a scan here")
    return admin_console


def get_box_labels(console):
    return console.page.locator(".viewport .box-label")


def test_score_threshold_matches_detect_min_score(detection_console, client, tmp_path):
    scan_path = tmp_path / "room.npy"
    np.save(scan_path, BEDROOM_XYZ)
    detection_console.select_file("Choose a scan", scan_path.name, scan_path.read_bytes())
    box_counts = set()
    for threshold in ("0.5", "0.05", "0.8"):
        response = client.detect(scan_path, min_score=threshold)
        detection_console.page.get_by_label("Score threshold").fill(threshold)
        expected_labels = [f"{box['label']} {box['score']:.2f}" for box in response["boxes"]]
        expect(get_box_labels(detection_console)).to_have_text(expected_labels[::-1])
        file_name, content = detection_console.download_file(
            detection_console.get_button("Save JSON")
        )
        assert (file_name, json.loads(content)) == ("room.json", response)
        box_counts.add(len(expected_labels))
    assert len(box_counts) > 1


@pytest.mark.slow
def test_viewer_responds_to_pointer_and_keyboard(detection_console):
    detection_console.get_button("Take a sample").click()
    viewport = detection_console.page.get_by_role("application")
    previous_frames = []

    def capture_frame():
        return viewport.locator("canvas").evaluate("canvas => canvas.toDataURL()")

    def wait_for_new_frame():
        previous_frames.append(
            wait_until(lambda: (frame := capture_frame()) not in previous_frames and frame, 30)
        )

    wait_until(lambda: viewport.locator("canvas").evaluate(MEASURE_COLOURED_PIXELS_JS), 60)
    wait_for_new_frame()
    detection_console.focus_with_keyboard(viewport)
    for key_name in ("ArrowLeft", "ArrowDown", "Shift+ArrowUp", "+"):
        detection_console.page.keyboard.press(key_name)
        wait_for_new_frame()
    viewport.drag_to(
        viewport, source_position={"x": 200, "y": 200}, target_position={"x": 300, "y": 220}
    )
    wait_for_new_frame()
    detection_console.page.mouse.wheel(0, 300)
    wait_for_new_frame()
    detection_console.page.get_by_label("Height").fill("0.3")
    wait_for_new_frame()
    detection_console.page.get_by_label("Height").fill("1")
    detection_console.get_button("Reset view").click()
    wait_until(lambda: capture_frame() == previous_frames[0], 30)


@pytest.mark.parametrize(
    ("xyz", "field_values"),
    [
        (BEDROOM_XYZ[:, [0, 2, 1]] * [1000, -1000, 1000], {"Unit": "mm", "Up axis": "-y"}),
        (BEDROOM_XYZ + np.array([500_000, 4_000_000, 90]), {}),
        (BEDROOM_XYZ @ TILT_ROTATION, {"Pose": json.dumps(TILT_ROTATION.tolist())}),
        (BEDROOM_XYZ @ WORLD_FROM_SCAN * 1000, {}),
    ],
    ids=["mm with y down", "far from the origin", "tilted", "estimated unit and tilt"],
)
@pytest.mark.slow
def test_box_contains_same_points_in_any_frame(detection_console, xyz, field_values):
    canvas = detection_console.page.locator(".viewport canvas")

    def measure_coloured_pixels(file_name, points):
        detection_console.page.evaluate(ASSIGN_CLASS_COLOURS_JS)
        detection_console.select_file("Choose a scan", file_name, encode_npy(points))
        detection_console.expect_text(file_name)
        expect(get_box_labels(detection_console).filter(has_text="bed")).to_have_count(2)
        detection_console.page.evaluate("new Promise(requestAnimationFrame)")
        return canvas.evaluate(MEASURE_COLOURED_PIXELS_JS)

    *expected_centroid, expected_pixel_count = measure_coloured_pixels("plain.npy", BEDROOM_XYZ)
    detection_console.page.reload()
    detection_console.page.get_by_text("More about the file").click()
    for label, value in field_values.items():
        control = detection_console.page.get_by_label(label)
        (control.fill if "Pose" in label else control.select_option)(value)
    *actual_centroid, actual_pixel_count = measure_coloured_pixels("other.npy", xyz)
    assert expected_pixel_count > 1000
    assert actual_pixel_count == pytest.approx(expected_pixel_count, rel=0.1)
    assert actual_centroid == pytest.approx(expected_centroid, abs=10)


@pytest.mark.slow
def test_viewer_downsamples_large_scan(detection_console):
    large_xyz = np.tile(BEDROOM_XYZ, (10, 1))[:200_000] + np.random.default_rng(0).normal(
        0, 0.003, (200_000, 3)
    )
    detection_console.select_file("Choose a scan", "large.npy", encode_npy(large_xyz))
    detection_console.expect_text("200,000 points, 150,000 drawn")
    # The second bed scores about 0.5, on either side of the default depending on the CPU.
    detection_console.page.get_by_label("Score threshold").fill("0.3")
    expect(get_box_labels(detection_console).filter(has_text="bed")).to_have_count(2)


@pytest.mark.slow
def test_detection_page_escapes_invalid_file_name_and_recovers(detection_console):
    file_name = "<img src=x onerror=alert(1)>.ply"
    detection_console.drop_file(file_name, b"not a scan")
    expect(detection_console.alert).to_contain_text(file_name)
    expect(detection_console.page.locator("main img")).to_have_count(0)
    detection_console.drop_file("<b>room.npy", encode_npy(BEDROOM_XYZ[::4].astype(np.float32)))
    detection_console.expect_text("<b>room.npy")
    expect(detection_console.alert).to_have_count(0)
    detection_console.page.get_by_label("Unit").select_option("m")
    detection_console.select_file("Choose a scan", "huge.npy", encode_npy(BEDROOM_XYZ * 1000))
    detection_console.expect_text("check `unit`")
