"""The chart, installed into a real control plane. No container runs here: see test_stacks.py."""

import json
import tomllib

import pytest
import yaml
from deploy.cluster import CHART_DIRECTORY, MERGE_PATCH_HEADERS, NODE_GPU_COUNT, make_chart_values
from deploy.programs import REPOSITORY, CommandError, run_command

from support.service import wait_until

pytestmark = pytest.mark.slow

CREDENTIALS = make_chart_values()["credentials"]
ALL_GPU_VALUES = {"api": {"gpus": 1, "replicas": 2}, "worker": {"gpus": NODE_GPU_COUNT - 2}}
NEXT_IMAGE_VALUES = {
    "repository": "localhost/coteach3d",
    "cpuTag": "next-cpu",
    "cudaTag": "next-cuda",
}


def list_launched_roles(namespace):
    return [launch.container["name"] for launch in namespace.launches]


def list_running_image_tags(namespace):
    pods = (
        pod
        for pod in namespace.list_resources("pods").values()
        if pod["status"]["phase"] == "Running"
    )
    return sorted(pod["spec"]["containers"][0]["image"].split(":")[1] for pod in pods)


def test_chart_passes_lint_and_matches_project_version():
    values_json = json.dumps(make_chart_values())
    run_command("helm", "lint", "--strict", CHART_DIRECTORY, "-f", "/dev/stdin", input=values_json)
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["appVersion"] == project["version"]


def test_chart_migrates_first_and_uninstalls_cleanly(namespace):
    notes = namespace.deploy_chart(make_chart_values())
    assert list_launched_roles(namespace)[0] == "migration"
    assert sorted(list_launched_roles(namespace)[1:]) == ["api", "api", "worker"]
    for launch in namespace.launches:
        assert launch.environment["COTEACH3D_DATABASE_URL"] == CREDENTIALS["databaseUrl"]
        assert launch.environment["COTEACH3D_DEVICE"] == "cpu"
        assert launch.container["securityContext"]["readOnlyRootFilesystem"]
        assert not launch.pod["spec"]["enableServiceLinks"]
        assert "hidden" not in json.dumps(launch.pod) + notes
        has_keys = any("secret" in volume for volume in launch.pod["spec"]["volumes"])
        assert has_keys == (launch.container["name"] == "api")

    selector = namespace.list_resources("services")["coteach3d-api"]["spec"]["selector"].items()
    selected_launches = [
        launch
        for launch in namespace.launches
        if selector <= launch.pod["metadata"]["labels"].items()
    ]
    assert [launch.container["name"] for launch in selected_launches] == ["api", "api"]

    namespace.run_helm("uninstall", "coteach3d")
    wait_until(lambda: not namespace.list_resources("pods"))
    assert not namespace.list_resources("secrets")


def test_upgrade_and_rollback_complete_without_spare_gpu(namespace):
    namespace.deploy_chart(make_chart_values(**ALL_GPU_VALUES))
    worker_launch = namespace.get_latest_launch("worker")
    assert worker_launch.container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert worker_launch.environment["COTEACH3D_DEVICE"] == "cuda"
    assert worker_launch.environment["COTEACH3D_TRAINING_PROCESSES"] == "2"
    original_tags = list_running_image_tags(namespace)

    namespace.deploy_chart(make_chart_values(**ALL_GPU_VALUES, image=NEXT_IMAGE_VALUES))
    assert list_running_image_tags(namespace) == ["next-cuda"] * 3
    assert namespace.get_latest_launch("migration").container["image"].endswith("next-cpu")

    namespace.run_helm("rollback", "coteach3d", "--wait")
    assert list_running_image_tags(namespace) == original_tags


