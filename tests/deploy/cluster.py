"""A real Kubernetes control plane on loopback, with one node and a simulated kubelet."""

import json
import math
import os
import secrets
import ssl
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from deploy.programs import REPOSITORY, run_command, run_in_background

from coteach3d.cli.local_service import find_free_port
from support.service import wait_until

CHART_DIRECTORY = REPOSITORY / "deploy" / "helm"
NODE_GPU_COUNT = 4
MERGE_PATCH_HEADERS = {"Content-Type": "application/merge-patch+json"}


def make_chart_values(**values):
    """Return minimal valid chart values. Each item of `values` replaces a top-level section."""
    return {
        "image": {"repository": "localhost/coteach3d"},
        "s3": {"endpoint": "http://127.0.0.1:9000"},
        "credentials": {
            "databaseUrl": "postgresql://user:hidden-1@127.0.0.1/registry",
            "brokerUrl": "redis://:hidden-2@127.0.0.1",
            "s3AccessKey": "hidden-3",
            "s3SecretKey": "hidden-4",
        },
        "keys": {"admin": ["hidden-admin-key-1"]},
    } | values


@dataclass
class PodLaunch:
    """A started pod and its resolved environment variables."""

    pod: dict
    environment: dict

    @property
    def container(self):
        [container] = self.pod["spec"]["containers"]
        return container


class Namespace:
    """A Kubernetes namespace that enforces the `restricted` Pod Security Standard."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.name = f"test-{secrets.token_hex(4)}"
        self.launches = []
        self.migration_fails = False
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": self.name, "labels": labels}}
        cluster.api.post("/api/v1/namespaces", json=namespace).raise_for_status()

    def get_resource_path(self, resource_type, group="api/v1"):
        return f"/{group}/namespaces/{self.name}/{resource_type}"

    def list_resources(self, resource_type, group="api/v1"):
        response = self.cluster.api.get(self.get_resource_path(resource_type, group))
        items = response.raise_for_status().json()["items"]
        return {item["metadata"]["name"]: item for item in items}

    def add_secret(self, secret_name, entries):
        secret = {"metadata": {"name": secret_name}, "stringData": entries}
        self.cluster.api.post(self.get_resource_path("secrets"), json=secret).raise_for_status()

    def read_secret(self, secret_name):
        data = self.list_resources("secrets")[secret_name]["data"]
        return {key: b64decode(value).decode() for key, value in data.items()}

    def run_helm(self, *arguments, **options):
        directory = self.cluster.directory
        environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}
        global_options = ["--kubeconfig", directory / "kubeconfig", "--namespace", self.name]
        return run_command("helm", *global_options, *arguments, env=environment, **options)

    def deploy_chart(self, values, *options, release="coteach3d"):
        """Install or upgrade `release` with `values`, and wait until every pod is ready."""
        command = [
            "upgrade",
            "--install",
            release,
            CHART_DIRECTORY,
            "--values=-",
            "--wait",
            "--timeout=3m",
        ]
        return self.run_helm(*command, *options, input=json.dumps(values))

    def get_latest_launch(self, role):
        return next(
            launch for launch in reversed(self.launches) if launch.container["name"] == role
        )

    def _resolve_variable(self, variable, container):
        source = variable.get("valueFrom", {})
        if entry := source.get("secretKeyRef"):
            entries = self.read_secret(entry["name"])
            return entries.get(entry["key"], "") if entry.get("optional") else entries[entry["key"]]
        if entry := source.get("resourceFieldRef"):
            bound_type, resource = entry["resource"].split(".")
            cores = container["resources"][bound_type][resource]
            return str(math.ceil(float(cores.replace("m", "e-3"))))
        return variable.get("value", "")

    def _start_pod(self, pod):
        """Record a launch of `pod` and return its status. Raise KeyError if a Secret is missing."""
        [container] = pod["spec"]["containers"]
        for volume in pod["spec"]["volumes"]:
            if "secret" in volume:
                self.read_secret(volume["secret"]["secretName"])
        environment = {
            variable["name"]: self._resolve_variable(variable, container)
            for variable in container["env"]
        }
        self.launches.append(PodLaunch(pod, environment))
        if pod["spec"]["restartPolicy"] == "Never":
            return {"phase": "Failed" if self.migration_fails else "Succeeded"}
        return {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}

    def _sync_pods(self):
        for pod_name, pod in self.list_resources("pods").items():
            pod_path = self.get_resource_path(f"pods/{pod_name}")
            if "deletionTimestamp" in pod["metadata"]:
                self.cluster.api.delete(pod_path, params={"gracePeriodSeconds": 0})
            elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
                with suppress(KeyError):
                    status_patch = {"status": self._start_pod(pod)}
                    self.cluster.api.patch(
                        f"{pod_path}/status", json=status_patch, headers=MERGE_PATCH_HEADERS
                    )

    @contextmanager
    def run_kubelet(self):
        stop_event = threading.Event()

        def run_sync_loop():
            while not stop_event.wait(0.1):
                self._sync_pods()

        with ThreadPoolExecutor(1) as executor:
            kubelet_future = executor.submit(run_sync_loop)
            try:
                yield self
            finally:
                stop_event.set()
                self._delete_pods()
            kubelet_future.result()

    def _delete_pods(self):
        self.cluster.api.delete(f"/api/v1/namespaces/{self.name}")  # blocks new pods
        self.cluster.api.delete(self.get_resource_path("pods"), params={"gracePeriodSeconds": 0})


@dataclass
class Cluster:
    directory: Path
    api: httpx.Client


def _write_credentials(directory, url, token):
    run_command(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key", "-out", "certificate"),
        cwd=directory,
    )
    (directory / "tokens").write_text(f"{token},test,test,system:masters\n")
    server = {"server": url, "certificate-authority": str(directory / "certificate")}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))


def _build_commands(directory, port):
    client_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    client_options = [
        f"--kubeconfig={directory}/kubeconfig",
        "--secure-port=0",
        "--leader-elect=false",
    ]
    return {
        "etcd": [
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={client_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",  # other reconcilers reject a loopback address
            f"--tls-cert-file={directory}/certificate",
            f"--tls-private-key-file={directory}/key",
            f"--token-auth-file={directory}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={directory}/key",
            f"--service-account-signing-key-file={directory}/key",
            "--disable-admission-plugins=TaintNodesByCondition",
        ],
        "kube-scheduler": client_options,
        "kube-controller-manager": [
            *client_options,
            "--controllers=deployment,replicaset,job,serviceaccount,garbagecollector,disruption",
        ],
    }


@contextmanager
def run_control_plane(directory):
    port = find_free_port()
    token = secrets.token_hex()
    url = f"https://127.0.0.1:{port}"
    _write_credentials(directory, url, token)
    api_client = httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=directory / "certificate"),
        timeout=60,
        trust_env=False,
    )

    def is_ready():
        with suppress(httpx.TransportError):
            return api_client.get("/readyz").is_success

    with api_client, ExitStack() as stack:
        for program, arguments in _build_commands(directory, port).items():
            stack.enter_context(
                run_in_background(directory / f"{program}.log", program, *arguments)
            )
            if program == "kube-apiserver":
                wait_until(is_ready)
        capacity = {"cpu": 64, "memory": "256Gi", "pods": 100, "nvidia.com/gpu": NODE_GPU_COUNT}
        node = {"metadata": {"name": "node"}, "status": {"capacity": capacity}}
        api_client.post("/api/v1/nodes", json=node).raise_for_status()
        yield Cluster(directory, api_client)
