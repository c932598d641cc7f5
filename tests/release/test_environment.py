"""Tests of the behaviour on a host that lacks the pinned Python, a server or a decoder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans.load import DEFAULT_SCAN_OPTIONS, load_scan
from support.files import RANDOM_POINTS, make_e57_bytes, make_pcd_bytes

REPOSITORY = Path(__file__).parents[2]
PYTHON_VERSION = (REPOSITORY / ".python-version").read_text().strip()


def test_image_uses_the_pinned_python():
    dockerfile_text = (REPOSITORY / "deploy/docker/Dockerfile").read_text()
    assert re.findall(r"BASE=python:([\d.]+)-", dockerfile_text) == [PYTHON_VERSION]


def test_make_explains_how_to_install_missing_python(tmp_path):
    for file_name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / file_name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    environment = {"PATH": os.environ["PATH"]}  # without the variables of a calling make
    result = subprocess.run(
        ["make", "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode
    assert "python3.99 was not found" in result.stderr
    assert "uv python install 3.99" in result.stderr


@pytest.mark.parametrize(("ci_value", "expected_outcome"), [("", "1 skipped"), ("true", "1 error")])
def test_missing_server_skips_except_under_ci(tmp_path, ci_value, expected_outcome):
    tests_directory = tmp_path / "tests"  # a checkout without .tools
    shutil.copytree(REPOSITORY / "tests/support", tests_directory / "support")
    shutil.copy(REPOSITORY / "tests/conftest.py", tests_directory)
    (tests_directory / "test_server.py").write_text(
        "def test_server(redis):\n    redis.check_ready()\n"
    )
    environment = os.environ | {"CI": ci_value, "PATH": str(tmp_path), "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-ra", tests_directory]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert expected_outcome in result.stdout
    assert "redis-server is not installed" in result.stdout
    assert bool(result.returncode) == bool(ci_value)


def test_missing_decoder_error_names_package(monkeypatch):
    files_by_package = {
        "pye57": ("scan.e57", make_e57_bytes((RANDOM_POINTS, [1.0, 0, 0, 0], [0.0, 0, 0]))),
        "python-neo-lzf": ("scan.pcd", make_pcd_bytes(RANDOM_POINTS, "binary_compressed")),
    }
    uncompressed_pcd = make_pcd_bytes(RANDOM_POINTS)
    for module_name in ("pye57", "lzf"):
        monkeypatch.setitem(sys.modules, module_name, None)
    for package, (file_name, content) in files_by_package.items():
        with pytest.raises(
            BadInputError, match=rf"{file_name}: .* {package}, .* Python 3.12 to 3.14"
        ):
            load_scan(content, DEFAULT_SCAN_OPTIONS, file_name)
    assert len(load_scan(uncompressed_pcd, DEFAULT_SCAN_OPTIONS, "scan.pcd").xyz) == len(
        RANDOM_POINTS
    )
