"""Schemas, tools and log-probabilities through a whole model."""

import json
import shutil

import jsonschema
import pytest

import xrun
from tests.support.oracle import reference_logits
from tests.support.tiny import CHAT_TEMPLATE
from xrun.api import LLM
from xrun.engine.sequence import Sequence
from xrun.options import EngineOptions
from xrun.settings import Settings

SCHEMA = {
    "type": "array",
    "items": {"enum": ["the sky is blue", "the sky is red", 7]},
    "minItems": 3,
    "maxItems": 4,
}
TOOLS = [{"type": "function", "function": {"name": "now"}}]
AT = {"type": "object", "properties": {"at": SCHEMA}, "required": ["at"]}
LOOK = [{"type": "function", "function": {"name": "look", "parameters": AT}}]
# It offers tools in Qwen's JSON format, and opens the reasoning when it is asked to think.
TEMPLATE = (
    '{% if tools %}{{ tools | tojson }}<tool_call>{"arguments": {} }</tool_call>{% endif %}'
    + CHAT_TEMPLATE
    + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
)
OPTIONS = {"backend": "torch", "max_num_seqs": 2, "max_model_len": 512}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen3"), tmp_path_factory.mktemp("structured") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return xrun.load(folder, **OPTIONS)


@pytest.fixture(scope="module")
def drafting(folder):
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    return xrun.load(folder, speculative_config=ngram, **OPTIONS)


def begin_with(monkeypatch, tokens):
    """A tiny model can neither think nor call, so its first tokens are chosen for it."""
    extend = Sequence.extend

    def scripted(sequence, samples):
        rest = tokens[len(sequence.tokens) - len(sequence.request.prompt) :]
        return extend(sequence, [*rest, *samples[len(rest) :]][: len(samples)])

    monkeypatch.setattr(Sequence, "extend", scripted)


