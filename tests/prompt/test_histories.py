"""Generated agent histories, through real templates and through small ones with one quirk each."""

import json
import random
import re
import warnings
from itertools import count

import pytest

from tests.prompt.templates import QUIRKS
from xrun.errors import UsageError, XrunWarning
from xrun.prompt.messages import to_messages

PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
SMOLLM2, SMOLLM3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA = "llama-3.1-8b-instruct/chat_template.jinja"
CODERS = [
    f"qwen3-coder-30b-a3b/{x}" for x in ("chat_template.later.jinja", "tokenizer_config.json")
]
NEVER_THINK = [SMOLLM2, GRANITE, LLAMA, *CODERS]
TEMPLATES = [
    *QUIRKS,
    *(pytest.param(name, marks=pytest.mark.full) for name in (SMOLLM2, SMOLLM3, GRANITE)),
    *(LLAMA, *CODERS, "qwen3.8-27b/chat_template.jinja"),
]
PART = re.compile(r"(?:said|thought|path|result)\d+x")


def history(seed, calls=True, tail=""):
    """Messages as agents send them, and the lengths at which the model was asked."""
    rng, numbers = random.Random(seed), count()

    def text(kind="said"):
        return f"{kind}{next(numbers)}x{tail}"

    def say(*roles):
        content = text()
        parts = [{"type": "text", "text": content}]
        return {"role": rng.choice(roles), "content": rng.choice([content, content, parts])}

    def call(has_id):
        arguments = rng.choice([*[json.dumps({"path": text("path")})] * 4, " ", "null", None])
        identity = {"id": f"call_{rng.getrandbits(64):x}", "type": "function"} if has_id else {}
        return {**identity, "function": {"name": "read", "arguments": arguments}}

    messages = [say("system", "developer") for _ in range(rng.randrange(4))]
    messages += [say("assistant")] * (rng.random() < 0.15) + [say("user")]
    asked = []
    for _ in range(rng.randrange(1, 6)):
        asked.append(len(messages))
        messages += [say("assistant")] * (rng.random() < 0.15)
        answer = {"role": "assistant", "content": rng.choice([text(), text(), None, ""])}
        if rng.random() < 0.5:
            answer[rng.choice(["reasoning", "reasoning_content"])] = text("thought")
        messages.append(answer)
        if calls and rng.random() < 0.6:
            has_ids = rng.random() < 0.8
            answer["tool_calls"] = [call(has_ids) for _ in range(rng.choice([1, 1, 2, 3]))]
            for each in rng.sample(answer["tool_calls"], len(answer["tool_calls"])):
                result = rng.choice([*[text("result")] * 5, None])
                messages.append({"role": "tool", "tool_call_id": each.get("id"), "content": result})
        else:
            messages.append(say("user"))
        messages += [say("user", "system", "developer") for _ in range(rng.choice([0, 0, 1, 2]))]
    return messages, [*asked, len(messages)]


def prompt(tokenizer, messages, **variables):
    """The tokens, and what the user is told."""
    with warnings.catch_warnings(record=True, action="always", category=XrunWarning) as told:
        tokens = tokenizer.encode_chat(to_messages(messages), variables)
    return tokens, [str(each.message) for each in told]


@pytest.fixture(params=[range(5), pytest.param(range(5, 25), marks=pytest.mark.full)], ids=str)
def seeds(request):
    return request.param


def cases(name, seeds):
    calls = name != SMOLLM2  # It has no form of call, and such a history is refused.
    for seed in seeds:
        yield seed, calls, {"tools": TOOLS} if calls and seed % 4 else {}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_reaches_the_prompt_once(named, name, seeds):
    tokenizer = named(name)
    for seed, calls, variables in cases(name, seeds):
        messages, _ = history(seed, calls)
        tokens, told = prompt(tokenizer, messages, **variables)
        parts = PART.findall(json.dumps(messages))
        if name in NEVER_THINK and any("thought" in part for part in parts):
            assert "leaves out past reasoning" in told.pop()
            parts = [part for part in parts if "thought" not in part]
        shown = PART.findall(tokenizer.transformers.decode(tokens))
        assert (sorted(shown), told) == (sorted(parts), []), seed
        said = [part for part in parts if "said" in part]
        assert [part for part in shown if "said" in part] == said, seed


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_prompt_begins_the_next(named, name, seeds):
    tokenizer = named(name)
    for seed, calls, variables in cases(name, seeds):
        messages, asked = history(seed, calls)
        whole, _ = prompt(tokenizer, messages, **variables)
        for length in asked:
            tokens, _ = prompt(tokenizer, messages[:length], **variables)
            boundary = tokenizer.boundary(tokens, to_messages(messages[:length]), variables)
            assert len(tokens) - 40 < boundary
            assert whole[:boundary] == tokens[:boundary], seed


@pytest.mark.parametrize("name", TEMPLATES)
def test_rewritten_text_stays_text(named, name):
    tokenizer = named(name)
    added = tokenizer.transformers.added_tokens_decoder
    spellings = "".join([token.content for token in added.values() if token.special][-3:])
    for seed, calls, variables in cases(name, range(5)):
        found = [
            prompt(tokenizer, history(seed, calls, tail)[0], **variables)[0]
            for tail in ("", spellings)
        ]
        harmless, spelt = ([token for token in tokens if token in added] for tokens in found)
        assert spelt == harmless, seed


@pytest.mark.full
def test_calls_are_refused_where_the_model_has_no_form_for_them(named):
    call = {"function": {"name": "read"}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    with pytest.raises(UsageError, match="leave out the tool calls"):
        prompt(named(SMOLLM2), messages)
