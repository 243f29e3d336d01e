"""A schema that runs away is refused, or ends its own answer, and all else goes on."""

import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.answer.grammar.test_schema import FAULT, allowed, completion_of, plain, vocabulary_of
from xrun.answer.grammar import bounded, matcher
from xrun.answer.grammar.call_grammar import call_grammar
from xrun.answer.grammar.constraint import AnswerConstraint
from xrun.answer.grammar.schema import check_schema
from xrun.answer.vocabulary import Vocabulary
from xrun.errors import RunError, UsageError
from xrun.io.sandbox import LimitError, Quota, Sandbox
from xrun.settings import Settings

TIGHT = Quota(seconds=0.3, mib=48, niceness=1)
# llguidance compiles this at once. A mask within the string then runs away, despite its own limits.
_STRING = {"type": "string", "allOf": [{"pattern": f"^(x|y.*b{n}.*)$"} for n in range(40)]}
LATE = {"type": "array", "prefixItems": [{"type": "boolean"}, _STRING]}


@pytest.fixture(autouse=True)
def tight(monkeypatch):
    monkeypatch.setattr(bounded, "FULL", TIGHT)
    monkeypatch.setattr(matcher, "_FULL_MASK", TIGHT)


@pytest.fixture(scope="module")
def vocabulary(byte_level):
    return vocabulary_of(byte_level)


def chain(length, link, last):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": links | {f"d{length}": last}, "properties": {"a": {"$ref": "#/$defs/d0"}}}


