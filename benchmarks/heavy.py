"""The heavy inputs of benchmarks.neighbours, and the process that sends them."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from xrun.serve.connections import raise_file_limit

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
PATIENCE_S = 1800
HOLD_S = 2  # how long a connection stays open after its last byte
Body = dict[str, Any]


class Client(NamedTuple):
    port: int
    answer_tokens: int = 0  # of a long answer
    turn: int = 0  # Each turn's input differs, so that no cache has seen it.

    def post(self, path: str, data: bytes, keep: bool = False) -> tuple[int, bytes]:
        """The status, or 0 if there was no whole reply."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("POST", path, data)
            reply, kept = connection.getresponse(), b""
            while piece := reply.read(2**20):
                kept += piece if keep else b""
            return reply.status, kept
        return 0, b""

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)


Send = Callable[[], str]  # Sends an input, and returns the statuses of the replies.


class Heavy(NamedTuple):
    build: Callable[[Client], Send]
    outcomes: tuple[str, ...] = ("200", "400")  # the acceptable statuses
    is_long: bool = False  # A long input takes a real model minutes, so it is sent once.


def posting(bodies: Callable[[Client], Iterator[Body]], path: str = CHAT) -> Callable[..., Send]:
    def build(client: Client) -> Send:
        built = [json.dumps(each).encode() for each in bodies(client)]
        return lambda: ", ".join(sorted({str(client.post(path, each)[0]) for each in built}))

    return build


def with_schema(client: Client, schema: Body) -> Body:
    named = {"name": "answer", "schema": schema | {"title": f"Turn {client.turn}"}}
    return HI | {"response_format": {"type": "json_schema", "json_schema": named}}


def tool(name: str, properties: Body) -> Body:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def ref_chain(client: Client) -> Iterator[Body]:
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)}
    last = {"4000": {"type": "integer", "maximum": client.turn}}
    yield with_schema(client, {"$defs": links | last, "$ref": "#/$defs/0"})


def patterns(client: Client) -> Iterator[Body]:
    every = [{"pattern": f"a{n}"} for n in range(client.turn, client.turn + 40)]
    yield with_schema(client, {"type": "string", "allOf": every})


def lookaheads(client: Client) -> Iterator[Body]:
    pattern = rf"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{{8,{64 + client.turn}}}$"
    yield with_schema(client, {"type": "string", "pattern": pattern})


def required_names(client: Client) -> Iterator[Body]:
    names = [f"name{client.turn}_{n}" for n in range(20_000)]
    yield with_schema(client, {"type": "object", "required": names})


def required_tools(client: Client) -> Iterator[Body]:
    properties = {f"p{client.turn}_{n}": {"type": "integer"} for n in range(500)}
    yield HI | {"tools": [tool(f"t{n}", properties) for n in range(60)], "tool_choice": "required"}


def text_parts(client: Client) -> Iterator[Body]:
    parts = [{"type": "text", "text": "word " * 30}] * 60_000
    yield {"messages": [{"role": "user", "content": parts}]}


def empty_lists(client: Client) -> Iterator[Body]:
    yield HI | {"padding": [[]] * 590_000}


def guesses(client: Client) -> Iterator[Body]:
    for number in range(41):
        yield {"prompt": f"My PIN is {client.turn}{number}", "max_tokens": 1, "cache_salt": "bob"}


def prompt_logprobs(client: Client) -> Iterator[Body]:
    prompt = f"{client.turn} " + "The quick brown fox jumps over the lazy dog. " * 20
    yield {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 20, "n": 64}


def long_call(client: Client) -> Iterator[Body]:
    text = {"type": "string", "pattern": f"^( word){{{client.answer_tokens}}}$"}
    forced = {"tools": [tool("write", {"text": text})], "tool_choice": "required"}
    yield HI | forced | {"max_tokens": client.answer_tokens}


def invalid_bytes(client: Client) -> Iterator[Body]:
    # No vocabulary has this private character, so its last token is one continuation byte.
    rare = {"prompt": "\U0010fffd", "add_special_tokens": False}
    _, reply = client.post("/tokenize", json.dumps(rare).encode(), keep=True)
    bias = {json.loads(reply)["tokens"][-1]: 100}
    yield HI | {"logit_bias": bias, "max_tokens": client.answer_tokens}


def unfinished(count: int, body_bytes: int) -> Callable[[Client], Send]:
    """Connections that send all but the last byte of a body, or nothing at all."""

    def build(client: Client) -> Send:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {body_bytes}\r\n\r\n"
        data = memoryview(head.encode() + b" " * (body_bytes - 1) if body_bytes else b"")

        def send() -> str:
            with ExitStack() as stack:
                sent = {stack.enter_context(client.connect()): 0 for _ in range(count)}
                end = time.monotonic() + HOLD_S
                while time.monotonic() < end:
                    for connection in (each for each in sent if sent[each] < len(data)):
                        connection.setblocking(False)
                        with suppress(OSError):  # The server takes no more for now, or hung up.
                            sent[connection] += connection.send(data[sent[connection] :])
                            end = time.monotonic() + HOLD_S
                    time.sleep(0.01)
            return "none"

        return send

    return build


INPUTS = {
    "ref-chain": Heavy(posting(ref_chain)),
    "patterns": Heavy(posting(patterns)),
    "text-parts": Heavy(posting(text_parts)),
    "required-names": Heavy(posting(required_names)),
    "required-tools": Heavy(posting(required_tools)),
    "empty-lists": Heavy(posting(empty_lists), ("200",)),
    "silent-connections": Heavy(unfinished(1030, 0), ("none",)),
    "unfinished-bodies": Heavy(unfinished(24, 32 * 2**20), ("none",)),
    "guesses": Heavy(posting(guesses, TEXT), ("200",)),
    "prompt-logprobs": Heavy(posting(prompt_logprobs, TEXT), ("200",)),
    "lookaheads": Heavy(posting(lookaheads)),
    "long-call": Heavy(posting(long_call), ("200",), is_long=True),
    "invalid-bytes": Heavy(posting(invalid_bytes), ("200",), is_long=True),
}


def obey(pipe: Connection) -> None:
    """Build the input that the pipe names, reply "built", and send it after "go"."""
    raise_file_limit(2048)
    while True:
        name, client = pipe.recv()
        send = INPUTS[name].build(client)
        pipe.send("built")
        pipe.recv()
        pipe.send(send())
