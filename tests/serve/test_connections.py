"""Clients that send too little or too slowly, or do not read. The deadlines are made short."""

import json
import select
import socket
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serve.served import PATIENCE_S, user, wait_for
from xrun.errors import UsageError
from xrun.serve import bodies, connections

CHAT = "/v1/chat/completions"
HEAD = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def opened(served, data=b""):
    connection = socket.create_connection(("127.0.0.1", served.port), PATIENCE_S)
    connection.sendall(data)
    return connection


def rest_of(connection, trickle=b""):
    """What the server sends until it hangs up, while the client sends `trickle` again and again."""
    text = b""
    with suppress(ConnectionError):
        for _ in range(20 * 15):  # Short of the usual deadlines.
            if not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(trickle)
            elif more := connection.recv(2**16):
                text += more
            else:
                return text
        raise AssertionError("It stays open.")
    return text


def padded(size):
    return {"messages": user("Hi"), "max_tokens": 1, "padding": "x" * size}


@pytest.mark.parametrize(
    ("start", "trickle"),
    [
        (b"", b""),
        (HEAD + b"X: ", b"x"),
        (HEALTH, b"x"),
        (HEAD + b"Content-Length: 99999999\r\n\r\n", b"x"),
    ],
    ids=["silent", "headers", "second request", "refused body"],
)
def test_a_request_that_never_becomes_whole_is_closed(llama, monkeypatch, start, trickle):
    monkeypatch.setattr(connections, "HEADERS_S", 0.2)
    with opened(llama, start) as connection:
        assert rest_of(connection, trickle).count(b"HTTP/1.1") == start.endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("framing", "trickle"),
    [
        (b"Content-Length: 9999", b""),
        (b"Content-Length: 9999", b" "),
        (b"Transfer-Encoding: chunked", b"1\r\n \r\n"),
    ],
)
def test_a_body_that_stalls_or_trickles_is_a_408(llama, monkeypatch, framing, trickle):
    monkeypatch.setattr(bodies, "USUAL_PACE", (0.2, 4096))
    with opened(llama, HEAD + framing + b"\r\n\r\n") as connection:
        assert rest_of(connection, trickle).startswith(b"HTTP/1.1 408")


def test_an_answer_that_takes_long_meets_no_deadline(llama, monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_S", 0)
    monkeypatch.setattr(connections, "UNREAD_S", 0)
    with llama.stepping() as gate, llama.connect(CHAT, padded(0)) as connection:
        wait_for(lambda: gate.batches)
        with opened(llama) as silent:
            rest_of(silent)
        gate.release(100)
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_idle_connections_give_way_and_open_requests_leave_room(serve, tiny, monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_S", 10**6)
    monkeypatch.setattr(connections.resource, "getrlimit", lambda which: (16, 16))
    served = serve(tiny("llama"))  # It has 8 connections, and 6 of them may have requests.
    with served.stepping() as gate, ExitStack() as stack:
        asking = [stack.enter_context(served.connect(CHAT, padded(0))) for _ in range(6)]
        wait_for(lambda: served.service.open_answers == 6)
        idle = [stack.enter_context(opened(served, data)) for data in [b"", HEAD] * 10]
        assert served.http.get("/health").status_code == 200
        assert served.chat().status_code == 429
        assert {rest_of(each) for each in idle[:-2]} == {b""}
        gate.release(1000)
        assert {each.recv(12) for each in asking} == {b"HTTP/1.1 200"}


def test_bodies_share_a_budget_that_smaller_ones_do_not_need(serve, tiny, monkeypatch):
    monkeypatch.setattr(bodies, "BUDGET_BYTES", 3 * 2**20)
    monkeypatch.setattr(bodies, "CONTENDED_PACE", (10**6, 1))
    served = serve(tiny("llama"))
    budget = served.server._http.config.app._app._bodies._large
    start = HEAD + b"Content-Length: 2000000\r\n\r\n" + b" " * 70_000
    with opened(served, start) as holder:
        wait_for(lambda: budget.free == 3 * 2**20 - 2_000_000)
        with opened(served, start):
            wait_for(lambda: budget.is_contended)
            for size in (0, 500_000):
                assert served.http.post(CHAT, json=padded(size)).status_code == 200
            assert budget.free == 3 * 2**20 - 2_000_000
            holder.close()
    wait_for(lambda: budget.free == 3 * 2**20 and not budget.is_contended)

    monkeypatch.setattr(bodies, "USUAL_PACE", (10**6, 1))
    monkeypatch.setattr(bodies, "CONTENDED_PACE", (1, 2**16))
    with opened(served, start) as holder:
        wait_for(lambda: budget.free < 3 * 2**20)
        assert served.http.post(CHAT, json=padded(2_000_000)).status_code == 200
        assert holder.recv(12) == b"HTTP/1.1 408"


def test_a_chunked_body_of_any_size_class_is_read_whole(llama):
    for size in (10, 100_000, 2_000_000):
        data = json.dumps(padded(size)).encode()
        chunks = (data[at : at + 50_000] for at in range(0, len(data), 50_000))
        assert llama.http.post(CHAT, content=chunks).status_code == 200


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_client_that_stops_reading_is_dropped(llama, monkeypatch, stream):
    monkeypatch.setattr(connections, "UNREAD_S", 0.2)
    body = {"prompt": [5] * 200, "max_tokens": 1, "n": 64, "prompt_logprobs": 20, "stream": stream}
    logged = len(llama.log)
    with llama.connect(CHAT, body) as connection:
        wait_for(lambda: len(llama.log) > logged)
        assert b'"index":63' not in rest_of(connection)
    assert llama.service.open_answers == 0


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses", "/tokenize"])
def test_a_body_is_utf_8_alone(llama, path):
    text = '{\n"a": "Chloé",\n"prompt": "café"}'
    for data, line in (
        (text.encode().replace("fé".encode(), b"f\xe9"), 3),
        (b"\xef\xbb\xbf" + text.encode("cp1252"), 2),
        (text.encode("utf-16"), 1),
    ):
        found = llama.http.post(path, content=data)
        assert found.status_code == 400
        assert f"not valid UTF-8: line {line} " in found.json()["error"]["message"]
    assert bodies.parse_body(text.encode("utf-8-sig")) == {"a": "Chloé", "prompt": "café"}


def marks(value):
    """The commas, colons and opening brackets that a value needs."""
    if isinstance(value, dict):
        return max(2 * len(value), 1) + sum(map(marks, value.values()))
    return max(len(value), 1) + sum(map(marks, value)) if isinstance(value, list) else 0


TEXT = st.text('\\",:[{a')
VALUES = st.recursive(
    TEXT | st.integers(), lambda x: st.lists(x) | st.dictionaries(TEXT, x), max_leaves=12
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(VALUES, st.integers(1, 9))
def test_values_are_counted_outside_strings_wherever_a_slice_ends(value, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SLICE_BYTES", size)
        assert bodies.count_values(json.dumps(value).encode()) == marks(value)


def test_too_many_values_are_refused_before_they_are_parsed(llama):
    with pytest.raises(UsageError, match="1,200,000 JSON values"):
        bodies.count_values(b"[]," * 700_000)
    found = llama.http.post(CHAT, content=b'{"a": [' + b"[]," * 700_000)
    assert found.json()["error"]["code"] == "limit_exceeded"