def test_default_rolling_update_stalls_without_spare_gpu(namespace):
    """The control for the test above."""
    namespace.deploy_chart(make_chart_values(**ALL_GPU_VALUES))
    patch = {
        "strategy": {"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}},
        "template": {"metadata": {"annotations": {"changed": "yes"}}},
    }
    deployment_path = namespace.get_resource_path("deployments/coteach3d-worker", "apis/apps/v1")
    namespace.cluster.api.patch(
        deployment_path, json={"spec": patch}, headers=MERGE_PATCH_HEADERS
    ).raise_for_status()
    wait_until(
        lambda: "Insufficient nvidia.com/gpu" in json.dumps(namespace.list_resources("pods"))
    )
    assert list_launched_roles(namespace).count("worker") == 1


def test_failed_migration_keeps_old_pods_and_is_retryable(namespace):
    namespace.deploy_chart(make_chart_values())
    original_tags = list_running_image_tags(namespace)
    namespace.migration_fails = True
    with pytest.raises(CommandError, match="pre-upgrade"):
        namespace.deploy_chart(make_chart_values(image=NEXT_IMAGE_VALUES))
    assert list_running_image_tags(namespace) == original_tags
    assert "coteach3d-migration" in namespace.list_resources("jobs", "apis/batch/v1")
    assert "coteach3d-migration" not in namespace.list_resources("secrets")

    namespace.migration_fails = False
    namespace.deploy_chart(make_chart_values(image=NEXT_IMAGE_VALUES))
    wait_until(lambda: list_running_image_tags(namespace) == ["next-cpu"] * 3)


def test_upgrade_restarts_pods_for_credentials_but_not_keys(namespace):
    namespace.deploy_chart(make_chart_values())
    keys_by_role = {"admin": ["a" * 16, "b" * 16], "detect": ["c" * 16]}
    namespace.deploy_chart(make_chart_values(keys=keys_by_role))
    assert list_launched_roles(namespace)[4:] == ["migration"]
    stored_keys = namespace.read_secret("coteach3d-keys")
    assert {role_name: text.splitlines() for role_name, text in stored_keys.items()} == keys_by_role

    namespace.deploy_chart(make_chart_values(credentials=CREDENTIALS | {"s3SecretKey": "new"}))
    for role in ("migration", "api", "worker"):
        assert namespace.get_latest_launch(role).environment["COTEACH3D_S3_SECRET_KEY"] == "new"


def test_chart_uses_and_preserves_existing_secrets(namespace):
    namespace.add_secret("servers", CREDENTIALS)
    namespace.add_secret("callers", {"admin": "a" * 16, "detect": ""})
    overrides = {
        "credentials": {"existingSecret": "servers"},
        "keys": {"existingSecret": "callers"},
    }
    namespace.deploy_chart(make_chart_values(**overrides))
    assert (
        namespace.get_latest_launch("api").environment["COTEACH3D_BROKER_URL"]
        == CREDENTIALS["brokerUrl"]
    )
    namespace.run_helm("uninstall", "coteach3d")
    assert set(namespace.list_resources("secrets")) == {"servers", "callers"}


def test_chart_propagates_values_to_resources(namespace):
    api_client = namespace.cluster.api
    service_account = {"metadata": {"name": "custom"}}
    api_client.post(
        namespace.get_resource_path("serviceaccounts"), json=service_account
    ).raise_for_status()
    runtime_class = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    api_client.post("/apis/node.k8s.io/v1/runtimeclasses", json=runtime_class).raise_for_status()
    namespace.add_secret("authority", {"ca.crt": "text"})
    toleration = {"key": "nvidia.com/gpu", "operator": "Exists"}
    values = make_chart_values(
        image={"repository": "localhost/coteach3d", "pullSecrets": ["pull"]},
        s3={"endpoint": "https://127.0.0.1", "sourceBuckets": ["one", "two"]},
        api={"replicas": None, "resources": {"limits": {"cpu": "3500m"}}, "env": {"A": "custom"}},
        worker={"gpus": 1, "tolerations": [toleration], "scratch": {"emptyDir": {"sizeLimit": 9}}},
        gpu={"runtimeClassName": "nvidia"},
        env={"A": "all", "B": 10_000_000, "C": 'a: "b"\n{{ c }}', "D": False},
        extraVolumes=[{"name": "authority", "secret": {"secretName": "authority"}}],
        extraVolumeMounts=[{"name": "authority", "mountPath": "/etc/authority"}],
        serviceAccountName="custom",
        ingress={"host": "scans.example", "className": "edge", "tlsSecret": "tls"},
    )
    namespace.deploy_chart(values, release="r" * 53)
    api_launch = namespace.get_latest_launch("api")
    worker_launch = namespace.get_latest_launch("worker")
    assert [api_launch.environment[variable_name] for variable_name in "ABCD"] == [
        "custom",
        "10000000",
        'a: "b"\n{{ c }}',
        "false",
    ]
    assert (
        api_launch.environment["OMP_NUM_THREADS"],
        worker_launch.environment["OMP_NUM_THREADS"],
    ) == ("4", "2")
    assert worker_launch.environment["COTEACH3D_S3_SOURCE_BUCKETS"] == "one,two"
    assert list_launched_roles(namespace).count("api") == 1
    assert "runtimeClassName" not in api_launch.pod["spec"]
    worker_pod_spec = worker_launch.pod["spec"]
    assert (worker_pod_spec["runtimeClassName"], worker_pod_spec["serviceAccountName"]) == (
        "nvidia",
        "custom",
    )
    assert worker_pod_spec["imagePullSecrets"] == [{"name": "pull"}]
    assert toleration in worker_pod_spec["tolerations"]
    assert {"name": "data", "emptyDir": {"sizeLimit": "9"}} in worker_pod_spec["volumes"]
    assert {"name": "authority", "mountPath": "/etc/authority"} in worker_launch.container[
        "volumeMounts"
    ]
    [ingress] = namespace.list_resources("ingresses", "apis/networking.k8s.io/v1").values()
    [ingress_path] = ingress["spec"]["rules"][0]["http"]["paths"]
    assert ingress_path["backend"]["service"]["name"] in namespace.list_resources("services")


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"image": {}}, "/image/repository"),
        ({"s3": {}}, "/s3/endpoint"),
        ({"s3": {"endpoint": "127.0.0.1:9000"}}, "/s3/endpoint"),
        ({"credentials": {}}, "credentials.existingSecret"),
        ({"credentials": CREDENTIALS | {"s3SecretKey": ""}}, "credentials.s3SecretKey"),
        ({"credentials": CREDENTIALS | {"existingSecret": "too"}}, "exactly one"),
        ({"credentials": CREDENTIALS | {"databaseUrl": "sqlite:///hidden"}}, "postgresql://"),
        ({"credentials": CREDENTIALS | {"brokerUrl": "hidden:6379"}}, "redis://"),
        ({"keys": {"detect": ["hidden-detect-key"]}}, "keys.admin"),
        ({"keys": {"admin": ["hidden"]}}, "16 or more"),
        ({"keys": {"admin": ["hidden-admin-key-1,hidden-admin-key-2"]}}, "comma"),
        ({"keys": {"existingSecret": "one", "detect": ["hidden-detect-key"]}}, "keys.detect"),
        ({"wroker": {}}, "wroker"),
        ({"api": {"replica": 3}}, "replica"),
        ({"api": {"gpus": 2}}, "/api/gpus"),
        ({"worker": {"gpus": 0.5}}, "/worker/gpus"),
        ({"worker": {"gpus": -1}}, "/worker/gpus"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}, "worker.gpus"),
        ({"migration": {"gpus": 1}}, "/migration/gpus"),
        # The API server rejects these.
        ({"worker": {"tolerations": [{"operater": "Exists"}]}}, "operater"),
        ({"api": {"resources": {"limits": {"memory": "2 gigs"}}}}, "quantities"),
    ],
)
def test_chart_rejects_invalid_values_without_leaking_secrets(namespace, values, expected_message):
    with pytest.raises(CommandError, match=expected_message) as error_info:
        namespace.deploy_chart(make_chart_values(**values))
    assert "hidden" not in str(error_info.value)
