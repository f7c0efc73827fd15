"""A small stand-in for the Hugging Face hub, on this machine."""

import base64
import hashlib
import json
import os
import re
import shutil
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import _tree_cache, constants, hf_api

TOKEN = "hf_accepted"

_INFO = re.compile(r"/api/(?:models/)?(?P<name>.+?)(?:/revision/(?P<revision>.+))?")
_TREE = re.compile(r"/api/(?:models/)?(?P<name>.+?)/tree/(?P<revision>[^/]+)(?:/(?P<folder>.+))?")
_FILE = re.compile(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_WRITE = re.compile(r"/api/models/(?P<name>.+)/(?P<action>preupload|commit|auth-check)/(?:main|write)")
_LFS_BATCH = re.compile(r"/(?P<name>.+)\.git/info/lfs/objects/batch")
_LARGE = (".safetensors", ".gguf", ".bin", ".model")


@contextmanager
def serving(home):
    """Yields a `Hub`. This process, and those that it starts, use it and keep their cache under `home`."""
    with pytest.MonkeyPatch.context() as patch:
        hub = Hub(Path(home), patch)
        try:
            yield hub
        finally:
            hub.stop()


def forget_listings(repository):
    """Leaves a repository's cache as a program that downloads file by file would have filled it."""
    shutil.rmtree(repository / "trees")
    _tree_cache._IN_MEMORY_TREE_CACHE.clear()


class Hub:
    """`downloads` counts the bodies sent, by file name. `requests` has every path that was asked for.

    `environment` holds the variables for another process. They are set in `os.environ` too.

    For uploads, `TOKEN` belongs to `account`. `private` and `read_only` hold repositories' names, `writes`
    has the path of each request that could change something, and `failing` gives a status to those whose
    path has its key in it.
    """

    def __init__(self, home, patch):
        self.downloads, self.requests = Counter(), []
        self.delay = 0.0
        self.account = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        self.private, self.read_only, self.writes, self.failing = set(), set(), [], {}
        self._large = {}
        self.cache = home / "hub"
        self._patch, self._commits, self._gated = patch, {}, set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",  # It takes large files by Git LFS alone.
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        }
        self._point_this_process_here()

    def add(self, name, folder, revision="main"):
        """Publishes the folder as it is now, and returns the commit. A data set is `datasets/org/name`."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return self._commit(name, files, revision)

    def files(self, name):
        return self._commits[name]["main"][1]

    def log_in(self, token=TOKEN):
        self.environment["HF_TOKEN"] = token
        self._patch.setenv("HF_TOKEN", token)

    def _commit(self, name, files, revision="main"):
        commit = hashlib.sha1(b"".join(file.encode() + body for file, body in files.items())).hexdigest()
        self._commits.setdefault(name, {}).update(dict.fromkeys((revision, commit), (commit, files)))
        return commit

    def gate(self, name):
        """Its files then need HF_TOKEN to be `TOKEN`. As on the real hub, anyone may list them."""
        self._gated.add(name)

    def go_offline(self):
        self.environment["HF_HUB_OFFLINE"] = "1"
        self._patch.setenv("HF_HUB_OFFLINE", "1")
        self._patch.setattr(constants, "HF_HUB_OFFLINE", True)

    def stop(self):
        """From now on connections are refused, as without a network."""
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, authorization):
        """The status, the headers, the body, and the file's name if it is one."""
        self.requests.append(path)
        is_known = authorization == f"Bearer {TOKEN}"
        if path == "/api/whoami-v2":
            return _json(self.account) if is_known else _error(401, "")
        if match := _WRITE.fullmatch(path):
            return _json({}) if is_known and match["name"] not in self.read_only else _error(403, "")
        match = _TREE.fullmatch(path) or _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if match is None or match["name"] not in self._commits:
            return _error(401, "RepoNotFound")
        if match["name"] in self.private and not is_known:
            return _error(401, "RepoNotFound")
        found = self._commits[match["name"]].get(unquote(match["revision"] or "main"))
        if found is None:
            return _error(404, "RevisionNotFound")
        commit, files = found
        if match.re is _TREE:
            files = {file: body for file, body in files.items() if file.startswith(match["folder"] or "")}
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in files]
            return 200, {}, json.dumps(tree).encode(), None
        if match.re is _INFO:
            info = {"id": match["name"], "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return _json(info | {"private": match["name"] in self.private})
        if match["name"] in self._gated and not is_known:
            return _error(401, "GatedRepo")
        if (file := unquote(match["file"])) not in files:
            return _error(404, "EntryNotFound")
        tag = hashlib.sha256(files[file]).hexdigest()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, files[file], file

    def accept(self, path, authorization, body):
        """As `answer`, for a POST or a PUT."""
        self.writes.append(path)
        if status := next((each for part, each in self.failing.items() if part in path), None):
            return status, {}, b'{"error": "Out of storage"}', None
        if path.startswith("/large/"):
            self._large[hashlib.sha256(body).hexdigest()] = body
            return _json({})
        if authorization != f"Bearer {TOKEN}":
            return _error(401, "")
        if path == "/api/validate-yaml":
            return _json({})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if _LFS_BATCH.fullmatch(path):
            actions = {"upload": {"href": f"{self.url}/large/file"}}
            return _json({"objects": [each | {"actions": actions} for each in json.loads(body)["objects"]]})
        match = _WRITE.fullmatch(path)
        if match["action"] == "commit":
            return self._apply(match["name"], map(json.loads, body.splitlines()))
        ignored = self.files(match["name"]).get(".gitignore", b"").decode().split()
        files = [
            {
                "path": name,
                "uploadMode": "lfs" if name.endswith(_LARGE) else "regular",
                "shouldIgnore": name in ignored,
            }
            for name in (each["path"] for each in json.loads(body)["files"])
        ]
        return _json({"files": files})

    def _create(self, request):
        name = f"{request['organization']}/{request['name']}"
        if name in self._commits:
            return _error(409, "")
        if request.get("private") or request.get("visibility") == "private":
            self.private.add(name)
        self._commit(name, {".gitattributes": b""})
        return _json({"url": f"{self.url}/{name}"})

    def _apply(self, name, operations):
        files = dict(self.files(name))
        for kind, value in ((each["key"], each["value"]) for each in operations):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._large[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        commit = self._commit(name, files)
        return _json({"commitUrl": f"{self.url}/{name}/commit/{commit}", "commitOid": commit})

    def _point_this_process_here(self):
        for name, value in self.environment.items():
            self._patch.setenv(name, value)
        # huggingface_hub reads its variables once, when it is imported.
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
            self._patch.setattr(constants, name, self.environment[name])
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        self._patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        self._patch.setattr(constants, "ENDPOINT", self.url)
        self._patch.setattr(constants, "HF_HUB_OFFLINE", False)
        self._patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        self._patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        self._patch.setattr(hf_api.api, "endpoint", self.url)


def _json(content):
    return 200, {}, json.dumps(content).encode(), None


def _error(status, code):
    return status, {"X-Error-Code": code}, b"{}", None


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._start()

    def do_GET(self):
        body, file = self._start()
        if file:
            self.server.hub.downloads[file] += 1
            time.sleep(self.server.hub.delay)
        self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = self.server.hub.accept(urlsplit(self.path).path, self.headers.get("Authorization"), body)
        self.wfile.write(self._send_head(answer)[0])

    def do_PUT(self):
        self.do_POST()

    def _start(self):
        path = urlsplit(self.path).path
        return self._send_head(self.server.hub.answer(path, self.headers.get("Authorization")))

    def _send_head(self, answer):
        status, headers, body, file = answer
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body, file

    def log_message(self, *_):
        pass
