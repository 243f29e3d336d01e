import json

import pytest

from xrun.engine.loop import Engine


def test_the_plan_is_shown_without_loading(xrun, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("weights were loaded"))
    options = ("--quantization", "INT4", "--dtype", "half", "--max_model_len=1K", "--batch-size", 3)
    code, out, _ = xrun("plan", *options)
    lines = [line.split() for line in out.splitlines()]
    assert code == 0
    assert ["Context", "1,024", "tokens"] in lines
    assert ["Slots", "3"] in lines
    assert "q_proj×2" in out

    plan = json.loads(xrun("plan", *options, "--json")[1])
    assert (plan["quantization"], plan["dtype"], plan["max_model_len"]) == ("int4", "float16", 1024)
    monkeypatch.undo()
    brief = json.loads(xrun("chat", "Hi", *options, "--json", "--max-tokens", 1)[1])["plan"]
    assert brief.items() <= plan.items()
