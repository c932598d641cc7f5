"""How the command line describes frames, with no service."""

import json
import re
from typing import get_args

import numpy as np
import pytest
from typer.testing import CliRunner

from coteach3d.cli.main import app
from coteach3d.cli.output.frames import describe_frames
from coteach3d.cli.output.inspection import print_dataset_report
from coteach3d.cli.output.tables import print_boxes
from coteach3d.client.responses import DatasetReport, Detection
from coteach3d.core.geometry.rotations import make_axis_rotation
from coteach3d.core.io.scans.load import SUPPORTED_FORMATS
from coteach3d.core.schemas.choices import ScanFormat
from support.frames import BLANK_XYZ, LEVEL_XYZ, TILTED_MM_XYZ


def run_inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_format_choices_are_the_supported_formats():
    assert sorted(get_args(ScanFormat)) == sorted(SUPPORTED_FORMATS)


@pytest.mark.parametrize(("up", "tilt_axis"), [("z", 0), ("-y", 2), ("x", 1)])
def test_description_has_range_of_estimated_tilts(up, tilt_axis):
    level_frame = {"unit": "cm", "up": up, "estimated": ["up"]}
    poses = [make_axis_rotation(tilt_axis, np.radians(tilt)).tolist() for tilt in (27, -8)]
    frames = [level_frame | {"pose": pose, "estimated": ["up", "pose"]} for pose in poses]
    assert describe_frames([*frames, level_frame]) == [
        (f"cm; estimated: {up} up, tilt 8° to 27° in 2 of 3 scans", 3)
    ]


def test_output_accepts_responses_without_estimated(capsys):
    frame = {"unit": "mm", "up": "y"}
    detection = Detection.model_validate({"version": 1, "boxes": [], "warnings": []} | frame)
    assert (detection.estimated, "estimated" in detection.as_json()) == ([], False)
    print_boxes(detection)
    print_dataset_report(DatasetReport(ok=True, format="ply", scans=1, points=9, files=[frame]))
    assert capsys.readouterr().out.splitlines() == [
        "Version 1 finds 0 boxes (mm, y up).",
        "9 points (ply; mm, y up)",
    ]


def test_inspect_reports_estimated_frame_of_scan(tmp_path):
    np.save(scan_path := tmp_path / "tilted.npy", TILTED_MM_XYZ)
    summary_pattern = r"points \(npy; estimated: mm, z up, tilt (19|20|21)°\)\n"
    assert re.search(summary_pattern, run_inspect(scan_path).stdout)
    (file,) = json.loads(run_inspect(scan_path, "--json", "--unit", "mm").stdout)["files"]
    assert (file["estimated"], np.shape(file["pose"])) == (["up", "pose"], (3, 3))


def test_inspect_counts_scans_by_frame(tmp_path):
    for stem, options in {"a": {}, "b": {}, "c": {"unit": "m", "up": "z"}}.items():
        np.save(tmp_path / f"{stem}.npy", LEVEL_XYZ)
        (tmp_path / f"{stem}.json").write_text(json.dumps({"boxes": []} | options))
    lines = run_inspect(tmp_path).stdout.splitlines()
    assert lines[0].endswith("points in 3 scans (coteach3d)")
    assert lines[1:3] == ["  2 scans (estimated: m, z up)", "  1 scan (m, z up)"]


def test_inspect_warns_that_blank_scan_has_no_picture(tmp_path):
    np.save(scan_path := tmp_path / "blank.npy", BLANK_XYZ)
    result = run_inspect(scan_path, "--picture", image_path := tmp_path / "blank.png")
    assert (result.exit_code, image_path.exists()) == (0, False)
    assert "blank.png is not written" in result.stderr
