"""As much of the Hub's HTTP interface as `datasets` needs to stream one dataset, served from a folder on loopback."""

import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "local/texts"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commit = folder, "a" * 40
        self.earlier = {}
        """The folder of each commit before the last."""
        self.refusal = None
        """The status with which a gated dataset answers requests for its data files."""
        self.downloads = []
        self.drops = {}
        """For a file's name, how many of its next downloads break off."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def add_commit(self, commit):
        """Changes to `folder` now belong to it."""
        self.earlier[self.commit] = self.folder
        self.folder, self.commit = shutil.copytree(self.folder, self.folder.with_name(commit)), commit


@contextmanager
def serving(folder):
    with Hub(folder) as hub:
        thread = threading.Thread(target=hub.serve_forever)
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    @property
    def commit(self):
        return next((commit for commit in self.server.earlier if commit in self.path), self.server.commit)

    @property
    def folder(self):
        return self.server.earlier.get(self.commit, self.server.folder)

    def listing(self):
        files = sorted(self.folder.iterdir())
        return [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": self.commit} for file in files]

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if re.fullmatch(rf"/api/datasets/{NAME}(/revision/\w+)?", path):
            siblings = [{"rfilename": file["path"]} for file in self.listing()]
            self._send(200, json.dumps({"id": NAME, "sha": self.commit, "siblings": siblings}).encode())
        elif re.fullmatch(rf"/api/datasets/{NAME}/tree/\w+/?", path):
            self._send(200, json.dumps(self.listing()).encode())
        elif hub.refusal and path.endswith(".parquet"):
            self._send(hub.refusal, b"", {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path and (file := self.folder / path.rpartition("/")[2]).is_file():
            self._send_file(file)
        else:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        wanted = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self._send(200, json.dumps([file for file in self.listing() if file["path"] in wanted]).encode())

    def _send_file(self, file):
        hub, content = self.server, file.read_bytes()
        start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        body = content[int(start) : int(last or len(content)) + 1]
        breaks_off = self.command == "GET" and hub.drops.get(file.name, 0) > 0
        if self.command == "GET":
            hub.downloads.append(file.name)
            hub.drops[file.name] = hub.drops.get(file.name, 0) - 1
        headers = {"ETag": f'"{self.commit}{file.stem}"'}
        self._send(206 if "Range" in self.headers else 200, body, headers, len(body) // 2 if breaks_off else None)

    def _send(self, status, body, headers=(), cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.commit, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])

    def log_message(self, *args):
        pass
