"""A heavy schema holds no thread that other requests need, and passing a limit is a 400."""

import asyncio
from functools import partial

import pytest

from tests.answer.test_bounds import LATE, TIGHT
from tests.serve.served import data_lines, user, wait_for
from xrun.answer.grammar import bounded, matcher
from xrun.answer.grammar.schema import check_schema
from xrun.cli.chat.remote_model import RemoteModel
from xrun.client import Client
from xrun.errors import UsageError
from xrun.serve.workers import Workers
from xrun.settings import Settings

LINKS = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}
CHAIN = {"$defs": LINKS | {"9000": {"type": "null"}}, "$ref": "#/$defs/0"}


def test_an_ordinary_schema_passes_any_number_of_heavy_ones():
    workers = Workers(lambda: False)

    async def check(schema):
        with workers.serving():
            await workers.run(partial(check_schema, schema))

    async def main():
        with bounded._full_quota:  # as if another were being compiled
            heavy = [asyncio.create_task(check(CHAIN)) for _ in range(8)]
            await asyncio.wait_for(asyncio.create_task(check({"const": "ordinary"})), 60)
        return await asyncio.gather(*heavy, return_exceptions=True)

    assert [type(error) for error in asyncio.run(main())] == [UsageError] * 8
    workers.close()


def test_a_check_for_xrun_chat_leaves_the_light_threads_too(llama, monkeypatch):
    may_wait = []

    def work(quota):
        may_wait.append(not bounded._quick_only.get())

    monkeypatch.setattr(llama.llm, "count", lambda *_: bounded.Bounded(work)() or 1)
    assert RemoteModel(Client(llama.url)).count(user("Hi"), Settings()) == 1
    assert may_wait == [False]


@pytest.fixture
def runaway(monkeypatch):
    """A schema that compiles, and whose masks pass their limit within the answer."""
    monkeypatch.setattr(matcher, "_FULL_MASK", TIGHT)
    return LATE | {"minItems": 2}


def test_a_limit_in_mid_answer_is_a_400(llama, runaway):
    reply = llama.chat(guided_json=runaway)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "limit_exceeded")
    assert "finding the next tokens takes over" in error["message"]
    body = {"input": "Hi", "guided_json": runaway, "stream": True}
    *_, error, failed = data_lines(llama.http.post("/v1/responses", json=body).text)
    assert error["error"]["type"] == "invalid_request_error"
    assert failed["response"]["error"]["code"] == "invalid_prompt"


def test_xrun_chat_gets_the_record_of_such_an_answer(llama, runaway):
    model = RemoteModel(Client(llama.url))
    stream = model.start(model.prepare(user("Hi"), Settings(schema=runaway)))
    completion = stream.wait()
    stream.close()
    assert "finding the next tokens takes over" in completion.error


def test_large_grammars_of_open_requests_share_a_budget(serve, tiny, monkeypatch):
    def large(count):
        return {"type": "string", "pattern": f"^(a{{1000}}){{{count}}}$"}

    def status(schema):
        return served.chat(guided_json=schema, max_tokens=1).status_code

    monkeypatch.setattr("xrun.serve.limits.MOST_GRAMMAR_BYTES", 1)
    served = serve(tiny("llama"), max_model_len=4096)
    body = {"messages": user("Hi"), "guided_json": large(20), "stream": True}
    with served.http.stream("POST", "/v1/chat/completions", json=body):
        assert [status(x) for x in (large(21), large(20), {"type": "boolean"})] == [429, 200, 200]
    wait_for(lambda: not served.service.streams)
    assert status(large(21)) == 200
