"""A request that has ended is freed by reference counting alone, so the collector is off here."""

import gc
import json
import socket
import struct
import weakref

import pytest

from tests.serve.served import user, wait_for
from tests.serve.test_sharing import read_until
from xrun.serve import bodies

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI, LONG = {"messages": user("Hi")}, "xq " * 1000
BOOLEAN = {"guided_json": {"type": "array", "items": {"type": "boolean"}, "minItems": 99}}


class Body(dict):
    """Unlike a dict, it takes a weak reference."""


@pytest.fixture
def held(llama, monkeypatch):
    """Returns the names of what the server still holds of the requests since the test began."""
    references, parse, reserve, prepare = (
        [],
        bodies.parse_body,
        llama.service.reserve,
        llama.llm.prepare,
    )

    def noted(value):
        references.append(weakref.ref(value))
        return value

    def noting_reserve(http):
        noted(http)
        return noted(reserve(http))

    def names():
        assert references
        return [type(value).__name__ for each in references if (value := each()) is not None]

    monkeypatch.setattr(bodies, "parse_body", lambda data: noted(Body(parse(data))))
    monkeypatch.setattr(llama.service, "reserve", noting_reserve)
    monkeypatch.setattr(llama.llm, "prepare", lambda *given: noted(prepare(*given)))
    gc.disable()
    yield names
    gc.enable()


def assert_all_freed(held):
    wait_for(lambda: not held(), seconds=10, explain=held)


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, HI | {"n": 2, "logprobs": 1}),
        (CHAT, HI | BOOLEAN | {"xrun": {}}),
        (TEXT, {"prompt": "Hi", "echo": True, "logprobs": 1, "n": 2}),
        (MESSAGES, HI),
        (RESPONSES, {"input": "Hi"}),
    ],
)
def test_an_answered_request_is_freed_while_its_connection_idles(llama, held, path, body, stream):
    assert llama.http.post(path, json=body | {"max_tokens": 2, "stream": stream}).status_code == 200
    assert_all_freed(held)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, HI | {"temperature": -1}),
        (CHAT, HI | {"enable_thinking": "no"}),
        (CHAT, HI | {"guided_json": {"$ref": "#/nowhere"}}),
        (CHAT, {"messages": user(LONG), "xrun": {}}),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": "data:,"}])}),
        (MESSAGES, {"messages": 3}),
        (RESPONSES, {"input": "Hi", "previous_response_id": "a"}),
        (RESPONSES, {"input": LONG}),
        ("/tokenize", {"prompt": 3}),
    ],
)
def test_a_refused_request_is_freed(llama, held, path, body, stream):
    assert '"error"' in llama.http.post(path, json=body | {"stream": stream}).text
    assert_all_freed(held)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, HI | {"n": 9}), (CHAT, HI | BOOLEAN), (MESSAGES, HI), (RESPONSES, {"input": "Hi"})],
)
def test_the_request_of_a_client_that_left_is_freed(llama, held, path, body, stream):
    with llama.stepping() as gate:
        with llama.connect(path, body | {"min_tokens": 99, "stream": stream}):
            gate.release(2)
            wait_for(lambda: len(gate.batches) == 3)
        wait_for(lambda: not llama.service.open_answers)
        gate.release(1000)
        wait_for(lambda: not llama.llm.is_busy)
    assert_all_freed(held)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_in_its_answer_is_freed(llama, held, monkeypatch, stream):
    monkeypatch.setattr("xrun.serve.limits.MOST_LOGPROBS", 2)
    assert "limit_exceeded" in llama.chat(logprobs=1, min_tokens=9, stream=stream).text
    assert_all_freed(held)


@pytest.mark.parametrize("resets", [False, True])
def test_a_connection_that_has_closed_is_freed(llama, held, resets):
    connections = llama.server._http.server_state.connections
    with llama.connect(CHAT, HI | {"max_tokens": 1}) as client:
        read_until(client, b"cached_tokens")
        (own,) = (weakref.ref(x) for x in list(connections) if x.client == client.getsockname())
        if resets:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_for(lambda: own() is None, seconds=10)


def test_a_body_that_is_no_json_is_freed(llama, monkeypatch):
    class Text(str):
        """Unlike a str, it takes a weak reference."""

    references, parse = [], bodies.parse_json

    def noting(text, name):
        references.append(weakref.ref(text := Text(text)))
        return parse(text, name)

    monkeypatch.setattr(bodies, "parse_json", noting)
    gc.disable()
    try:
        assert llama.http.post(CHAT, content=json.dumps(HI)[:-1]).status_code == 400
        wait_for(lambda: references[0]() is None, seconds=10)
    finally:
        gc.enable()
