"""Thinking models, from the API to the conversation, and what each turn has to read again.

A tiny model cannot think, so its samples are replaced by a script. The engine still reads every
token, and what the model would have said is kept, to compare with a run that reuses nothing.
"""

import functools
import json
import shutil
from itertools import pairwise
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.support.real_files import real_file
from xrun import UsageError, load
from xrun.engine.engine import Engine
from xrun.engine.sequence import Sequence

TEMPLATE = r"""
{%- if reasoning_effort | default('low') not in ('low', 'high') %}
    {{- raise_exception('The effort is low or high.') }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.role == 'assistant' and preserve_thinking %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {{- '\n</think>\n\n' if enable_thinking is false else '' }}
{%- endif %}"""
THOUGHT, ANSWER = "The air scatters light.", "Blue."
OUTPUT = f"{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>"
QUESTIONS = ["Why is the sky blue?", "And in the evening?", "Is </think> a tag?", "Why?", "Thanks."]


def full(value):
    return pytest.param(value, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    def with_template(family, template):
        folder = shutil.copytree(tiny(family), tmp_path_factory.mktemp(family) / "model")
        (folder / "chat_template.jinja").write_text(template)
        return folder

    @functools.cache
    def get(kind):
        if kind == "real":
            template = real_file("qwen3.8-27b/chat_template.jinja").read_text()
            return with_template("qwen3_5", template)
        return with_template({"attention": "qwen3", "recurrent": "qwen3_5"}[kind], TEMPLATE)

    return get


@pytest.fixture
def model(models, request):
    return models(getattr(request, "param", "attention"))


@pytest.fixture
def script(model, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(model)
    script = SimpleNamespace(output=OUTPUT, samples=[], prompts=[], read=[], interrupt=None)
    extend, step = Sequence.extend, Engine.step

    def say_the_script(sequence, samples):
        script.samples.append(samples)
        said = len(sequence.tokens) - len(sequence.request.prompt)
        if not said:
            script.prompts.append(list(sequence.request.prompt))
        return extend(sequence, [tokenizer.encode(script.output)[said]])

    def count_prefill(engine, ahead):
        updates = step(engine, ahead)
        script.read += [(update.request_id, update.prefilled) for update in updates]
        if len(script.samples) == script.interrupt:
            script.interrupt = None
            raise KeyboardInterrupt
        return updates

    monkeypatch.setattr(Sequence, "extend", say_the_script)
    monkeypatch.setattr(Engine, "step", count_prefill)
    script.tokenizer = tokenizer
    return script


@pytest.fixture
def converse(xrun, model, monkeypatch):
    def run(questions, *arguments):
        typed = iter(questions)

        def type_a_line():
            for line in typed:
                return line
            raise EOFError

        monkeypatch.setattr("xrun.cli.chat.command.stdin_is_terminal", lambda: True)
        monkeypatch.setattr("builtins.input", type_a_line)
        return xrun("chat", *arguments, model=model)

    return run


def turn_start(script, prompt):
    """Where the last turn, the assistant's, begins."""
    start = script.tokenizer.convert_tokens_to_ids("<|im_start|>")
    return max(at for at, token in enumerate(prompt) if token == start)


def read_in_turn(script, turn):
    return sum(count for request, count in script.read if request == turn)


def assert_only_the_last_exchange_is_read(script, kept):
    assert len(script.prompts) == len(QUESTIONS)
    for turn, (before, prompt) in enumerate(pairwise(script.prompts), 1):
        assert script.tokenizer.decode(prompt).count(THOUGHT) == turn * kept
        # A kept answer is in the cache already, apart from the token that ended it.
        answered = len(before) + len(script.tokenizer.encode(OUTPUT)) - 1
        reusable = answered if kept else turn_start(script, before)
        assert 0 < read_in_turn(script, turn) <= len(prompt) - reusable


def test_reasoning_goes_to_standard_error(xrun, model, script):
    code, out, err = xrun("chat", "Why?", model=model)
    assert (code, out) == (0, ANSWER + "\n")
    assert THOUGHT in err.splitlines()
    code, out, err = xrun("chat", "Why?", "--json", "--quiet", model=model)
    record = json.loads(out)
    assert (record["reasoning"], record["text"], err) == (THOUGHT, ANSWER, "")
    assert record["token_ids"] == script.tokenizer.encode(OUTPUT)


def test_reasoning_cannot_drive_the_terminal(xrun, model, script):
    script.output = "\x1b[2J" + OUTPUT
    assert f"\\x1b[2J{THOUGHT}" in xrun("chat", "Why?", model=model)[2]


@pytest.mark.parametrize("model", ["attention", "real"], indirect=True)
def test_no_think_wins_over_the_template_arguments(xrun, model, script):
    script.output = "Blue.<|im_end|>"
    arguments = ("--no-think", "--default-chat-template-kwargs", '{"enable_thinking": true}')
    code, out, _ = xrun("chat", "Why?", "--json", *arguments, model=model)
    assert (code, json.loads(out)["reasoning"], json.loads(out)["text"]) == (0, None, "Blue.")


def test_raw_text_is_not_split(xrun, model, script):
    assert xrun("chat", "--raw", "<think>", model=model)[1].startswith(f"{THOUGHT}\n</think>")


@pytest.mark.parametrize(
    ("output", "arguments", "fix"),
    [
        (f"{THOUGHT}<|im_end|>", (), "Ask again"),
        (f"{THOUGHT}</think>\n\n<|im_end|>", (), "Ask again"),
        (OUTPUT, ("--max-tokens", 3), "Raise --max-tokens"),
        (THOUGHT * 20, ("--max-model-len", 32), "Raise --max-model-len"),
    ],
)
def test_no_answer_after_thinking_exits_with_5(xrun, model, script, output, arguments, fix):
    script.output = output
    code, out, err = xrun("chat", "Why?", "--quiet", *arguments, model=model)
    assert (code, out, len(err.splitlines())) == (5, "", 2)
    assert "thinking" in err
    assert fix in err


@pytest.mark.parametrize(
    ("model", "levels"), [("attention", "low or high"), ("real", "medium")], indirect=["model"]
)
def test_a_refused_effort_is_reported_before_loading(xrun, converse, model, levels, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("weights were loaded"))
    arguments = ("--reasoning-effort", "huge", "--quiet")
    for code, _, err in (xrun("chat", "Why?", *arguments, model=model), converse([], *arguments)):
        assert (code, len(err.splitlines())) == (2, 2)
        assert levels in err
        assert "--reasoning-effort" in err


def test_an_option_that_the_template_never_reads_gets_a_warning(xrun):
    err = xrun("chat", "Hi", "--max-tokens", 1, "--no-think", "--reasoning-effort", "low")[2]
    assert "--reasoning-effort has no effect" in err
    assert "--no-think" not in err


def test_the_effort_none_switches_thinking_off_where_there_are_no_levels(xrun):
    def prompt_tokens(*arguments):
        _, out, err = xrun("chat", "Hi", "--max-tokens", 1, "--json", *arguments)
        assert "no effect" not in err
        return json.loads(out)["usage"]["prompt_tokens"]

    assert (
        prompt_tokens("--reasoning-effort", "none") == prompt_tokens("--no-think") > prompt_tokens()
    )


def test_a_batch_gets_that_warning_too(xrun, tmp_path):
    (tmp_path / "rows").write_text('{"prompt": "Hi"}')
    err = xrun("batch", "-i", tmp_path / "rows", "--dry-run", "--reasoning-effort", "low")[2]
    assert "--reasoning-effort has no effect" in err


def test_a_stream_gives_the_answer_and_its_pieces_give_both(model, script):
    llm = load(model, backend="torch")
    assert "".join(llm.stream("Why?")) == ANSWER
    pieces = list(llm.stream("Why?", stop="air").pieces())
    assert "".join(piece.text for piece in pieces if piece.is_reasoning) == THOUGHT
    assert "".join(piece.text for piece in pieces) == THOUGHT + ANSWER
    with pytest.raises(UsageError, match="think must be true or false"):
        llm.generate("Why?", think="no")


@pytest.mark.parametrize("kept", [True, full(False)])
@pytest.mark.parametrize("model", ["attention", full("recurrent")], indirect=True)
def test_five_turns_through_the_api_read_only_the_last_exchange(model, script, kept):
    llm = load(model, backend="torch", max_num_seqs=1)
    settings = {"temperature": 0, "chat_template_kwargs": {"preserve_thinking": kept}}
    messages = []
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question})
        completion = llm.generate(messages, **settings)
        messages.append(completion.message)
        usage = completion.usage
        assert usage.cached_tokens + read_in_turn(script, turn) == usage.prompt_tokens
    assert_only_the_last_exchange_is_read(script, kept)

    warm, script.samples = script.samples[-usage.completion_tokens :], []
    load(model, backend="torch", enable_prefix_caching=False).generate(messages[:-1], **settings)
    assert warm == script.samples