def says(constraint, tokens):
    for token in tokens:
        if not constraint.masks([])[0][token // 32] >> token % 32 & 1:
            return False
        constraint.advance([token])
    return True


RUNAWAYS = {
    "references": chain(9000, lambda link: link, {"type": "null"}),
    "patterns": {"properties": {"a": {"allOf": [{"pattern": f"b{n}"} for n in range(45)]}}},
    "rewriting": {  # xrun's own rewriting tries each way to name a key.
        "$defs": {"key": {"anyOf": [{"$ref": "#/$defs/key"}] * 20_000}},
        "propertyNames": {"$ref": "#/$defs/key"},
        "type": "object",
    },
}

# In a format that spells out parameters, each one with a reference gets a copy of the schema.
COPIED = {
    "$defs": {"a": {"type": "integer", "description": "long " * 100_000}},
    "properties": {f"p{n}": {"$ref": "#/$defs/a", "title": str(n)} for n in range(900)},
}


@pytest.mark.parametrize("kind", RUNAWAYS)
def test_a_runaway_schema_is_refused_with_its_limit(kind):
    with pytest.raises(UsageError, match=r"compiling it (takes over|nests deeper).*limit"):
        Settings(schema=RUNAWAYS[kind])
    with patch.object(Sandbox, "call") as call, pytest.raises(UsageError, match="limit"):
        Settings(schema=RUNAWAYS[kind])
    assert not call.called


@pytest.mark.parametrize(
    ("call_format", "schema"),
    [
        ("hermes", RUNAWAYS["references"]),
        ("qwen3_coder", COPIED),
    ],
)
def test_so_is_a_runaway_tool(vocabulary, call_format, schema):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    with pytest.raises(UsageError, match="which is the limit"):
        call_grammar(vocabulary.controls, call_format, tools, required=True, parallel=True)


def test_required_names_count_as_properties_once(monkeypatch):
    monkeypatch.setattr(bounded, "FULL", TIGHT._replace(seconds=5))
    names = [f"name{n}" for n in range(20_000)]
    schema = {"type": "object", "properties": dict.fromkeys(names[:10], True), "required": names}
    with pytest.raises(UsageError, match="has 20,000 properties, and the limit is 5,000"):
        check_schema(schema)


def test_an_ordinary_schema_does_not_wait_for_a_heavy_one(vocabulary):
    with ThreadPoolExecutor(1) as pool, bounded._full_quota:
        work = pool.submit(AnswerConstraint, vocabulary, None, schema={"enum": ["unseen"]})
        assert work.result(timeout=60).masks([])


def test_a_runaway_mask_ends_its_own_answer_alone(byte_level, vocabulary):
    failing, other = (AnswerConstraint(vocabulary, None, schema=LATE) for _ in range(2))
    tokens = [*plain(byte_level, '[true, "'), *vocabulary.stop_ids]
    failing.advance(tokens[:-1])
    assert allowed(failing.masks([])[0]) == list(vocabulary.stop_ids)
    failing.advance(tokens[-1:])
    completion = completion_of(byte_level, tokens, "stop", failing)
    assert completion.finish_reason == "error"
    assert "finding the next tokens takes over" in completion.error
    assert says(other, plain(byte_level, "[]"))
    assert other.is_complete()


def test_a_mask_that_needs_the_full_quota_is_the_same(byte_level, vocabulary):
    usual, moved = (AnswerConstraint(vocabulary, None, schema=FAULT) for _ in range(2))
    tokens, receive = plain(byte_level, '{"where": "ab", "level": null}'), Sandbox.receive
    for at, token in enumerate(tokens):
        expected = allowed(usual.masks([])[0])
        breaches = [LimitError("takes too long")] if at == 5 else []

        def breaching(sandbox, breaches=breaches):
            if breaches:
                raise breaches.pop()
            return receive(sandbox)

        with patch.object(Sandbox, "receive", breaching):
            masks = moved.masks(tokens[at : at + 1])
        assert allowed(masks[0]) == expected
        assert len(masks) == (2 if at < 5 else 1)  # A slow matcher takes no drafts.
        usual.advance([token])
        moved.advance([token])
    assert moved.is_complete()


def test_look_aheads_hold_a_password(byte_level):
    # The lexer's work for a mask grows with the number and the length of the tokens.
    chance, tokenizer = random.Random(0), deepcopy(byte_level.transformers)
    tokenizer.add_tokens(["".join(chance.choices("aQ7_é中", k=40)) for _ in range(300)])
    source = SimpleNamespace(name="long tokens", backend=tokenizer.backend_tokenizer)
    vocabulary = Vocabulary(source, len(tokenizer), byte_level.stop_ids({}, {}))
    schema = {"type": "string", "pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,64}$"}
    words = {"the sky is B1ue": True, "the sky is blue 1": False, "aB1": False, "aB1" * 22: False}
    for word, fits in words.items():
        constraint = AnswerConstraint(vocabulary, None, schema=schema)
        assert says(constraint, plain(byte_level, json.dumps(word))) == fits
        assert constraint.error is None


def test_sandboxes_that_were_killed_are_made_again(byte_level, vocabulary):
    running = AnswerConstraint(vocabulary, None, schema=FAULT)
    killed = bounded.root(), vocabulary._loaded().sandbox, running.grammars[0].sandbox
    os.killpg(bounded.root().fork().call(None, os.getpgrp), signal.SIGKILL)
    assert all(sandbox._is_readable(60) for sandbox in killed)
    assert not says(running, plain(byte_level, '{"where": ""'))
    running.advance(list(vocabulary.stop_ids))
    assert "has ended" in running.error
    assert not running.passed_limit
    check_schema({"const": "after the kill"})
    assert says(AnswerConstraint(vocabulary, None, schema=FAULT), plain(byte_level, '{"where": ""'))


def test_only_heavy_work_has_a_low_priority():
    sandbox = bounded.root().fork()
    usual = sandbox.call(bounded.QUICK, os.nice, 0)
    assert sandbox.call(TIGHT, os.nice, 0) == min(usual + 1, 19)
    assert sandbox.fork().call(bounded.QUICK, os.nice, 0) == usual


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ((bytearray, 2**26), LimitError, "48 MiB"),
        ((sum, range(10**12)), LimitError, "0.3 s"),
        ((json.loads, "[" * 10**5), LimitError, "stack"),
        ((int, "a"), RunError, "ValueError"),
    ],
)
def test_each_limit_is_named(call, error, message):
    with pytest.raises(error, match=message):
        bounded.root().fork().call(TIGHT, *call)


def test_a_result_may_take_all_the_memory_that_is_allowed():
    assert len(bounded.root().fork().call(TIGHT._replace(seconds=9), bytes, 2**25)) == 2**25


def test_a_sandbox_is_light_and_ends_with_its_program():
    script = (
        "import os; from xrun.answer.grammar.bounded import root; fork = root().fork();"
        "print(fork.call(None, eval, \"{'torch', 'numpy'} & {*__import__('sys').modules}\"));"
        "print(fork.call(None, os.getppid))"
    )
    command = [sys.executable, "-W", "error", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    heavy, pid = done.stdout.split()
    assert (heavy, done.stderr) == ("set()", "")
    assert not Path(f"/proc/{pid}").exists()
