"""Run the Compose services and the chart's pods in the image, against real servers."""

import secrets
from contextlib import ExitStack
from pathlib import PurePath
from urllib.parse import urlsplit

import psycopg
import pytest
from deploy.cluster import make_chart_values
from deploy.compose import Checkout
from deploy.images import create_empty_volumes, is_url_ok

from coteach3d.cli.local_service import find_free_port
from coteach3d.client import Client
from support.servers import MinioServer, Postgres, Redis, find_executable
from support.service import SMALL_BATCH_SETTINGS, wait_until

pytestmark = pytest.mark.slow


class Stack(ExitStack):
    """Containers on the host network. The API listens on a free loopback port."""

    def __init__(self, image, directory):
        super().__init__()
        self.image = image
        self.directory = directory
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def add_container(self, container_name, environment, mount_paths):
        overrides = {"COTEACH3D_HOST": "127.0.0.1", "COTEACH3D_PORT": self.port}
        volumes = create_empty_volumes(self.directory / container_name, mount_paths)
        container = self.image.create_container(
            self.directory / container_name / "container", environment | overrides, volumes
        )
        return self.enter_context(container), volumes

    def is_key_accepted(self, api_key, endpoint_path):
        return is_url_ok(
            f"{self.url}{endpoint_path}", headers={"Authorization": f"Bearer {api_key}"}
        )

    def assert_detects_and_trains(self, admin_key, detect_key, scan_path, train_dataset):
        with (
            Client(self.url, admin_key) as admin_client,
            Client(self.url, detect_key) as detect_client,
        ):
            assert "bed" in [box.label for box in detect_client.detect(scan_path).boxes]
            assert not self.is_key_accepted(detect_key, "/jobs")
            admin_client.learn(
                train_dataset, ["plant"], steps=2, settings=SMALL_BATCH_SETTINGS, promote="always"
            ).wait(600)
            wait_until(lambda: detect_client.detect(scan_path).version == 2)


def run_migration(container, arguments):
    container.start(arguments)
    assert container.process.wait(300) == 0, container.log_path.read_text()


class ComposedRedis(Redis):
    def __init__(self, service):
        super().__init__()
        self.service = service
        self.password = service["command"][-1]

    def build_command(self):
        program_name, *arguments = self.service["command"]
        return [
            find_executable(program_name),
            *arguments,
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
        ]


class ComposedMinio(MinioServer):
    def __init__(self, service):
        super().__init__()
        self.service = service
        self.popen_options = {"env": {"HOME": str(self.directory), **service["environment"]}}

    def build_command(self):
        arguments = [argument.removeprefix("/") for argument in self.service["command"]]
        return [find_executable("minio"), *arguments, "--address", f"127.0.0.1:{self.port}"]

    def check_ready(self):
        assert is_url_ok(f"http://127.0.0.1:{self.port}/minio/health/ready")


