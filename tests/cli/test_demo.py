"""`coteach3d demo`, and the figure that it draws."""

import re
import subprocess

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from coteach3d.cli.commands import demo
from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.client import Box, Detection
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.visualization.plot import DEFAULT_COLOUR, HIGHLIGHT_COLOUR, draw_scan

MIN_POINT_PIXELS = 10_000
MIN_BOX_PIXELS = 200


def count_colour_pixels(panel, colour):
    return np.count_nonzero(np.abs(panel - to_rgb(colour)).max(axis=-1) < 0.02)


def count_grey_pixels(panel):
    return np.count_nonzero((np.ptp(panel, axis=-1) < 0.02) & (panel[..., 0] < 0.95))


def assert_figure_shows_scans(path):
    """Check the two scan panels. The crop excludes the bar chart, which has the same colours."""
    image = imread(path)[..., :3]
    parent_panel, candidate_panel = np.array_split(image[:, : int(0.7 * image.shape[1])], 2, axis=1)
    for panel in (parent_panel, candidate_panel):
        assert count_grey_pixels(panel) > MIN_POINT_PIXELS, "no points"
        assert count_colour_pixels(panel, DEFAULT_COLOUR) > MIN_BOX_PIXELS, "no old-class boxes"
    assert count_colour_pixels(parent_panel, HIGHLIGHT_COLOUR) == 0
    assert count_colour_pixels(candidate_panel, HIGHLIGHT_COLOUR) > MIN_BOX_PIXELS


def save_ground_truth_figure(path):
    """Draw the demo's figure from the labels of its sample scan, without training."""
    sample = next(simulate_scans(1, demo.SAMPLE_SEED, demo.CLASSES, [demo.NEW_CLASS]))
    boxes = [Box(**box.model_dump(), score=1) for box in sample.boxes]
    old_boxes = [box for box in boxes if box.label != demo.NEW_CLASS]
    detections = [
        Detection(version=1, boxes=old_boxes, warnings=[], unit="m", up="z"),
        Detection(version=2, boxes=boxes, warnings=[], unit="m", up="z"),
    ]
    ap_by_class = dict.fromkeys(demo.CLASSES, 90.0)
    demo._save_comparison_figure(path, sample.scan.xyz, detections, ap_by_class, ap_by_class)


@pytest.mark.slow
def test_demo_learns_class_and_rolls_back(tmp_path):
    command = [*CLI_COMMAND, "demo", "--picture", tmp_path / "demo.png"]
    output = subprocess.check_output(command, text=True)
    assert re.search(r"Version 2 finds.*plant", output)
    assert float(re.search(r"plant \(new\)\D+([\d.]+)", output)[1]) > 50
    assert "Version 1 is back" in output
    assert_figure_shows_scans(tmp_path / "demo.png")


def test_demo_figure_shows_points_and_boxes(tmp_path):
    save_ground_truth_figure(tmp_path / "demo.png")
    assert_figure_shows_scans(tmp_path / "demo.png")


@pytest.mark.parametrize(
    ("faulty_draw_scan", "expected_message"),
    [
        (lambda *arguments, **options: None, "no points"),
        (lambda axes, xyz, boxes, **options: draw_scan(axes, xyz, []), "no old-class boxes"),
    ],
    ids=["empty axes", "points only"],
)
def test_figure_check_fails_on_missing_content(
    tmp_path, monkeypatch, faulty_draw_scan, expected_message
):
    monkeypatch.setattr(demo, "draw_scan", faulty_draw_scan)
    save_ground_truth_figure(tmp_path / "demo.png")
    with pytest.raises(AssertionError, match=expected_message):
        assert_figure_shows_scans(tmp_path / "demo.png")
