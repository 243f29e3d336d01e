"""A small OpenAI-style server on loopback, with the quirks of real ones. A token is a byte."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def choice(text, finish=None):
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish}]}


def usage(body, written, cached=0):
    counts = {"prompt_tokens": len(body["prompt"]), "completion_tokens": written}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def like_vllm(body):
    count = body["max_tokens"]
    yield from (choice("x", "length" if left == 1 else None) for left in range(count, 0, -1))
    yield {"choices": []} | usage(body, count)
    yield b"data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(None)

    def do_POST(self):
        self.reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def reply(self, body):
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        found = self.server.routes.get(self.path, lambda body: (404, b"<html>No</html>"))(body)
        status, parts = (found[0], [found[1]]) if isinstance(found, tuple) else (200, found)
        self.send_response(status)
        self.end_headers()
        for part in parts:
            form = "{}" if isinstance(found, tuple) else "data: {}\n\n"
            self.wfile.write(
                part if isinstance(part, bytes) else form.format(json.dumps(part)).encode()
            )

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    """A route gives a status and a body, or else the events of a stream."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        self.routes = {
            "/v1/models": lambda body: (200, {"data": [{"id": "mock", "max_model_len": 99}]}),
            "/tokenize": lambda body: (200, {"tokens": list(body["prompt"].encode())}),
            "/v1/completions": like_vllm,
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *arguments):
        """Clients hang up."""
