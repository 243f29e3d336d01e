import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cli.conftest import xrun  # noqa: F401
from tests.support.pictures import encoded, noise
from xrun.engine.engine import Engine


@pytest.fixture(params=["hunyuan_vl", pytest.param("qwen3_5_nested", marks=pytest.mark.full)])
def family(request, tiny):
    return tiny(request.param)


@pytest.fixture
def loads(monkeypatch):
    """For each time that weights are loaded, whether the tower is among them."""
    seen, start = [], Engine.__init__

    def record(engine, plan, *arguments):
        seen.append(plan.vision)
        start(engine, plan, *arguments)

    monkeypatch.setattr(Engine, "__init__", record)
    return seen


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        with suppress(OSError):
            if self.path == "/slow":  # Each read is in time, and the body never ends.
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                while not self.server.done.wait(0.02):
                    self.wfile.write(b"x")
                return
            moves = {"/moved": "/page.png", "/loop": "/loop"}
            found = self.path in ("/page.png", "/endless")
            self.send_response(302 if self.path in moves else 200 if found else 404)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(encoded(noise(8, 8)))
            while self.path == "/endless" and not self.server.done.is_set():
                self.wfile.write(bytes(4096))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.done = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()
