"""A chat completion server on the loopback interface, for the replies that a real one cannot be made to give."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def echo(request):
    return {"content": "re " + "|".join(message["content"] or "" for message in request["messages"])}


class Unfinished(bytes):
    """A body after which the connection ends, though more was announced."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        status, body = _status_and_body(self.server.reply(request))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.send_header("Content-Length", str(len(body) + isinstance(body, Unfinished)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _status_and_body(reply):
    if isinstance(reply, bytes):
        return 200, reply
    if isinstance(reply, int):
        return reply, json.dumps({"detail": "the reason\u202e"}, ensure_ascii=False).encode()
    message = {"role": "assistant", **reply}
    choice = {"index": 0, "finish_reason": message.pop("finish_reason", "stop"), "message": message}
    return 200, json.dumps({"choices": [choice]}, ensure_ascii=False).encode()


@contextlib.contextmanager
def serving(reply=echo):
    """Yield a server that lists its `requests`. Its `reply` returns a message, a status, or the bytes of a body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.reply, server.handle_error = [], reply, lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
