"""As much of the Hub's HTTP interface as `datasets` needs to stream one dataset, served from a folder on loopback."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "local/texts"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commit = folder, "a" * 40
        self.downloads = []
        self.drops = {}
        """For a file's name, how many of its next downloads break off."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def listing(self):
        files = sorted(self.folder.iterdir())
        return [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": self.commit} for file in files]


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
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if re.fullmatch(rf"/api/datasets/{NAME}(/revision/\w+)?", path):
            siblings = [{"rfilename": file["path"]} for file in hub.listing()]
            self._send(200, json.dumps({"id": NAME, "sha": hub.commit, "siblings": siblings}).encode())
        elif re.fullmatch(rf"/api/datasets/{NAME}/tree/\w+/?", path):
            self._send(200, json.dumps(hub.listing()).encode())
        elif "/resolve/" in path and (file := hub.folder / path.rpartition("/")[2]).is_file():
            self._send_file(file)
        else:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        wanted = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self._send(200, json.dumps([file for file in self.server.listing() if file["path"] in wanted]).encode())

    def _send_file(self, file):
        hub, content = self.server, file.read_bytes()
        start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        body = content[int(start) : int(last or len(content)) + 1]
        breaks_off = self.command == "GET" and hub.drops.get(file.name, 0) > 0
        if self.command == "GET":
            hub.downloads.append(file.name)
            hub.drops[file.name] = hub.drops.get(file.name, 0) - 1
        headers = {"ETag": f'"{hub.commit}{file.stem}"'}
        self._send(206 if "Range" in self.headers else 200, body, headers, len(body) // 2 if breaks_off else None)

    def _send(self, status, body, headers=(), cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.server.commit, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])

    def log_message(self, *args):
        pass
