import sys
import uuid

import fsspec
import pytest

from tests.cluster.servers import ray_cluster, s3_server


@pytest.fixture(scope="module")
def servers():
    with (
        s3_server() as (proxy, environment),
        ray_cluster(environment) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield proxy, cluster
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()


@pytest.fixture
def proxy(servers):
    servers[0].requests.clear()
    yield servers[0]
    servers[0].fault = lambda method, path: None


@pytest.fixture
def cluster(servers):
    return servers[1]


@pytest.fixture
def s3(proxy):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"
