import json
import re
import tomllib
from pathlib import Path

from coteach3d.core.training.config import TrainingConfig

REPOSITORY = Path(__file__).parents[2]


def test_wheel_includes_every_package():
    pyproject = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    setuptools_config = pyproject["tool"]["setuptools"]
    source_packages = {
        ".".join(["coteach3d", *module.parent.relative_to(REPOSITORY).parts])
        for directory in setuptools_config["package-dir"].values()
        for module in (REPOSITORY / directory).rglob("*.py")
    }
    assert set(setuptools_config["packages"]) == source_packages


def test_documented_training_settings_match_defaults():
    match = re.search(
        r"```json(.*?)```", (REPOSITORY / "docs/reference/method.md").read_text(), re.DOTALL
    )
    assert json.loads(match[1]) == TrainingConfig().model_dump(mode="json")