def create_database_owner(postgres, variables):
    """Create the role and database in `variables`, as the postgres image's entrypoint does."""
    user = variables["POSTGRES_USER"]
    password = variables["POSTGRES_PASSWORD"]
    with psycopg.connect(postgres.get_url("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
        connection.execute(f"CREATE DATABASE {user} OWNER {user}")


def test_compose_stack_detects_trains_and_stops_cleanly(
    image, tmp_path, bedroom_scan, train_dataset
):
    checkout = Checkout(tmp_path / "clone")
    generated_secrets = checkout.generate_env_file()
    services = checkout.resolve_services()
    with Stack(image, tmp_path) as stack:
        postgres = stack.enter_context(Postgres())
        create_database_owner(postgres, services["postgres"]["environment"])
        redis = stack.enter_context(ComposedRedis(services["redis"]))
        s3_server = stack.enter_context(ComposedMinio(services["s3"]))
        ports_by_address = {
            "postgres:5432": postgres.port,
            "redis:6379": redis.port,
            "s3:9000": s3_server.port,
            "127.0.0.1:9000": s3_server.port,
        }

        def rewrite_url_to_loopback(value):
            if "://" not in value:
                return value
            address = urlsplit(value).netloc.rpartition("@")[2]
            return value.replace(address, f"127.0.0.1:{ports_by_address[address]}")

        def add_service(service_name):
            service = services[service_name]
            environment = {
                variable_name: rewrite_url_to_loopback(value)
                for variable_name, value in service["environment"].items()
            }
            mount_paths = [volume["target"] for volume in service["volumes"]]
            return stack.add_container(service_name, environment, mount_paths)[0]

        run_migration(add_service("migrate"), services["migrate"]["command"])
        containers = {service_name: add_service(service_name) for service_name in ("api", "worker")}
        for service_name, container in containers.items():
            _, *health_command = services[service_name]["healthcheck"]["test"]
            assert not container.is_command_successful(*health_command)
            container.start(services[service_name]["command"])
            container.wait_until(container.is_command_successful, *health_command)

        api_keys = (
            generated_secrets["COTEACH3D_ADMIN_KEYS"],
            generated_secrets["COTEACH3D_DETECT_KEYS"],
        )
        stack.assert_detects_and_trains(*api_keys, bedroom_scan, train_dataset)
        for service_name, container in containers.items():
            assert (
                container.stop(int(services[service_name]["stop_grace_period"].removesuffix("s")))
                == 0
            )
            assert not any(
                secret in container.log_path.read_text() for secret in generated_secrets.values()
            )


def write_secret_volume(entries, directory):
    """Write a Secret as the kubelet does: as symlinks through `..data`, replaced atomically."""
    data_directory = directory / f"..{secrets.token_hex(4)}"
    data_directory.mkdir()
    for file_name, text in entries.items():
        (data_directory / file_name).write_text(text)
        if not (directory / file_name).is_symlink():
            (directory / file_name).symlink_to(PurePath("..data", file_name))
    (directory / "..next").symlink_to(data_directory.name)
    (directory / "..next").replace(directory / "..data")


def run_probe(stack, container, probe):
    if "exec" in probe:
        return container.is_command_successful(*probe["exec"]["command"])
    # The kubelet sends no key, and names the pod's address as the host.
    return is_url_ok(stack.url + probe["httpGet"]["path"], headers={"Host": "pod.invalid:8000"})


def test_chart_pods_serve_and_reload_rotated_keys(
    image, namespace, tmp_path, bedroom_scan, train_dataset
):
    old_key, new_key, detect_key = (secrets.token_hex(16) for _ in range(3))
    with Stack(image, tmp_path) as stack:
        postgres, redis, s3_server = (
            stack.enter_context(server_type()) for server_type in (Postgres, Redis, MinioServer)
        )
        s3_settings = s3_server.make_isolated_settings()
        values = make_chart_values(
            s3={"endpoint": s3_settings["s3_endpoint"]},
            credentials={
                "databaseUrl": postgres.make_isolated_settings()["database_url"],
                "brokerUrl": redis.url,
                "s3AccessKey": s3_settings["s3_access_key"],
                "s3SecretKey": s3_settings["s3_secret_key"],
            },
            keys={"admin": [old_key]},
        )
        namespace.deploy_chart(values)
        specs_by_role = {
            role: namespace.get_latest_launch(role).container
            for role in ("migration", "api", "worker")
        }
        containers = {}
        volumes = {}
        for role, spec in specs_by_role.items():
            mount_paths = [mount["mountPath"] for mount in spec["volumeMounts"]]
            environment = namespace.get_latest_launch(role).environment
            containers[role], volumes[role] = stack.add_container(role, environment, mount_paths)
        [mount] = (
            mount for mount in specs_by_role["api"]["volumeMounts"] if mount["name"] == "keys"
        )
        assert "subPath" not in mount
        key_directory = volumes["api"][mount["mountPath"]]
        write_secret_volume(namespace.read_secret("coteach3d-keys"), key_directory)

        migration_container = containers.pop("migration")
        run_migration(migration_container, specs_by_role["migration"]["args"])
        probes = [
            (container, probe)
            for role, container in containers.items()
            for field, probe in specs_by_role[role].items()
            if field.endswith("Probe")
        ]
        assert len(probes) == 5
        assert not any(run_probe(stack, *probe) for probe in probes)
        for role, container in containers.items():
            container.start(specs_by_role[role]["args"])
        for container, probe in probes:
            container.wait_until(run_probe, stack, container, probe)
        assert stack.is_key_accepted(old_key, "/jobs")

        namespace.deploy_chart(values | {"keys": {"admin": [new_key], "detect": [detect_key]}})
        run_migration(migration_container, specs_by_role["migration"]["args"])
        write_secret_volume(namespace.read_secret("coteach3d-keys"), key_directory)
        wait_until(
            lambda: (
                stack.is_key_accepted(new_key, "/jobs")
                and not stack.is_key_accepted(old_key, "/jobs")
            )
        )
        stack.assert_detects_and_trains(new_key, detect_key, bedroom_scan, train_dataset)

        # During a server outage, Kubernetes must neither restart a pod nor stop routing to it.
        for server in (postgres, redis, s3_server):
            server.stop()
        heartbeat_file = volumes["worker"]["/data"] / "worker-alive"
        for _ in range(2):
            heartbeat_file.unlink()
            wait_until(heartbeat_file.exists, 60)
        assert all(run_probe(stack, *probe) for probe in probes)

        api_pod = namespace.get_latest_launch("api").pod
        grace_seconds = api_pod["spec"]["terminationGracePeriodSeconds"]
        containers["api"].execute_command(
            *specs_by_role["api"]["lifecycle"]["preStop"]["exec"]["command"]
        )
        for container in containers.values():
            assert container.stop(grace_seconds) == 0, container.log_path.read_text()
