"""Tests of docker-compose.yml, as resolved by `docker-compose config`."""

import re
import stat

import pytest
from deploy.compose import Checkout
from deploy.programs import REPOSITORY, CommandError

pytestmark = pytest.mark.slow

REQUIRED_SECRETS = ["COTEACH3D_ADMIN_KEYS", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "S3_SECRET_KEY"]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "clone")


def test_make_env_generates_random_private_secrets_once(checkout, tmp_path):
    generated_secrets = checkout.generate_env_file()
    other_secrets = Checkout(tmp_path / "other").generate_env_file()
    assert set(generated_secrets) == {*REQUIRED_SECRETS, "COTEACH3D_DETECT_KEYS"}
    assert all(re.fullmatch("[0-9a-f]{48}", value) for value in generated_secrets.values())
    assert len({*generated_secrets.values(), *other_secrets.values()}) == 2 * len(generated_secrets)
    assert stat.S_IMODE(checkout.env_file.stat().st_mode) == 0o600
    assert checkout.generate_env_file() == generated_secrets


def test_compose_rejects_missing_or_example_env_file(checkout):
    with pytest.raises(CommandError, match="run deploy/make-env"):
        checkout.resolve_services()
    with pytest.raises(CommandError, match="run deploy/make-env"):
        checkout.resolve_services("--env-file=.env.example")


@pytest.mark.parametrize("secret_name", REQUIRED_SECRETS)
def test_compose_error_names_missing_secret(checkout, secret_name):
    checkout.generate_env_file()
    with pytest.raises(CommandError, match=secret_name):
        checkout.resolve_services(**{secret_name: ""})


def test_compose_publishes_only_api_and_s3_on_loopback(checkout):
    checkout.generate_env_file()
    published_ports = {
        service_name: [(port["host_ip"], port["published"]) for port in service["ports"]]
        for service_name, service in checkout.resolve_services("--profile=gpu").items()
        if "ports" in service
    }
    assert published_ports == {
        "api": [("127.0.0.1", "8000")],
        "api-gpu": [("127.0.0.1", "8001")],
        "s3": [("127.0.0.1", "9000")],
    }


def test_public_s3_endpoint_uses_published_port(checkout):
    checkout.generate_env_file()
    variables = checkout.resolve_services(S3_PORT="9100")["api"]["environment"]
    assert variables["COTEACH3D_S3_PUBLIC_ENDPOINT"] == "http://127.0.0.1:9100"


def test_built_services_are_confined_and_depend_on_migration(checkout):
    checkout.generate_env_file()
    assert set(checkout.resolve_services()) == {
        "api",
        "worker",
        "migrate",
        "postgres",
        "redis",
        "s3",
    }
    built_services = {
        service_name: service
        for service_name, service in checkout.resolve_services("--profile=gpu").items()
        if "build" in service
    }
    assert len(built_services) == 5
    for service_name, service in built_services.items():
        assert (REPOSITORY / service["build"]["dockerfile"]).is_file()
        assert service["read_only"]
        assert service["cap_drop"] == ["ALL"]
        assert ("COTEACH3D_ADMIN_KEYS" in service["environment"]) == service_name.startswith("api")
        if service_name != "migrate":
            assert service["depends_on"]["migrate"]["condition"] == "service_completed_successfully"


def test_example_gpu_settings_route_all_jobs_to_gpu_workers(checkout):
    checkout.generate_env_file()
    uncommented_text = re.sub(r"(?m)^#(?=[A-Z])", "", checkout.env_file.read_text())
    checkout.env_file.write_text(uncommented_text.replace("TRAINING_GPUS=1", "TRAINING_GPUS=2"))
    services = checkout.resolve_services()
    assert services["worker"]["deploy"]["replicas"] == 0
    assert services["worker-gpu"]["environment"]["COTEACH3D_TRAINING_PROCESSES"] == "2"
    for service_name, gpu_count in {"api-gpu": 1, "worker-gpu": 2}.items():
        [device_reservation] = services[service_name]["deploy"]["resources"]["reservations"][
            "devices"
        ]
        assert device_reservation == {
            "driver": "nvidia",
            "count": gpu_count,
            "capabilities": ["gpu"],
        }
        assert services[service_name]["build"]["args"] == {"DEVICE": "cuda"}
        assert services[service_name]["environment"]["COTEACH3D_DEVICE"] == "cuda"
