"""A mock of the Hugging Face Hub on loopback, with the routes that a download needs."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit


def entry(name, data):
    blob_id = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
    listed = {"type": "file", "path": name, "size": len(data), "oid": blob_id}
    if name.endswith(".safetensors"):
        digest = hashlib.sha256(data).hexdigest()
        listed |= {"oid": "0" * 40, "lfs": {"oid": digest, "size": len(data), "pointerSize": 130}}
    return listed


class MockHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heads = {}  # maps a model's id to its newest commit
        self.commits = {}  # maps a commit to its files
        self.is_down = False
        self.garbled = set()  # the names of files that arrive with other bytes
        self.unlisted = set()  # commits whose listing a mirror lacks
        self.stale_commit = None  # what a mirror's page of a model names in place of the newest
        self.requests = 0
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, hub_id, files):
        commit = self.heads[hub_id] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = dict(files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, owner, model, verb, revision, name = [*path.split("/", 5), "", "", ""][:6]
        hub_id = f"{owner}/{model}"
        if hub.is_down:
            return self.answer(501)  # a status that the client does not wait and retry on
        if hub_id not in hub.heads:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.heads[hub_id] if revision in ("", "main") else revision
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb == "tree" and commit in hub.unlisted:
            return self.answer(404)
        if verb == "tree":
            return self.answer(200, json.dumps([entry(*file) for file in files.items()]).encode())
        if verb != "resolve":
            page = {"id": hub_id, "sha": hub.stale_commit or commit}
            return self.answer(200, json.dumps(page).encode())
        if name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        data = files[name]
        listed = entry(name, data)
        if self.command == "GET":
            hub.downloads.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{listed.get("lfs", listed)["oid"]}"'}
        return self.answer(200, data[::-1] if name in hub.garbled else data, headers)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