@pytest.mark.parametrize("kept", [full(True), False])
@pytest.mark.parametrize("model", ["recurrent", full("real")], indirect=True)
def test_five_turns_of_a_conversation_read_only_the_last_exchange(converse, script, kept):
    variables = json.dumps({"preserve_thinking": kept})
    code, out, err = converse(QUESTIONS, "--default-chat-template-kwargs", variables)
    assert (code, out) == (0, f"{ANSWER}\n" * 5)
    assert err.count(" cached)") == 4
    assert_only_the_last_exchange_is_read(script, kept)


@pytest.mark.parametrize("kept", [full(True), False])
@pytest.mark.parametrize("left", [full(1), 9], ids=["answering", "thinking"])
@pytest.mark.parametrize("model", ["recurrent"], indirect=True)
def test_an_interrupted_answer_costs_no_earlier_turn(converse, script, kept, left):
    length = len(script.tokenizer.encode(OUTPUT))
    options = ("--temperature", 0, "--default-chat-template-kwargs")
    options += (json.dumps({"preserve_thinking": kept}),)
    script.interrupt = 2 * length - left
    assert converse(QUESTIONS[:3], *options)[0] == 0
    _, interrupted, last = script.prompts
    assert last[: turn_start(script, interrupted)] == interrupted[: turn_start(script, interrupted)]
    assert read_in_turn(script, 2) <= len(last) - turn_start(script, interrupted)

    warm, script.samples, script.interrupt = script.samples, [], 2 * length - left
    converse(QUESTIONS[:3], *options, "--no-enable-prefix-caching")
    assert warm == script.samples


def test_batch_writes_the_reasoning_under_both_names(xrun, model, script, tmp_path):
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "Why?"}')
    _, out, _ = xrun("batch", "-i", rows, "--max-model-len", 256, model=model)
    message = json.loads(out)["response"]["body"]["choices"][0]["message"]
    assert (message["reasoning"], message["reasoning_content"]) == (THOUGHT, THOUGHT)


def test_every_leading_instruction_outlasts_a_full_context(xrun, model, script, tmp_path):
    roles = ["developer", "system", "developer", *["user", "assistant"] * 30]
    messages = [{"role": role, "content": f"sky {n}."} for n, role in enumerate(roles)]
    (path := tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
    err = xrun("chat", "Why?", "--session", path, "--max-model-len", 256, model=model)[2]
    assert "Dropped the oldest" in err
    text = script.tokenizer.decode(script.prompts[0])
    assert [f"sky {n}." in text for n in range(5)] == [True, True, True, False, False]
