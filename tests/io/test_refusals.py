"""What a store refuses is final at once, with its cause. Each library talks to a server on loopback."""

import json
import socket
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from datasets import Dataset

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.io.files import as_path
from arrowfeed.io.objects import create_object, read_object, write_object

SECRET = "a2V5LXRoYXQtbm8tZXJyb3ItbWF5LWhvbGQ="
PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}


class Refusing(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        scheme, status, code = self.server.reply
        if scheme == "gs":
            kind, body = "application/json", json.dumps({"error": {"code": status, "message": f"{code} {SECRET}"}})
        else:
            kind, body = "application/xml", f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>"
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(body), "x-ms-error-code": code}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def resolve(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", None), host
        return real_resolve(host, *args, **kwargs)

    def connect(self, address):
        assert address[0] == "127.0.0.1", address
        return real_connect(self, address)

    real_resolve, real_connect = socket.getaddrinfo, socket.socket.connect
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr("arrowfeed.io.retries.RETRY_SECONDS", (0,))
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "GCSFS_NO_TELEMETRY"):  # Nothing asks a metadata service.
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # It would ask Google about the bucket, by gRPC.
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")


def point_at(endpoint, scheme, monkeypatch):
    pytest.importorskip(PACKAGES[scheme])
    azure = f"DefaultEndpointsProtocol=http;AccountName=tester;AccountKey={SECRET};BlobEndpoint={endpoint}/tester;"
    options = {
        "s3": {
            "endpoint_url": endpoint,
            "key": "tester",
            "secret": SECRET,
        },
        "gs": {"endpoint_url": endpoint, "token": "anon", "project": "tests"},
        "az": {"connection_string": azure, "anon": False},
    }
    file_system = fsspec.get_filesystem_class(scheme)
    for protocol in {
        scheme,
        *([file_system.protocol] if isinstance(file_system.protocol, str) else file_system.protocol),
    }:
        monkeypatch.setitem(fsspec.config.conf, protocol, options[scheme])
    file_system.clear_instance_cache()


@pytest.fixture
def refusing(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def start(scheme, status, code):
            server.reply = scheme, status, code
            point_at(f"http://127.0.0.1:{server.server_port}", scheme, monkeypatch)
            return f"{scheme}://bucket/data"

        yield start
        server.shutdown()


@pytest.mark.parametrize(
    ("scheme", "status", "code", "said"),
    [
        ("s3", 403, "AccessDenied", "HTTP 403.*credentials"),
        ("s3", 400, "InvalidToken", "HTTP 400.*credentials"),
        ("s3", 400, "ExpiredToken", "HTTP 400.*credentials"),
        ("s3", 400, "InvalidBucketName", "HTTP 400.*name of the bucket"),
        ("gs", 403, "Permission denied", "HTTP 403.*credentials"),
        ("gs", 401, "Anonymous caller", "HTTP 401.*credentials"),
        ("gs", 400, "The bucket name is invalid", "HTTP 400.*name of the bucket"),
        ("az", 403, "AuthorizationPermissionMismatch", "HTTP 403 AuthorizationPermissionMismatch.*credentials"),
        ("az", 403, "AuthenticationFailed", "HTTP 403 AuthenticationFailed.*credentials"),
        ("az", 400, "InvalidResourceName", "HTTP 400 InvalidResourceName.*name of the bucket"),
    ],
)
def test_a_refusal_is_final_and_says_why(refusing, scheme, status, code, said, recwarn):
    url = refusing(scheme, status, code)
    actions = [
        lambda: read_object(as_path(url)),
        lambda: write_object(as_path(url), b"rows"),
        lambda: arrowfeed.load_data(f"{url}/train.jsonl"),
    ]
    for action in actions:
        with pytest.raises(OSError, match=f"{url}.* was refused .{said}") as raised:
            action()
        assert SECRET not in str(raised.value)
    assert not [each for each in recwarn if "Trying again" in str(each.message)]


def test_a_name_that_no_bucket_can_have_is_final(refusing):
    refusing("s3", 403, "AccessDenied")
    with pytest.raises(OSError, match="not a valid name"):
        read_object(as_path("s3://my bucket/data"))


def test_a_conflict_is_tried_again(refusing):
    url = as_path(refusing("s3", 409, "ConditionalRequestConflict"))
    with pytest.raises(ConnectionError), pytest.warns(UserWarning, match="Trying again"):
        create_object(url, b"rows")


def test_a_failed_condition_means_that_another_writer_came_first(refusing):
    with pytest.raises(FileExistsError):
        create_object(as_path(refusing("s3", 412, "PreconditionFailed")), b"rows")


@pytest.fixture
def s3(monkeypatch):
    """Gives the proxy in front of moto's server."""
    pytest.importorskip("moto")
    from tests.cluster.servers import s3_server

    with s3_server() as (proxy, environment):
        point_at(environment["AWS_ENDPOINT_URL"], "s3", monkeypatch)
        yield proxy


def test_a_store_without_conditional_writes_takes_a_prepared_folder(s3, small, monkeypatch):
    forward = s3.RequestHandlerClass.do_PUT

    def put(self):
        if "If-None-Match" not in self.headers:
            return forward(self)
        conditional.append(self.path)
        self.close_connection = True
        return Refusing.answer(self)

    conditional, s3.reply = [], ("s3", 501, "NotImplemented")
    monkeypatch.setattr(s3.RequestHandlerClass, "do_PUT", put)
    fsspec.filesystem("s3").mkdir(bucket := uuid.uuid4().hex)
    made = arrowfeed.prepare_dataset(Dataset.from_list([{"text": "Some words."}]), small)
    made.save(f"s3://{bucket}/ready")
    assert list(arrowfeed.load_data(f"s3://{bucket}/ready")) == made.dataset.to_list()
    assert conditional == [f"/{bucket}/ready/arrowfeed.json"]
    with pytest.raises(FileExistsError):
        create_object(as_path(f"s3://{bucket}/ready/arrowfeed.json"), b"{}")


def test_a_cache_in_a_missing_bucket_is_not_called_empty(s3, capsys, tmp_path):
    with pytest.raises(SystemExit, match="bucket of s3://absent/cache does not exist"):
        main(["cache", "--cache_dir", "s3://absent/cache"])
    fsspec.filesystem("s3").mkdir(bucket := uuid.uuid4().hex)
    main(["cache", "--cache_dir", f"s3://{bucket}/cache"])
    assert "in 0 entries" in capsys.readouterr().out
    main(["cache", "--cache_dir", str(tmp_path / "absent")])
    assert "absent does not exist" in capsys.readouterr().out
