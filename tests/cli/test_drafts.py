"""What a user sees of drafts: the same answer, and their statistics."""

import json

import pytest

from tests.support.oracle import reference_tokens
from tests.support.tiny import CORPUS
from xrun import load
from xrun.engine.engine import Engine

PROMPT = CORPUS[:35]


@pytest.fixture
def updates(monkeypatch):
    step, seen = Engine.step, []

    def record(engine, ahead):
        new = step(engine, ahead)
        seen.extend(update for update in new if update.tokens)
        return new

    monkeypatch.setattr(Engine, "step", record)
    return seen


def test_statistics_show_acceptance_by_position(xrun, trained, updates):
    options = ("--raw", PROMPT, "--temperature", 0, "--max-tokens", 30, "--json")
    code, out, err = xrun("chat", *options, "--mtp", 3, model=trained.folder)
    speculation, steps = json.loads(out)["speculation"], updates[1:]
    # A step gives one token more than it accepts.
    runs = [len(step.tokens) - 1 for step in steps if step.drafted]
    shares = [sum(run > position for run in runs) / len(runs) for position in range(3)]
    assert code == 0
    assert speculation == {
        "method": "mtp",
        "drafted": sum(step.drafted for step in steps),
        "accepted": 29 - len(steps),
        "acceptance_by_position": shares,
        "tokens_per_step": 29 / len(steps),
    }
    assert 0 < speculation["accepted"] < speculation["drafted"]
    assert f"(by position {shares[0]:.0%} " in err
    assert f"{29 / len(steps):.2f} tokens a step" in err


def test_a_stop_string_inside_an_accepted_run_cuts_as_without_drafts(trained, updates):
    llm = load(trained.folder, backend="torch", mtp=3, max_num_seqs=1)
    tokenizer = llm.tokenizer.transformers
    tokens = reference_tokens(trained.folder, tokenizer.encode(PROMPT), 16)
    texts = [tokenizer.decode(tokens[:end]) for end in range(len(tokens) + 1)]
    cut_inside = 0
    for end in range(2, len(tokens)):
        stop = texts[end][len(texts[end - 1]) - 1 :]  # It spans two tokens.
        count = next(count for count, text in enumerate(texts) if stop in text)
        updates.clear()
        completion = llm.generate(PROMPT, raw=True, temperature=0, max_tokens=16, stop=stop)
        assert completion.token_ids == tokens[:count]
        assert completion.text == texts[-1].partition(stop)[0]
        assert (completion.finish_reason, completion.usage.completion_tokens) == ("stop", count)
        assert completion.speculation.accepted < count
        cut_inside += sum(len(update.tokens) for update in updates) > count
    assert cut_inside >= 3
