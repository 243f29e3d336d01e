import json

import pytest

from xrun.engine.engine import Engine


def test_the_plan_is_shown_without_loading(xrun, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("weights were loaded"))
    options = ("--quantization", "INT4", "--dtype", "half", "--max_model_len=1K", "--batch-size", 3)
    code, out, _ = xrun("plan", *options)
    lines = [line.split() for line in out.splitlines()]
    assert code == 0
    assert ["Context", "1,024", "tokens"] in lines
    assert ["Batch", "size", "3"] in lines
    assert "q_proj×2" in out

    plan = json.loads(xrun("plan", *options, "--json")[1])
    assert (plan["quantization"], plan["dtype"], plan["max_model_len"]) == ("int4", "float16", 1024)
    monkeypatch.undo()
    brief = json.loads(xrun("chat", "Hi", *options, "--json", "--max-tokens", 1)[1])["plan"]
    assert brief.items() <= plan.items()


def test_a_plan_for_a_named_card_shows_drafts_state_and_reuse(xrun, trained):
    options = ("--card", "B70", "--dtype", "bfloat16", "--max-num-seqs", 1)
    code, out, _ = xrun("plan", *options, "--mtp", 2, model=trained.folder)
    assert code == 0
    for row in (
        "Arc Pro B70",
        "mtp, 2 draft tokens in each step, reading a 4-bit",
        "  recurrent state ",
    ):
        assert row in out
    assert "each with a snapshot" in out

    out = xrun("plan", *options, "--no-enable-prefix-caching")[1]
    lines = [line.split() for line in out.splitlines()]
    assert ["Speculative", "decoding", "none"] in lines
    assert ["Prefix", "caching", "off"] in lines
    assert "recurrent" not in out

    code, _, err = xrun("plan", "--card", "4090")
    assert code == 2
    assert "b70" in err
