import re

from deploy.programs import REPOSITORY

from coteach3d.core.settings import ENV_PREFIX, Settings


def test_deployment_variables_match_settings_fields():
    """A misspelt environment variable would be silently ignored."""
    file_paths = [path for path in (REPOSITORY / "deploy").rglob("*") if path.is_file()]
    file_paths += [
        REPOSITORY / file_name
        for file_name in ("docker-compose.yml", ".env.example", "docs/guides/deployment.md")
    ]
    variable_names = {
        variable_name
        for path in file_paths
        for variable_name in re.findall(rf"{ENV_PREFIX}(\w+)", path.read_text())
    }
    assert "DATABASE_URL" in variable_names
    assert {variable_name.lower() for variable_name in variable_names} <= set(Settings.model_fields)
