"""Without RAY_ADDRESS, a head that runs on this machine is used, and the cluster's size is said."""

import tempfile
from pathlib import Path

import pytest

from tests.cluster.servers import offline_ray, ray_cluster
from tests.support import free_port, run_python

pytestmark = pytest.mark.cluster
CONNECT = "from arrowfeed.engine.cluster import connect; print(len(connect().nodes()))"


def test_a_running_head_is_used(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with ray_cluster({}) as cluster:
        environment = dict(cluster.environment)
        address = environment.pop("RAY_ADDRESS")
        result = run_python("-c", CONNECT, env=environment)
    assert result.stdout.split()[-1] == "3"
    assert f"the Ray cluster at {address}, which has 3 nodes and 2 cores" in result.stderr


def test_the_address_of_a_dead_head_is_not_waited_for(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # A socket's path must be short.
        Path(folder, "ray").mkdir()
        Path(folder, "ray", "ray_current_cluster").write_text(f"127.0.0.1:{free_port()}")
        result = run_python("-c", CONNECT, env=offline_ray(folder))
    assert "does not answer" in result.stderr
    assert "a new Ray cluster on this machine, which has 1 node and" in result.stderr
