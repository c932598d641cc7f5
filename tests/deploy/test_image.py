"""Tests of the standalone CPU image, which stores its registry in /data."""

import pytest
from deploy.images import create_empty_volumes, is_url_ok

from coteach3d.cli.local_service import find_free_port
from coteach3d.client import Client
from support.service import SMALL_BATCH_SETTINGS

pytestmark = pytest.mark.slow

ADMIN_KEY = "a-key-for-this-test-alone"


@pytest.mark.parametrize("user", [None, "20002:0"], ids=["default_user", "arbitrary_user"])
def test_image_detects_and_trains_as_non_root_without_compiling(
    image, tmp_path, bedroom_scan, train_dataset, user
):
    port = find_free_port()
    volumes = create_empty_volumes(tmp_path, ["/tmp"])
    environment = {
        "COTEACH3D_HOST": "127.0.0.1",
        "COTEACH3D_PORT": port,
        "COTEACH3D_ADMIN_KEYS": ADMIN_KEY,
    }
    url = f"http://127.0.0.1:{port}"
    with (
        image.create_container(tmp_path / "container", environment, volumes, user) as container,
        Client(url, ADMIN_KEY) as client,
    ):
        container.start()
        container.wait_until(is_url_ok, f"{url}/readyz")
        assert container.get_entrypoint_process().uids().real == (20002 if user else 10001)
        assert "bed" in [box.label for box in client.detect(bedroom_scan).boxes]
        job = client.learn(train_dataset, ["plant"], steps=2, settings=SMALL_BATCH_SETTINGS)
        assert job.wait().version == 2

        prebuilt_kernels = container.execute_command(
            "find", "/opt/coteach3d/kernels", "-name", "*.nbc"
        ).split()
        assert len(list(volumes["/tmp"].rglob("*.nbc"))) == len(prebuilt_kernels) > 0
        assert not container.execute_command(
            "find", "/opt", "/usr", "-writable", "-not", "-type", "l"
        )
        assert container.stop(30) == 0


def test_image_exits_without_admin_key(image, tmp_path):
    assert "COTEACH3D_HOST=0.0.0.0" in image.config["Env"]
    with image.create_container(tmp_path / "container") as container:
        container.start()
        assert container.process.wait(120) == 1
        assert "COTEACH3D_ADMIN_KEYS" in container.log_path.read_text()


def test_worker_probe_requires_recent_heartbeat(image, tmp_path):
    volumes = create_empty_volumes(tmp_path, ["/data"])
    with image.create_container(tmp_path / "container", volumes=volumes) as container:
        assert not container.is_command_successful("worker-is-alive")
        container.execute_command("touch", "/data/worker-alive")
        assert container.is_command_successful("worker-is-alive")
        container.execute_command("touch", "--date=61 seconds ago", "/data/worker-alive")
        assert not container.is_command_successful("worker-is-alive")
