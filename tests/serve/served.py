"""A server on a thread of the test's own process, on loopback."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import anthropic
import httpx2
import numpy as np
import openai

from xrun.api import LLM
from xrun.options import EngineOptions
from xrun.serve.app import make_app
from xrun.serve.options import ServerOptions
from xrun.serve.server import Server, listen
from xrun.serve.service import Service
from xrun.settings import Settings

PATIENCE_S = 120  # Only a hang takes this long.


def wait_for(condition, seconds=PATIENCE_S, explain=str):
    for _ in range(seconds * 100):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError(f"It hangs. {explain()}")


def user(text):
    return [{"role": "user", "content": text}]


def data_lines(text):
    """The JSON of each event of a stream."""
    found = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
    return [json.loads(each) for each in found if each != "[DONE]"]


class Script:
    """A constraint that leaves the model one answer."""

    def __init__(self, tokens, vocabulary):
        self._tokens, self._words = list(tokens), -(-vocabulary // 32)

    def is_ready(self):
        return True

    def masks(self, drafts):
        masks = []
        for token, draft in zip(self._tokens, [*drafts, None], strict=False):
            masks.append(mask := np.zeros(self._words, np.uint32))
            mask[token // 32] = 1 << token % 32
            if draft != token:
                break
        return [mask.view(np.int32) for mask in masks] or [None]

    def advance(self, tokens):
        del self._tokens[: len(tokens)]


class Served:
    def __init__(self, model, defaults=None, server=None, **engine):
        engine = {"backend": "torch", "max_model_len": 1024, "max_num_seqs": 4} | engine
        self.llm = LLM(EngineOptions(model=str(model), **engine))
        self.llm.load_weights()
        options = ServerOptions(**server or {})
        self.service = Service(self.llm, Settings(**defaults or {}), options)
        self.log, self.reported, self.fault = [], [], None
        listener = listen("127.0.0.1", 0)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        app = make_app(self.service, True, self.log.append, self.reported.append)
        self.server = Server(self.service, app, listener)
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=PATIENCE_S)
        common = {"api_key": options.api_key or "none", "max_retries": 0, "http_client": self.http}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **common)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **common)

    @property
    def scheduler(self):
        return self.llm.engine.scheduler

    def chat(self, text="Hi", **body):
        return self.http.post("/v1/chat/completions", json={"messages": user(text), **body})

    def connect(self, path, body, length=None):
        """A request whose client reads only what the test has it read."""
        data, connection = (
            json.dumps(body).encode(),
            socket.create_connection(("127.0.0.1", self.port)),
        )
        size = length or len(data)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
        connection.sendall(head.encode() + data)
        connection.settimeout(PATIENCE_S)
        return connection

    @contextmanager
    def saying(self, text):
        """Every answer is this text, with its tags, and then the end of the turn."""
        tokens, prepare = self.llm.tokenizer.encode(f"{text}<|im_end|>"), self.llm.prepare

        def scripted(*arguments):
            prepared, script = prepare(*arguments), Script(tokens, self.llm.plan.vocab_size)
            return replace(prepared, request=replace(prepared.request, constraint=script))

        self.llm.prepare = scripted
        try:
            yield
        finally:
            del self.llm.prepare

    @contextmanager
    def stepping(self):
        """Each step waits until the semaphore is released. `.batches` are those that have begun."""
        gate, runner = threading.Semaphore(0), self.llm.engine.runner
        gate.batches, run = [], runner.run

        def gated(batch, *rest):
            gate.batches.append(batch)
            assert gate.acquire(timeout=PATIENCE_S)
            return run(batch, *rest)

        runner.run = gated
        try:
            yield gate
        finally:
            del runner.run
            gate.release()

    def close(self):
        self.server.stop()
        self.server.stop()
        self.thread.join(PATIENCE_S)
        self.http.close()
        with mock.patch("gc.collect"):  # A full collection takes longer than most tests.
            self.llm.unload_weights()
        assert not self.reported

    def _run(self):
        try:
            self.server.run()
        except Exception as error:
            self.fault = error
