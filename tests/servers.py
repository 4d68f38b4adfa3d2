"""Shards over HTTP on loopback, from a server that counts and can misbehave."""

import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(None, with_body=False)

    def do_GET(self):
        name = urlsplit(self.path).path[1:]
        self.server.last_target = self.path
        self.server.requests[name] += 1
        if self._answer(self.server.fault(name, self.server.requests[name]), with_body=True):
            self.server.fetches[name] += 1

    def _answer(self, fault, with_body):
        path = self.server.folder / urlsplit(self.path).path[1:]
        if isinstance(fault, int) or not path.is_file():
            return self.send_error(fault or 404)
        data = path.read_bytes()
        self.send_response(200)
        self.send_header("ETag", str(path.stat().st_mtime_ns))
        if fault != "silent cut":
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write((data[:2048] if fault else data) if with_body else b"")
        return not fault

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, fault=lambda name, attempt: None):
    """`fault` gives None, an HTTP status, "cut" or "silent cut" (with no length to check against)."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.fault, server.requests, server.fetches = folder, fault, Counter(), Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
