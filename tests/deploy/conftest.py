import pytest
from deploy.cluster import Namespace, run_control_plane
from deploy.images import build_image


@pytest.fixture(scope="session")
def image():
    return build_image("localhost/coteach3d")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    with Namespace(cluster).run_kubelet() as namespace:
        yield namespace
