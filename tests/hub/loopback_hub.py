"""As much of the Hub's HTTP interface as the real client needs to push a model, load it, and stream a data set."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITE_TOKEN, READ_TOKEN, USER = "hf_loopback_write", "hf_loopback_read", "tester"
FIRST_COMMIT = "0" * 40


def is_large(name):
    return name.endswith((".safetensors", ".onnx", ".bin"))


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def commit_id(files):
    return blob_id(repr(sorted(files.items())).encode()) if files else FIRST_COMMIT


@dataclass
class Repo:
    private: bool
    branches: dict[str, dict[str, bytes]] = field(default_factory=lambda: {"main": {}})
    commits: int = 0

    @property
    def files(self):
        return self.branches["main"]

    def at(self, revision):
        by_commit = {commit_id(files): files for files in self.branches.values()}
        return {FIRST_COMMIT: {}, **by_commit, **self.branches}.get(revision or "main")


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, Repo] = {}
        self.large_files: dict[str, bytes] = {}
        self.fail_commits = False
        self.downloaded: set[str] = set()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, *headers = self.route(urlsplit(self.path).path)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def route(self, path):
        hub = self.server
        if path.startswith("/large/"):
            hub.large_files[path.removeprefix("/large/")] = self.body
            return 200, {}
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITE_TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials in Authorization header"}
        if token == READ_TOKEN and (self.command == "POST" or path.endswith("/write")):
            return 403, {"error": "This token cannot write"}
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {"name": USER}
        if path == "/api/repos/create":
            return self.create_repo(json.loads(self.body))
        parts = re.fullmatch(
            r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/([^/]+)(?:/(.+))?)?)?",
            path,
        )
        if not parts or parts[1] not in hub.repos:
            return 404, {}, ("X-Error-Code", "RepoNotFound")
        self.repo_id, action, revision, name = (part and unquote(part) for part in parts.groups())
        self.repo = hub.repos[self.repo_id]
        if action == "auth-check":
            return 200, {}
        if action == "info":
            return self.offer_uploads()
        if action == "branch":
            self.repo.branches[revision] = dict(self.repo.at(json.loads(self.body).get("startingPoint")))
            return 200, {}
        if (files := self.repo.at(revision)) is None:
            return 404, {}, ("X-Error-Code", "RevisionNotFound")
        return getattr(self, action or "revision")(files, name)

    def create_repo(self, request):
        repo_id = f"{request['organization']}/{request['name']}"
        if request["organization"] != USER:
            return 403, {"error": "Not your namespace"}
        status = 409 if repo_id in self.server.repos else 200
        self.server.repos.setdefault(repo_id, Repo(request.get("visibility") == "private" or "private" in request))
        return status, {"url": f"{self.server.url}/{repo_id}"}

    def offer_uploads(self):
        wanted = json.loads(self.body)["objects"]
        for item in wanted:
            item["actions"] = {"upload": {"href": f"{self.server.url}/large/{item['oid']}"}}
        return 200, {"transfer": "basic", "objects": wanted}

    def revision(self, files, _):
        siblings = [{"rfilename": name, "blobId": blob_id(content)} for name, content in files.items()]
        for sibling, content in zip(siblings, files.values(), strict=True):
            if is_large(sibling["rfilename"]):
                sibling["lfs"] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 1}
        return 200, {"id": self.repo_id, "sha": commit_id(files), "private": self.repo.private, "siblings": siblings}

    def tree(self, files, folder):
        if folder:
            return 404, {}, ("X-Error-Code", "EntryNotFound")
        return 200, [{"type": "file", "path": name, "size": len(c), "oid": blob_id(c)} for name, c in files.items()]

    def commits(self, files, _):
        details = {"authors": [], "date": "2020-01-01T00:00:00.000Z", "title": "", "message": ""}
        return 200, [{"id": commit, **details} for commit in (commit_id(files), FIRST_COMMIT)]

    def resolve(self, files, name):
        commit = ("X-Repo-Commit", commit_id(files))
        if name not in files:
            return 404, {}, commit, ("X-Error-Code", "EntryNotFound")
        content, tag = files[name], ("ETag", f'"{blob_id(files[name])}"')
        if self.command == "GET":
            self.server.downloaded.add(name)
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2] or len(content)) + 1], commit, tag
        return 200, content, commit, tag

    def preupload(self, files, _):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = [{"path": n, "uploadMode": "lfs" if is_large(n) else "regular", "shouldIgnore": False} for n in names]
        return 200, {"files": modes}

    def commit(self, files, _):
        if self.server.fail_commits:
            return 400, {"error": "The storage is full"}
        for line in map(json.loads, self.body.splitlines()):
            change = line["value"]
            if line["key"] == "file":
                files[change["path"]] = base64.b64decode(change["content"])
            elif line["key"] == "lfsFile":
                files[change["path"]] = self.server.large_files[change["oid"]]
            elif line["key"] == "deletedFile":
                del files[change["path"]]
        self.repo.commits += 1
        commit = commit_id(files)
        return 200, {"commitUrl": f"{self.server.url}/{self.repo_id}/commit/{commit}", "commitOid": commit}
