"""A hub on loopback that serves a folder of repos."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0" * 20


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+).*", self.path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", self.path)
        if listing:
            self._send_listing(listing[1])
        elif file:
            self._send_file(self.server.root / file[1] / file[2])
        else:
            self._send(404)

    do_HEAD = do_GET

    def _send_listing(self, repo):
        folder = self.server.root / repo
        if not folder.is_dir():
            self._send(404, headers={"X-Error-Code": "RepoNotFound"})
            return
        files = [path for path in folder.rglob("*") if path.is_file()]
        siblings = [{"rfilename": str(path.relative_to(folder))} for path in files]
        info = {"id": repo, "sha": COMMIT, "siblings": siblings}
        self._send(200, json.dumps(info).encode())

    def _send_file(self, path):
        if not path.is_file():
            self._send(404, headers={"X-Error-Code": "EntryNotFound"})
            return
        data = path.read_bytes()
        headers = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": COMMIT}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span:
            self._send(206, data[int(span[1]) : int(span[2]) + 1], headers)
        else:
            self._send(200, data, headers)

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a reader of headers hangs up early
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(root):
    """Yields the address. `root` holds a folder for each owner."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root = root
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
