"""Install the committed tree from a wheel or a Git URL, and serve from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.files import RANDOM_POINTS, encode_in_all_formats
from support.service import SMALL_BATCH_SETTINGS, run_test_service, wait_for_success

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]


def run_command(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def find_python(version):
    """Return the path of Python `version`. A pyenv shim needs PYENV_VERSION to select it."""
    if not shutil.which(f"python{version}"):
        pytest.skip(f"python{version} is not installed")
    command = [f"python{version}", "-c", "import sys; print(sys.executable)"]
    return run_command(*command, env=os.environ | {"PYENV_VERSION": version}).strip()


def build_wheel(directory):
    run_command("git", "clone", "--quiet", REPOSITORY, directory / "clone")
    run_command(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--wheel-dir",
        directory,
        directory / "clone",
    )
    return next(directory.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python_version", ["3.14", "3.15"])
def test_installed_package_detects_and_trains(tmp_path, request, python_version, source):
    python_path = find_python(python_version)
    package = build_wheel(tmp_path) if source == "wheel" else f"git+{REPOSITORY.as_uri()}"
    run_command(python_path, "-m", "venv", tmp_path / "venv")
    request.addfinalizer(lambda: shutil.rmtree(tmp_path / "venv"))  # it takes 6 GB
    pip_path, cli_path = (tmp_path / "venv" / "bin" / program for program in ("pip", "coteach3d"))
    # No dependency may need a compiler. The constraints are for 3.14; 3.15 takes the latest.
    pip_options = ["--only-binary", ":all:", "--no-compile"]
    if python_version == "3.14":
        pip_options += ["--constraint", REPOSITORY / "constraints.txt"]
    run_command(pip_path, "install", "--quiet", *pip_options, package)
    run_command(cli_path, "simulate", "bedrooms", "--scans", "1", "--show", "bed", cwd=tmp_path)
    run_command(cli_path, "simulate", "plants.zip", "--scans", "2", "--show", "plant", cwd=tmp_path)
    with run_test_service(tmp_path / "service", command=[str(cli_path)]) as service:
        client = service.client
        boxes = client.detect(tmp_path / "bedrooms" / "00000.npy")["boxes"]
        assert "bed" in [box["label"] for box in boxes]
        job = client.learn(
            tmp_path / "plants.zip", ["plant"], steps=2, settings=SMALL_BATCH_SETTINGS
        )
        assert wait_for_success(client, job)["version"] == 2

        errors_by_file = {}
        for file_name, content in encode_in_all_formats(RANDOM_POINTS[:60]).items():
            response = client.http.post("/detect", files={"file": (file_name, content)})
            if response.status_code != 200:
                errors_by_file[file_name] = (response.status_code, response.json()["cause"])
    assert errors_by_file.keys() == ({"packed.pcd", "s.e57"} if python_version == "3.15" else set())
    for status_code, cause in errors_by_file.values():
        assert status_code == 422
        assert "this is Python 3.15" in cause
