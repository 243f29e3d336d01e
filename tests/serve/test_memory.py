"""What a server still holds of a request that has ended."""

import gc
import re
import socket
import struct
import time
import weakref

import httpx2
import pytest

from tests.serve.served import user, wait_for
from xrun.serve import service

CHAT = "/v1/chat/completions"
TELLING = """
import os, weakref
from xrun.cli.main import main
from xrun.serve.request_stream import RequestStream

init = RequestStream.__init__
def telling(self):
    init(self)
    weakref.finalize(self, os.write, 2, b"freed\\n")
RequestStream.__init__ = telling
main()
"""


@pytest.fixture
def answered(llama, monkeypatch):
    """A client's open socket after an answer, and weak references to the server's side of both."""
    references, reserve = {}, llama.service.reserve

    def noting(http):
        exchange = reserve(http)
        connections = llama.server._http.server_state.connections
        (own,) = (each for each in connections if each.client == tuple(http.client))
        references.update(exchange=weakref.ref(exchange), connection=weakref.ref(own))
        return exchange

    def is_freed(name):
        for _ in range(50):  # Far short of the 120 s after which an idle connection is closed.
            gc.collect()
            if references[name]() is None:
                return True
            time.sleep(0.1)
        return False

    monkeypatch.setattr(llama.service, "reserve", noting)
    logged = len(llama.log)
    with llama.connect(CHAT, {"messages": user("Hi"), "max_tokens": 2}) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: len(llama.log) > logged)
        yield client, is_freed


def test_an_idle_connection_does_not_keep_its_last_request(answered):
    _, is_freed = answered
    assert is_freed("exchange")


def test_a_connection_that_was_reset_is_not_kept(answered):
    client, is_freed = answered
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()
    assert is_freed("connection")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, '{"messages": ['),
        (CHAT, '{"messages": [], "temperature": -1}'),
        ("/v1/messages", '{"messages": 3}'),
        ("/v1/responses", '{"input": "Hi", "previous_response_id": "a"}'),
        ("/tokenize", '{"prompt": 3}'),
    ],
)
def test_a_refused_body_is_freed_with_no_collection(llama, monkeypatch, path, body):
    references, parse = [], service.parse_body

    class Body(dict):
        """Unlike a dict, it takes a weak reference."""

    def noting(data):
        references.append(weakref.ref(parsed := Body()))
        parsed.update(parse(data))
        return parsed

    monkeypatch.setattr(service, "parse_body", noting)
    gc.disable()
    try:
        assert llama.http.post(path, content=body).status_code == 400
        wait_for(lambda: references[0]() is None)
    finally:
        gc.enable()


def test_the_request_of_a_client_that_left_is_freed_with_no_further_load(python, tiny):
    command = python("-c", TELLING, "serve", tiny("llama"), "--port", 0, "--backend", "torch")
    command.wait_for(lambda: "Serving" in command.err)
    url = re.search(r"http://127\.0\.0\.1:\d+", command.err)[0]
    body = {"messages": user("Hi"), "ignore_eos": True, "stream": True}
    with httpx2.stream("POST", url + CHAT, json=body, trust_env=False) as response:
        next(response.iter_lines())
    command.wait_for(lambda: "cancelled" in command.err and "freed" in command.err)
