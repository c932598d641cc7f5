import pytest

from support.cluster import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres, redis, s3):
    """Yield a cluster with two API replicas and no workers."""
    settings = {"inbox_seconds": 0.3, "s3_source_buckets": "probe,missing", "lease_seconds": 60}
    with Cluster(tmp_path_factory.mktemp("cluster"), postgres, redis, s3, **settings) as cluster:
        cluster.add_replicas(2)
        yield cluster
