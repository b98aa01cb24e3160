"""A Ray head with two worker nodes, and an S3 server behind a proxy that can misbehave. All of it is on loopback."""

import http.client
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from tests.support import ROOT, free_port

SECRET = "a-secret-that-no-file-may-hold"
_RAY_TOKEN = secrets.token_hex()


class Proxy(ThreadingHTTPServer):
    """`requests` lists each method and path. `fault` gets the same, and gives a status, "drop", "cut" or None."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.port, self.requests, self.fault = port, [], lambda method, path: None

    def handle_error(self, *args):
        """Its clients are killed on purpose."""

    def shards(self, method, under=""):
        return [path for own, path in self.requests if own == method and under in path and path.endswith(".arrow")]


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if (fault := self.server.fault(self.command, self.path)) == "drop":
            self.close_connection = True
            return
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}[fault]
            status, data = fault, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = [("Content-Length", len(data))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.port)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            reply = upstream.getresponse()
            status, data, headers = reply.status, reply.read(), reply.getheaders()
            upstream.close()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection = True if fault == "cut" else self.close_connection

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *args):
        pass


@contextmanager
def s3_server():
    """Gives the proxy, and the environment that leads to it."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)).start()
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
        local = {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        try:
            yield proxy, {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}", **keys, **local}
        finally:
            proxy.shutdown()
            server.stop()


def offline_ray(home):
    """Even without usage statistics, Ray's head asks a cloud's metadata address, unless it finds this file."""
    from huggingface_hub.constants import HF_HOME

    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    on_loopback = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _RAY_TOKEN,
    }
    return {"HOME": str(home), "HF_HOME": HF_HOME, "RAY_TMPDIR": str(home), **on_loopback}


def end(process):
    """With all that it has started."""
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Cluster:
    def __init__(self, environment, nodes, folder):
        self.environment, self.nodes, self.folder = environment, nodes, folder

    def busy_workers(self):
        """Those that are running a task."""
        found = []
        for child in psutil.Process(self.nodes.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * bool(re.match(r"ray::_run", " ".join(child.cmdline())))
        return found


@contextmanager
def ray_cluster(environment, dashboard_port=0):
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # A socket's path must be short.
        port, log = free_port(), Path(folder, "nodes.log")
        environment = {**environment, **offline_ray(folder), "RAY_ADDRESS": f"127.0.0.1:{port}"}
        own = os.environ | environment | {"PYTHONPATH": f"{ROOT / 'plugin'}{os.pathsep}{ROOT}"}
        with log.open("w") as file:
            command = [sys.executable, "-m", __name__, folder, str(port), str(dashboard_port)]
            nodes = subprocess.Popen(command, env=own, stdout=file, stderr=file)
        try:
            deadline = time.monotonic() + 120
            while not Path(folder, "started").exists():
                assert nodes.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield Cluster(environment, nodes, Path(folder))
        finally:
            end(nodes)


def _run_nodes(folder, port, dashboard_port):
    """The head has no core, and each node a cache of its own. `ray start` cannot keep several nodes on loopback."""
    from ray import cluster_utils

    shared = {"node_ip_address": "127.0.0.1", "object_store_memory": 200_000_000, "dashboard_agent_listen_port": 0}
    dashboard = {"include_dashboard": bool(dashboard_port), "dashboard_port": dashboard_port or None}
    nodes = cluster_utils.Cluster()
    for number, own in enumerate([{"num_cpus": 0, "gcs_server_port": port, **dashboard}, *[{"num_cpus": 1}] * 2]):
        os.environ["ARROWFEED_CACHE"] = f"{folder}/cache{number}"
        nodes.add_node(**shared, **own)
    Path(folder, "started").touch()
    signal.pause()


if __name__ == "__main__":
    _run_nodes(sys.argv[1], *map(int, sys.argv[2:]))
