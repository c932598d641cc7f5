"""What managed clouds need: IAM roles, the endpoint's region, a memory limit and the GPU driver."""

import json
import re

import pytest
import yaml
from deploy.cluster import CHART_DIRECTORY, make_chart_values
from deploy.compose import EXTERNAL_S3_FILE, Checkout
from deploy.programs import REPOSITORY, CommandError, run_command

from coteach3d.core.settings import Settings

ROLES = ("api", "worker", "migration")
SERVER_URLS = {key: make_chart_values()["credentials"][key] for key in ("databaseUrl", "brokerUrl")}
ROLE_ANNOTATIONS = {"eks.amazonaws.com/role-arn": "arn:aws:iam::000000000000:role/coteach3d"}
DOCKERFILE_TEXT = (REPOSITORY / "deploy/docker/Dockerfile").read_text()


def render_chart(**values):
    """Return the chart's objects by kind and name."""
    command = ("helm", "template", "coteach3d", CHART_DIRECTORY, "--values=-")
    output = run_command(*command, input=json.dumps(make_chart_values(**values)))
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(output)}


def get_pod_template(objects, role):
    kind = "Job" if role == "migration" else "Deployment"
    return objects[kind, f"coteach3d-{role}"]["spec"]["template"]


def assert_no_keys_or_region(environment, monkeypatch):
    for variable_name, value in environment.items():
        monkeypatch.setenv(variable_name, value)
    settings = Settings()
    assert settings.s3_endpoint
    assert (settings.s3_access_key, settings.s3_secret_key, settings.s3_region) == (None,) * 3


@pytest.mark.slow
def test_chart_installs_with_service_accounts_and_no_keys(namespace, monkeypatch):
    namespace.deploy_chart(
        make_chart_values(credentials=SERVER_URLS, serviceAccountAnnotations=ROLE_ANNOTATIONS)
    )
    for role in ROLES:
        launch = namespace.get_latest_launch(role)
        assert launch.pod["spec"]["serviceAccountName"] == f"coteach3d-{role}"
        assert_no_keys_or_region(launch.environment, monkeypatch)
    namespace.run_helm("uninstall", "coteach3d")
    assert set(namespace.list_resources("serviceaccounts")) == {"default"}


@pytest.mark.slow
def test_chart_requires_no_s3_keys_in_existing_secret():
    objects = render_chart(credentials={"existingSecret": "servers"})
    for role in ROLES:
        [container] = get_pod_template(objects, role)["spec"]["containers"]
        references = (item.get("valueFrom", {}).get("secretKeyRef") for item in container["env"])
        assert {item["key"]: item["optional"] for item in references if item} == {
            **dict.fromkeys(SERVER_URLS, False),
            **dict.fromkeys(("s3AccessKey", "s3SecretKey", "s3SessionToken"), True),
        }
        assert "COTEACH3D_S3_REGION" not in [item["name"] for item in container["env"]]


@pytest.mark.slow
def test_chart_gives_each_role_an_annotated_service_account():
    objects = render_chart(credentials=SERVER_URLS, serviceAccountAnnotations=ROLE_ANNOTATIONS)
    changed_objects = render_chart(credentials=SERVER_URLS, serviceAccountAnnotations={"a": "b"})
    for role in ROLES:
        pod_template = get_pod_template(objects, role)
        service_account = objects["ServiceAccount", pod_template["spec"]["serviceAccountName"]]
        annotations = service_account["metadata"]["annotations"]
        assert ROLE_ANNOTATIONS.items() <= annotations.items()
        assert ("helm.sh/hook" in annotations) == (role == "migration")
        assert pod_template != get_pod_template(changed_objects, role)  # so pods are replaced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"credentials": SERVER_URLS | {"s3SecretKey": "hidden"}}, "or neither"),
        ({"credentials": SERVER_URLS | {"s3SessionToken": "hidden"}}, "s3SessionToken needs"),
        ({"credentials": {"existingSecret": "a", "s3AccessKey": "hidden"}}, "existingSecret"),
        ({"serviceAccountName": "a", "serviceAccountAnnotations": {"a": "b"}}, "annotate"),
    ],
)
def test_chart_rejects_conflicting_credentials(values, expected_message):
    with pytest.raises(CommandError, match=expected_message) as error_info:
        render_chart(**values)
    assert "hidden" not in str(error_info.value)


@pytest.mark.slow
@pytest.mark.parametrize("gpu_count", [0, 1])
def test_chart_limits_api_memory(gpu_count):
    pod_template = get_pod_template(render_chart(api={"gpus": gpu_count}), "api")
    assert pod_template["spec"]["containers"][0]["resources"]["limits"]["memory"] == "8Gi"


@pytest.mark.slow
def test_compose_uses_external_store_without_keys(tmp_path, monkeypatch):
    checkout = Checkout(tmp_path)
    checkout.generate_env_file()
    documented_lines = re.findall(r"(?m)^#   (\w+=.+\n)", (tmp_path / EXTERNAL_S3_FILE).read_text())
    checkout.env_file.write_text(checkout.env_file.read_text() + "".join(documented_lines))
    services = checkout.resolve_services("--profile=gpu")
    assert "s3" not in services
    environments = [service["environment"] for service in services.values() if "build" in service]
    assert len(environments) == 5
    for environment in environments:
        assert environment["COTEACH3D_S3_ENDPOINT"] == "https://s3.eu-west-1.amazonaws.com"
        assert not environment["COTEACH3D_S3_PUBLIC_ENDPOINT"]
        assert_no_keys_or_region(environment, monkeypatch)
    with pytest.raises(CommandError, match="COTEACH3D_S3_BUCKET"):
        checkout.resolve_services(COTEACH3D_S3_BUCKET="")


def test_cuda_image_finds_the_driver_and_requests_no_gpu_itself():
    cuda_stage, *later_stages = DOCKERFILE_TEXT.partition("AS cuda\n")[2].split("\nFROM ")
    instructions = re.findall(
        r"(?m)^ENV .+", f"{cuda_stage}\n{later_stages[-1]}".replace("\\\n", "")
    )
    environment = dict(re.findall(r"(\w+)=(\S+)", " ".join(instructions)))
    assert "/usr/local/nvidia/lib64" in environment["LD_LIBRARY_PATH"].split(":")
    assert "/usr/local/nvidia/bin" in environment["PATH"].split(":")
    assert "compute" in environment["NVIDIA_DRIVER_CAPABILITIES"].split(",")
    assert "NVIDIA_VISIBLE_DEVICES" not in environment  # it would expose GPUs of other pods


def test_driver_version_is_stated_for_the_pinned_torch():
    """Another torch release may be built for another CUDA version, and need a newer driver."""
    [torch_version] = re.findall(r"(?m)^torch==(\S+)", (REPOSITORY / "constraints.txt").read_text())
    statement = re.search(rf"torch {torch_version} .* (driver \d+ or later)", DOCKERFILE_TEXT)
    assert statement
    for file_name in (".env.example", "deploy/helm/values.yaml"):
        assert statement[1] in (REPOSITORY / file_name).read_text()
