"""COTEACH3D_* environment variables that name no setting."""

import pytest

from coteach3d.cli.processes import load_settings
from coteach3d.core.errors import BadInputError


@pytest.mark.parametrize(
    ("variable_name", "nearest_name"),
    [
        ("COTEACH3D_DATABSE_URL", "COTEACH3D_DATABASE_URL"),
        ("COTEACH3D_ADMIN_KEY", "COTEACH3D_ADMIN_KEYS"),
        ("COTEACH3D_PORTT", "COTEACH3D_PORT"),
        ("coteach3d_devise", "COTEACH3D_DEVICE"),
    ],
)
def test_unknown_variable_error_has_the_nearest_name_and_no_value(
    monkeypatch, variable_name, nearest_name
):
    monkeypatch.setenv(variable_name, "a-secret-value")
    with pytest.raises(BadInputError) as error_info:
        load_settings()
    assert error_info.value.cause.endswith(f"{variable_name}; the nearest name is {nearest_name}")
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("variable_name", "value"),
    [
        ("COTEACH3D_URL", "http://127.0.0.1:8000"),
        ("COTEACH3D_KEY", "a-key"),
        ("COTEACH3D_TEST_DATA", "scans"),
        ("COTEACH3D_SERVICE_HOST", "127.0.0.1"),
        ("COTEACH3D_PORT_8000_TCP_ADDR", "127.0.0.1"),
        ("COTEACH3D_API_PORT", "tcp://127.0.0.1:8000"),
        ("COTEACH3D_API_PORT_8000_TCP_PROTO", "tcp"),
        ("COTEACH3D_API_SERVICE_PORT_HTTP", "8000"),
        ("COTEACH3D_EMPTY", ""),
    ],
)
def test_exempt_variable_changes_no_setting(monkeypatch, variable_name, value):
    expected = load_settings()
    monkeypatch.setenv(variable_name, value)
    assert load_settings() == expected
