"""The flags and the printed report of `coteach3d inspect`."""

import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from coteach3d.cli.main import app
from coteach3d.core.io.options import ReadingOptions


@pytest.mark.parametrize("flag_name", ReadingOptions.model_fields)
def test_reading_flag_has_same_help_in_every_command(flag_name):
    commands = typer.main.get_command(app).commands
    descriptions = [
        (parameter.help, parameter.show_default, parameter.metavar)
        for command_name in ("detect", "learn", "train", "evaluate", "inspect", "convert")
        for parameter in commands[command_name].params
        if parameter.name == flag_name
    ]
    assert descriptions == descriptions[:1] * 6 != []


def test_inspect_prints_statistics_and_escapes_problems(tmp_path):
    xyz = np.mgrid[0:4:41j, 0:3:31j, 0:1:11j].reshape(3, -1).T
    np.save(tmp_path / "room.npy", xyz)
    box = {"label": "[bold]crate", "center": [1, 1, 0.5], "size": [0.5, 0.3, 0.3], "yaw": 0}
    (tmp_path / "room.json").write_text(json.dumps({"boxes": [box]}))
    (tmp_path / "\x1b[2J.ply").write_text("ply")
    (tmp_path / "\x1b[2J.json").write_text(json.dumps({"boxes": []}))

    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])

    assert result.exit_code == 1
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[:3] == [
        "13,981 points (coteach3d; estimated: m, z up)",
        "from (0.000, 0.000, 0.000) to (4.000, 3.000, 1.000)",
        "extent 4.000 x 3.000 x 1.000",
    ]
    assert lines[-1] == "[bold]crate 1 1 0 45 (45 to 45) 0.50 x 0.30 x 0.30"
    assert r"error: \x1b[2J.ply" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
