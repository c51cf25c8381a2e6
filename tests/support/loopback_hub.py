"""A Hugging Face hub on loopback, which serves folders as repos."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_for_the_loopback_hub"


class Hub(ThreadingHTTPServer):
    """`repos` maps a name, or `name@branch`, to its files' bytes. `requests` records each call."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.requests = {}, set(), []
        self.status = None  # answer everything with this error
        self.halfway = None  # called in the middle of each GGUF's download
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repos[repo] = {str(path.relative_to(folder)): path.read_bytes() for path in files}

    def downloads(self):
        paths = (path for method, path in self.requests if method == "GET" and "/resolve/" in path)
        return sorted(path.split("/", 5)[5] for path in paths)

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that hangs up is part of some tests."""


def hashes_of(files):
    return {file: hashlib.sha256(data).hexdigest() for file, data in files.items()}


def commit_of(files):
    return hashlib.sha1(json.dumps(hashes_of(files)).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        owner, name, *rest = [*path.removeprefix("/api/models")[1:].split("/", 4), ""]
        files = hub.repos.get(f"{owner}/{name}")
        if hub.status:
            return self.answer(hub.status)
        if files is None:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if rest[0] in ("revision", "resolve"):
            versions = {
                key: held
                for repo, held in hub.repos.items()
                if repo.partition("@")[0] == f"{owner}/{name}"
                for key in (repo.partition("@")[2] or "main", commit_of(held))
            }
            if (files := versions.get(rest[1])) is None:
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        hashes, commit = hashes_of(files), commit_of(files)
        if path.startswith("/api/models/"):
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self.answer(200, body=json.dumps(info).encode())
        if f"{owner}/{name}" in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if rest[2] not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        data, headers = files[rest[2]], {"X-Repo-Commit": commit, "ETag": hashes[rest[2]]}
        if start := int(self.headers.get("Range", "0").removeprefix("bytes=").partition("-")[0]):
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return self.answer(206 if start else 200, headers, data[start:])

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.send_header("X-HF-Warning", "a warning that the client would print")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if self.server.halfway and body.startswith(b"GGUF"):
                self.server.halfway()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
