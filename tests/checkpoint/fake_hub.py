"""The hub's real client, over a transport that serves a folder. `on_loopback` adds a socket."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

MODEL = "owner/model"
NO_REVISION = {"X-Error-Code": "RevisionNotFound"}


class FakeHub:
    def __init__(self, folder):
        self.folder = folder
        self.commit = "a" * 40
        self.squashed = set()  # commits that it no longer has
        self.gated = False
        self.ranges = True  # whether they are honoured
        self.failure = None
        self.first_failure = None  # the status that each distinct request gets once
        self.cut = None  # on loopback, the most bytes of weights that one response brings
        self.xet = {}  # a file's hash there, with the store's address in `xet_store`
        self.xet_store = self.address = None
        self.requests = []
        self.downloads = []
        self.resumed = []  # each file, with the byte from which it was asked for
        self._seen = set()

    def squash(self):
        self.squashed.add(self.commit)
        self.commit = f"{len(self.squashed):040}"

    def answer(self, request):
        self.requests.append(request)
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.failure:
            return httpx2.Response(self.failure)
        key = request.method, request.url.path, request.headers.get("range")
        if self.first_failure and key not in self._seen:
            self._seen.add(key)
            return httpx2.Response(self.first_failure, headers={"Retry-After": "1"})
        match request.url.path.removeprefix("/api/models").split("/")[1:]:
            case ["owner", "model"] | ["owner", "model", "revision", "main"]:
                return httpx2.Response(200, json={"id": MODEL, "sha": self.commit})
            case ["owner", "model", _, commit, *_] if commit in self.squashed:
                return httpx2.Response(404, headers=NO_REVISION)
            case ["owner", "model", "revision", _]:
                return httpx2.Response(404, headers=NO_REVISION)
            case ["owner", "model", "tree", _]:
                return httpx2.Response(200, json=list(self.tree()))
            case ["owner", "model", "resolve", revision, *path]:
                return self.serve(request, revision, "/".join(path))
            case ["owner", "model", "xet-read-token", _]:
                token = {"accessToken": "none", "exp": 2**32, "casUrl": self.xet_store}
                return httpx2.Response(200, json=token)
        return httpx2.Response(401, headers={"X-Error-Code": "RepoNotFound"})

    def tree(self):
        for path in self.folder.rglob("*.*"):
            name = str(path.relative_to(self.folder))
            yield {"type": "file", "path": name, "size": path.stat().st_size, "oid": digest(path)}

    def serve(self, request, revision, file):
        if self.gated:
            return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
        content = (self.folder / file).read_bytes()
        if span := request.headers.get("range"):
            first, last = span.removeprefix("bytes=").split("-")
            if not last:
                self.resumed.append((file, int(first)))
            if not self.ranges:
                return httpx2.Response(200, content=content)
            return httpx2.Response(206, content=content[int(first) : int(last or len(content)) + 1])
        if request.method == "GET":
            self.downloads.append(file)
        commit = self.commit if revision == "main" else revision
        # Weights are in Git LFS, and the rest in git itself.
        etag = (
            hashlib.sha256(content).hexdigest() if is_weights(file) else digest(self.folder / file)
        )
        headers = {"X-Repo-Commit": commit, "ETag": etag}
        if file in self.xet:
            route = f"{self.address}/api/models/{MODEL}/xet-read-token/{commit}"
            headers |= {"X-Xet-Hash": self.xet[file], "X-Xet-Refresh-Route": route}
        return httpx2.Response(200, content=content, headers=headers)


def is_weights(file):
    return file.endswith((".safetensors", ".gguf"))


def digest(path):
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@contextmanager
def on_loopback(hub):
    """Gives a maker of transports that send every request to the hub over a real socket."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request = httpx2.Request(
                self.command, hub.address + self.path, headers=self.headers.items()
            )
            response = hub.answer(request)
            self.send_response(response.status_code)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                with suppress(ConnectionError):
                    self.wfile.write(response.content[: hub.cut if is_weights(self.path) else None])

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    class Transport(httpx2.HTTPTransport):
        def handle_request(self, request):
            request.url = request.url.copy_with(scheme="http", host=host, port=port)
            return super().handle_request(request)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host, port = server.server_address
        hub.address = f"http://{host}:{port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield partial(Transport, verify=False)
        finally:
            server.shutdown()
