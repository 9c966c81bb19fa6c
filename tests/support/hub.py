"""The part of the Hugging Face Hub's documented HTTP API that a registry uses, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from tests.support.server import Handler, Request, honest, serving

TOKEN = "hf_dummy_secret"
_REPO = r"(?:datasets/)?([^/]+/[^/]+?)"
_API = rf"/api/(?:models|datasets)/{_REPO}"


class HubHandler(Handler):
    """Every repository is private. Large files are served by another host, as on the Hub."""

    def do_GET(self):
        server = self.server
        server.requests.append(Request(self.path, dict(self.headers)))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        if (fault := server.fault_for(path)) is not honest:
            return fault(self)
        if self.command == "PUT":
            (server.cdn.root / path.rpartition("/")[2]).write_bytes(body)
            return self.reply(200)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401, X_Error_Code="RepoNotFound")
        with server.commits:
            if path == "/api/repos/create":
                return self.create(json.loads(body))
            for pattern, route in (
                (rf"{_API}(?:/revision/([^/]+))?", self.info),
                (rf"{_API}/branch/([^/]+)", self.branch),
                (rf"{_API}/preupload/([^/]+)", self.preupload),
                (rf"{_API}/commit/([^/]+)", self.commit),
                (rf"/{_REPO}\.git/info/lfs/objects/batch()", self.batch),
                (rf"/{_REPO}/resolve/([^/]+)/.+", self.resolve),
            ):
                if match := re.fullmatch(pattern, path):
                    self.repo, self.revision = match[1], unquote(match[2] or "main")
                    if self.repo not in server.repos:
                        return self.reply(404, X_Error_Code="RepoNotFound")
                    self.files = server.repos[self.repo].get(self.revision)
                    if self.files is None and route != self.branch:
                        return self.reply(404, X_Error_Code="RevisionNotFound")
                    return route(body)
        return self.reply(404)

    do_HEAD = do_POST = do_PUT = do_GET

    def answer(self, document):
        self.reply(200, json.dumps(document).encode(), Content_Type="application/json")

    def head(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    def create(self, request):
        repo = f"{request['organization']}/{request['name']}"
        self.server.repos.setdefault(repo, {"main": {}})
        self.answer({"url": f"{self.server.url}/{repo}"})

    def info(self, _body):
        self.answer({"id": self.repo, "sha": self.head(), "private": True})

    def branch(self, _body):
        branches = self.server.repos[self.repo]
        branches.setdefault(self.revision, dict(branches["main"]))
        self.answer({})

    def preupload(self, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".zst") else "regular" for path in paths}
        files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        self.answer({"files": files})

    def batch(self, body):
        objects = [
            item | {"actions": {"upload": {"href": f"{self.server.url}/upload/{item['oid']}"}}}
            for item in json.loads(body)["objects"]
        ]
        self.answer({"transfer": "basic", "objects": objects})

    def commit(self, body):
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit") not in (None, self.head()):
            return self.reply(412, X_Error_Message="A commit has happened since")
        for change in changes:
            value = change["value"]
            is_large = change["key"] == "lfsFile"
            self.files[value["path"]] = (
                value["oid"] if is_large else base64.b64decode(value["content"])
            )
        url = f"{self.server.url}/{self.repo}/commit/{self.head()}"
        return self.answer({"commitUrl": url, "commitOid": self.head()})

    def resolve(self, _body):
        content = self.files.get(unquote(self.path.partition("/resolve/")[2].partition("/")[2]))
        if content is None:
            self.reply(404, X_Error_Code="EntryNotFound")
        elif isinstance(content, str):
            self.reply(302, Location=f"{self.server.cdn.url}/{content}")
        else:
            self.reply(200, content)


@contextmanager
def serving_hub(folder, tls=None):
    with serving(folder) as cdn, serving(folder, handler=HubHandler, tls=tls) as hub:
        hub.cdn, hub.repos, hub.commits = cdn, {}, threading.Lock()
        hub.environment = {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(folder / "home"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
        }
        yield hub
