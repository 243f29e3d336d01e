"""The hub's real client, over a transport that serves a folder and opens no socket."""

import hashlib

import httpx2

MODEL = "owner/model"


class FakeHub:
    def __init__(self, folder):
        self.folder = folder
        self.commit = "a" * 40
        self.gated = False
        self.ranges = True  # whether they are honoured
        self.failure = None
        self.requests = []
        self.downloads = []

    def answer(self, request):
        self.requests.append(request)
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.failure:
            return httpx2.Response(self.failure)
        match request.url.path.removeprefix("/api/models").split("/")[1:]:
            case ["owner", "model"] | ["owner", "model", "revision", "main"]:
                return httpx2.Response(200, json={"id": MODEL, "sha": self.commit})
            case ["owner", "model", "revision", _]:
                return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
            case ["owner", "model", "tree", _]:
                return httpx2.Response(200, json=list(self.tree()))
            case ["owner", "model", "resolve", revision, *path]:
                return self.serve(request, revision, "/".join(path))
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
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            if not self.ranges:
                return httpx2.Response(200, content=content)
            return httpx2.Response(206, content=content[first : last + 1])
        if request.method == "GET":
            self.downloads.append(file)
        commit = self.commit if revision == "main" else revision
        headers = {"X-Repo-Commit": commit, "ETag": digest(self.folder / file)}
        return httpx2.Response(200, content=content, headers=headers)


def digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()