@pytest.mark.parametrize("think", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_random_model_validates_with_and_without_drafts(llm, drafting, monkeypatch, think):
    if think:
        begin_with(monkeypatch, llm.tokenizer.encode("Air</think>"))
    prompts = ["Why?", json.dumps(SCHEMA["items"]["enum"] * 2)]
    chosen = {"schema": SCHEMA, "think": think, "temperature": 1, "seed": 3}
    plain, drafted = (model.generate_many(prompts, **chosen) for model in (llm, drafting))
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert sum(each.speculation.accepted for each in drafted) > 0
    for each in drafted:
        jsonschema.validate(json.loads(each.text), SCHEMA)
        assert (each.finish_reason, each.schema_incomplete) == ("stop", False)
        assert each.reasoning == ("Air" if think else None)


@pytest.mark.parametrize("think", [False, True])
def test_max_tokens_leaves_the_schema_incomplete(llm, think):
    completion = llm.generate("Why?", schema=SCHEMA, think=think, max_tokens=3)
    assert (completion.finish_reason, completion.schema_incomplete) == ("length", True)


def test_logprobs_are_the_models_own_under_a_schema_with_drafts(drafting, folder):
    chosen = {"schema": SCHEMA, "think": False, "logprobs": 2}
    prompt = drafting.encode("Why?", **chosen)
    completion = drafting.generate("Why?", **chosen)
    logits = reference_logits(folder, prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
    rows = logits.log_softmax(-1)
    for entry, token, row in zip(completion.logprobs, completion.token_ids, rows, strict=True):
        found = [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        assert found == pytest.approx([row[token].item(), *row.topk(2).values.tolist()], abs=1e-3)
    assert "".join(each["token"] for each in completion.logprobs) == f"{completion}<|im_end|>"
    assert drafting.generate("Why?", max_tokens=1).logprobs is None


def test_a_call_is_read_only_when_tools_are_offered(llm, monkeypatch):
    output = 'Wait.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    begin_with(monkeypatch, llm.tokenizer.encode(f"{output}<|im_end|>"))
    stream = llm.stream("When?", tools=TOOLS)
    assert ("".join(stream), stream.completion.finish_reason) == ("Wait.", "tool_calls")
    assert stream.message["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}
    assert '"now"' in llm.tokenizer.decode(llm.encode("When?", tools=TOOLS))
    assert llm.encode("When?", tools=TOOLS, tool_choice="none") == llm.encode("When?")
    unread = llm.generate("When?", tools=TOOLS, tool_choice="none")
    assert (unread.text, unread.tool_calls, unread.finish_reason) == (output, [], "stop")


AFTER_BUDGET = {
    "text": {"max_tokens": 30},
    "schema": {"schema": SCHEMA},
    "required": {"tools": LOOK, "tool_choice": "required", "parallel_tool_calls": False},
    "named": {
        "tools": LOOK + TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "look"}},
    },
}
QUICK_CASES = {("text", 0), ("schema", 5), ("named", 5)}


@pytest.mark.parametrize(
    ("kind", "budget"),
    [
        pytest.param(kind, budget, marks=() if (kind, budget) in QUICK_CASES else pytest.mark.full)
        for kind in AFTER_BUDGET
        for budget in (0, 5)
    ],
)
def test_a_budget_ends_in_the_same_answer_with_and_without_drafts(llm, drafting, kind, budget):
    chosen = AFTER_BUDGET[kind]
    prompt = 'a\n{"name": "look", "arguments": {"at": ["the sky is blue", "the sky is red", 7]}}'
    how = {"think": True, "thinking_budget": budget, "temperature": 1, "seed": 3, **chosen}
    plain, drafted = (model.generate(prompt, **how) for model in (llm, drafting))
    assert drafted.token_ids == plain.token_ids
    closing = llm.tokenizer.encode("\n</think>")
    assert drafted.token_ids[budget : budget + 2] == closing
    assert (drafted.unanswered, drafted.schema_incomplete) == (False, False)
    if "schema" in chosen:
        jsonschema.validate(json.loads(drafted.text), SCHEMA)
    if "tools" in chosen:
        (call,) = drafted.tool_calls
        assert (drafted.text, drafted.finish_reason) == ("", "tool_calls")
        assert drafted.speculation.accepted > 0
        jsonschema.validate(json.loads(call["function"]["arguments"])["at"], SCHEMA)


def allowed_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def may_say(llm, text, **chosen):
    constraint = llm.prepare("When?", Settings(think=False, **chosen)).constraint
    tokens = llm.tokenizer.encode(f"{text}<|im_end|>")
    masks = constraint.masks(tokens)
    pairs = zip(masks, tokens, strict=False)
    return all(mask is None or mask[token // 32] >> token % 32 & 1 for mask, token in pairs)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_called_though_all_are_shown(llm, mode):
    chosen = {"tools": LOOK + TOOLS, "tool_choice": allowed_tools(mode, "now")}
    now = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    look = now.replace('"now"', '"look"').replace("{}", '{"at": [7, 7, 7]}')
    assert llm.encode("When?", **chosen) == llm.encode("When?", tools=LOOK + TOOLS)
    assert may_say(llm, f"{now}\n{now}", **chosen)
    assert not may_say(llm, look, **chosen)
    assert may_say(llm, look, tools=LOOK + TOOLS, tool_choice="required")
    assert may_say(llm, "Soon.", **chosen) == (mode == "auto")


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (allowed_tools("auto", "now", "then"), "'then', which is not among the tools"),
        (allowed_tools("none", "now"), "auto or required"),
        (allowed_tools("auto", 7), "a list of functions"),
        (allowed_tools("required"), "needs a tool to call"),
        ({"type": "allowed_tools"}, "needs a mode"),
    ],
)
def test_faulty_allowed_tools_are_refused(llm, choice, cause):
    with pytest.raises(xrun.UsageError, match=cause):
        llm.check("When?", tools=TOOLS, tool_choice=choice)


def test_a_stop_token_that_could_cut_the_json_is_refused(llm):
    with pytest.raises(xrun.UsageError, match="could cut the schema's JSON"):
        llm.check("Why?", schema=SCHEMA, stop_token_ids=llm.tokenizer.encode("]"))
    harmless = llm.tokenizer.encode("\n<|im_end|><|im_start|>")
    done = llm.generate("Why?", schema=SCHEMA, stop_token_ids=harmless, think=False)
    jsonschema.validate(json.loads(done.text), SCHEMA)


def test_token_ids_take_no_thinking_budget(llm):
    with pytest.raises(xrun.UsageError, match=r"Token ids pass no chat template.*thinking_budget"):
        llm.check([40, 41], thinking_budget=3)


def test_a_required_call_that_is_cut_says_so(llm):
    done = llm.generate("When?", tools=LOOK, tool_choice="required", think=False, max_tokens=20)
    assert (done.finish_reason, done.tool_calls, done.schema_incomplete) == ("length", [], True)


def test_a_stream_gives_each_call_when_it_is_whole(llm, monkeypatch):
    call = '<tool_call>{"name": "now"}</tool_call>'
    begin_with(monkeypatch, llm.tokenizer.encode(f"a</think>b{call}c{call}<|im_end|>"))
    stream = llm.stream("When?", tools=TOOLS, think=True)
    events = [(event, stream.completion) for event in stream.events()]
    kinds = [xrun.Reasoning, xrun.Text, xrun.ToolCall, xrun.Text, xrun.ToolCall]
    assert [(type(event), done) for event, done in events] == [(kind, None) for kind in kinds]
    assert [events[2][0].call, events[4][0].call] == stream.completion.tool_calls


@pytest.mark.parametrize(
    "chosen", [{"schema": {"not": {}}}, {"tools": TOOLS}, {"tool_choice": "required"}]
)
def test_a_refusal_comes_before_the_weights(tiny, monkeypatch, chosen):
    monkeypatch.delattr("xrun.api.Engine")
    with pytest.raises(xrun.UsageError):
        LLM(EngineOptions(model=str(tiny("qwen3")), **OPTIONS)).generate("Why?", **chosen)
