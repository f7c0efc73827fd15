"""A small stand-in for the Hugging Face hub, on this machine."""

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
_TREE = re.compile(r"/api/(?:models/)?(?P<name>.+?)/tree/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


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
    """

    def __init__(self, home, patch):
        self.downloads, self.requests = Counter(), []
        self.delay = 0.0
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
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        }
        self._point_this_process_here()

    def add(self, name, folder, revision="main"):
        """Publishes the folder as it is now, and returns the commit. A data set is `datasets/org/name`."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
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
        match = _TREE.fullmatch(path) or _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if match is None or match["name"] not in self._commits:
            return _error(401, "RepoNotFound")
        found = self._commits[match["name"]].get(unquote(match["revision"] or "main"))
        if found is None:
            return _error(404, "RevisionNotFound")
        commit, files = found
        if match.re is _TREE:
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in files]
            return 200, {}, json.dumps(tree).encode(), None
        if match.re is _INFO:
            info = {"id": match["name"], "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(info).encode(), None
        if match["name"] in self._gated and authorization != f"Bearer {TOKEN}":
            return _error(401, "GatedRepo")
        if (file := unquote(match["file"])) not in files:
            return _error(404, "EntryNotFound")
        tag = hashlib.sha256(files[file]).hexdigest()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, files[file], file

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
        self._patch.setattr(hf_api.api, "endpoint", self.url)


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

    def _start(self):
        answer = self.server.hub.answer(urlsplit(self.path).path, self.headers.get("Authorization"))
        status, headers, body, file = answer
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body, file

    def log_message(self, *_):
        pass
