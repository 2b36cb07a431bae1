"""A model hub on loopback, with an empty cache. It serves folders, and can be made to fail."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # by repository and revision
        self.files = {}  # by commit and name
        self.asked = []  # method, repository and file
        self.failure = None  # a status, "hang", or "drop" for a connection that closes unanswered
        self.is_mirror = False  # its 404 names no commit, so the cache cannot remember it
        self.closing = threading.Event()

    def publish(self, name, folder, revision="main"):
        """Returns the commit."""
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits |= {(name, revision): commit, (name, commit): commit}
        self.files[commit] = files
        return commit

    def downloaded(self):
        return {(name, file) for method, name, file in self.asked if method == "GET"}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        name, found, rest = self.path[1:].partition("/resolve/")
        if not found:
            return self._reply(404)
        revision, file = map(unquote, rest.split("/", 1))
        hub.asked.append((self.command, name, file))
        if hub.failure == "hang":
            hub.closing.wait()
        if hub.failure:
            return self._reply(hub.failure) if isinstance(hub.failure, int) else None
        if (commit := hub.commits.get((name, revision))) is None:
            exists = any(name == known for known, _ in hub.commits)
            return self._reply(404, {"X-Error-Code": "RevisionNotFound" if exists else "RepoNotFound"})
        if (content := hub.files[commit].get(file)) is None:
            return self._reply(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._reply(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    def do_GET(self):
        self.do_HEAD()

    def _reply(self, status, headers=None, content=b""):
        self.send_response(status)
        for key, value in ((headers or {}) | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(monkeypatch, cache):
    with MockHub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's pauses between its retries
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
