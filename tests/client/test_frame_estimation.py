"""Estimated frames in the client, the in-process detector and the `detect` command."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from coteach3d.cli.main import app
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.local import Detector
from support.frames import (
    BLANK_XYZ,
    DEPTH_INTRINSICS,
    LEVEL_XYZ,
    QUATERNION,
    TILTED_MM_XYZ,
    WORLD_FROM_SCAN,
    assert_box_fits_tilted_bed,
    make_depth_png,
)

TILT_PATTERN = r"tilt (19|20|21)°"


@pytest.fixture(scope="module")
def detector():
    return Detector()


@pytest.fixture
def run_detect(client, monkeypatch, tmp_path):
    """Return a function that runs `coteach3d detect` beside a directory `scans`."""
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for stem, xyz in {"blank": BLANK_XYZ, "level": LEVEL_XYZ, "tilted": TILTED_MM_XYZ}.items():
        np.save(f"scans/{stem}.npy", xyz)

    def invoke_command(*arguments, exit_code=0):
        result = CliRunner().invoke(app, ["detect", *arguments])
        assert result.exit_code == exit_code, result.output
        return result

    return invoke_command


@pytest.mark.parametrize(
    "pose",
    [
        np.array(QUATERNION),
        [1, 2, 3, *QUATERNION],
        dict(zip("wzyx", QUATERNION[::-1], strict=True)),
        ",".join(map(str, QUATERNION)),
    ],
    ids=["array", "with translation", "mapping", "text"],
)
def test_client_and_detector_accept_quaternion(client, detector, pose):
    for detect_scan in (client.detect, detector.detect):
        detection = detect_scan(TILTED_MM_XYZ, pose=pose)
        assert (detection.unit, detection.estimated) == ("mm", ["unit", "up"])
        np.testing.assert_allclose(detection.pose, WORLD_FROM_SCAN, atol=1e-9)
        bed = next(box for box in detection.boxes if box.label == "bed")
        assert_box_fits_tilted_bed(bed.center, bed.size, bed.rotation)


def test_client_and_detector_report_estimates_and_blank_scan(client, detector):
    for detect_scan in (client.detect, detector.detect):
        assert detect_scan(TILTED_MM_XYZ, up="auto").estimated == ["unit", "up", "pose"]
        detection = detect_scan(BLANK_XYZ)
        assert (detection.boxes, len(detection.warnings)) == ([], 1)


def test_detect_prints_declared_and_estimated_values(run_detect):
    result = run_detect("scans/tilted.npy")
    assert re.search(rf"\(estimated: mm, z up, {TILT_PATTERN}\)\.\n", result.stdout)
    assert "--json has their rotations" in result.stderr
    result = run_detect("scans/level.npy", "--unit", "m", "--up", "auto")
    assert "(m; estimated: z up).\n" in result.stdout
    assert "rotations" not in result.stderr
    result = run_detect("scans/tilted.npy", "--pose", json.dumps(QUATERNION))
    assert "(with a pose; estimated: mm, z up).\n" in result.stdout


def test_detect_writes_each_scan_of_directory_in_its_frame(run_detect):
    result = run_detect("scans", "--labels", "labels", "--picture", "pictures")
    assert re.search(r"scans/level\.npy +1 +estimated: m, z up +\d bed", result.stdout)
    assert re.search(rf"tilted\.npy +1 +estimated: mm, z up, {TILT_PATTERN} ", result.stdout)
    assert "scans/blank.npy: a blank scan gets no picture" in result.stderr
    image_names = {path.name for path in Path("pictures").iterdir()}
    assert image_names == {"level-boxes.png", "tilted-boxes.png"}
    with open_dataset(Path("labels")) as members:
        level_sample, tilted_sample = read_dataset(members)
    assert (level_sample.frame.unit, level_sample.frame.pose) == ("m", None)
    assert (tilted_sample.frame.unit, tilted_sample.frame.estimated) == ("mm", ())
    np.testing.assert_allclose(tilted_sample.frame.pose, WORLD_FROM_SCAN, atol=0.02)
    bed = next(box for box in tilted_sample.boxes if box.label == "bed")
    assert_box_fits_tilted_bed(bed.center, bed.size, bed.rotation)


def test_detect_writes_nothing_for_blank_scan(run_detect):
    result = run_detect("scans/blank.npy", "--labels", "labels", "--picture", "blank.png")
    assert "finds 0 boxes" in result.stdout
    assert "no finite points" in result.stderr
    assert not re.search("Wrote|--min-score", result.stderr)
    assert [path.name for path in Path().iterdir()] == ["scans"]


def test_detect_names_flag_for_ambiguous_scan_and_continues(run_detect):
    Path("scans/a.png").write_bytes(make_depth_png(10_000))
    Path("scans/b.png").write_bytes(make_depth_png(1000))
    result = run_detect("scans", "--intrinsics", DEPTH_INTRINSICS, exit_code=1)
    assert re.search(r"error: scans/a\.png: .* Set --depth-scale to", result.stderr)
    assert re.search(r"scans/b\.png +1 +m; estimated: -y up", result.stdout)
