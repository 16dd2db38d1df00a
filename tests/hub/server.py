"""A stand-in for the Hub on the loopback address, which notes what it is asked for."""

import hashlib
import json
import re
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # {file name: bytes}, by (repository, commit)
        self.branches = {}  # a commit, by (repository, branch)
        self.downloads = []  # (file name, bytes sent)
        self.status = lambda kind, name: None  # an error to answer with
        self.before_sending = lambda name: None
        self.obeys_ranges = True

    def push(self, files, repository="someone/model", branch="main"):
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[repository, commit], self.branches[repository, branch] = files, commit
        return repository

    def sent(self, suffix=""):
        totals = Counter()
        for name, size in self.downloads:
            if name.endswith(suffix):
                totals[name] += size
        return dict(totals)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repository, kind, revision, name = route.groups() if route else (None,) * 4
        if status := hub.status(kind or "revision", name):
            return self.answer(status)
        if (repository, "main") not in hub.branches:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get((repository, revision or "main"), revision)
        if (files := hub.commits.get((repository, commit))) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return self.send_file(name, files.get(name), {"X-Repo-Commit": commit})
        tree = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
        listed = [entry for entry in tree if entry["path"].startswith(name or "")]
        return self.answer(
            200, body=json.dumps(listed if kind == "tree" else {"id": repository, "sha": commit}).encode()
        )

    do_HEAD = do_GET

    def send_file(self, name, data, headers):
        if data is None:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha1(data).hexdigest()
        wanted = self.server.obeys_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted:
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
        if self.command == "GET":
            self.server.downloads.append((name, len(data)))
            self.server.before_sending(name)
        return self.answer(206 if wanted else 200, headers, data)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
