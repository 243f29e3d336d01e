"""What the released docs/python-api.md promises."""

import dataclasses
import json
from contextlib import contextmanager

import pytest
from PIL import Image

import xrun
from tests.release.scripted import ANSWER, REASONING, TOOLS
from tests.support.tiny import IMAGE, TURN_END
from xrun.answer.events import End
from xrun.errors import XrunWarning
from xrun.options import EngineOptions
from xrun.settings import Settings

OPTIONS = {
    "backend": "torch",
    "device": "cpu",
    "max_model_len": 512,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
}
LENGTH = 10  # tokens of the scripted answer, with its reasoning and its end


@pytest.fixture(scope="module")
def llm(scripted):
    return xrun.load(scripted, **OPTIONS)


def test_the_errors_have_the_exit_codes_of_the_command_line():
    kinds = xrun.UsageError, xrun.ModelError, xrun.RunError
    assert [kind("The cause.").exit_code for kind in kinds] == [2, 3, 4]
    assert all(issubclass(kind, xrun.XrunError) for kind in kinds)
    assert issubclass(XrunWarning, Warning)


def test_a_sink_gets_events(llm):
    events = []
    llm.submit(llm.prepare("Name a prime.", Settings(max_tokens=16)), events.append)
    while not (events and isinstance(events[-1], End)):
        llm.step()
    assert "".join(each.text for each in events if isinstance(each, xrun.Text)) == ANSWER


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"stop": " blue"}, "It is"),
        ({"stop": ["never", " is"]}, "It"),
        ({"max_tokens": 6}, "It"),
        ({"override_generation_config": {"max_new_tokens": 6}}, "It"),
        ({"think": False, "max_tokens": 2}, "It"),
        ({"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 2}, "It"),
        ({"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1}, ANSWER),
        ({"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.1}, ANSWER),
        ({"generation_config": "vllm", "top_k": 1, "reasoning_effort": "low"}, ANSWER),
        ({"tools": TOOLS, "tool_choice": "none", "tool_call_parser": "hermes"}, ANSWER),
        ({"schema": {"const": 7}, "think": False}, "7"),
        ({"raw": True}, " is blue."),
    ],
)
def test_settings(llm, settings, text):
    assert llm.generate("It", **settings).text == text


def test_a_completion(llm):
    done = llm.generate([{"role": "user", "content": "Hi"}])
    assert isinstance(done, xrun.Completion)
    assert (str(done), done.reasoning, done.finish_reason) == (ANSWER, REASONING, "stop")
    assert done.message == {"role": "assistant", "content": ANSWER, "reasoning_content": REASONING}
    assert (done.tool_calls, done.logprobs, done.speculation, done.error) == ([], None, None, None)
    assert not any([done.unanswered, done.context_exhausted, done.schema_incomplete])
    assert done.token_ids[LENGTH - 1 :] == [TURN_END]
    usage = json.loads(json.dumps(dataclasses.asdict(done)))["usage"]
    assert usage["prompt_tokens"] == llm.check("Hi") == len(llm.encode("Hi"))
    assert usage["completion_tokens"] == LENGTH


def test_incomplete_answers_raise_nothing(llm):
    assert llm.generate("Hi", max_tokens=2).unanswered
    assert llm.generate(
        "Hi", schema={"type": "object"}, think=False, max_tokens=1
    ).schema_incomplete
    done = llm.generate("<|im_end|>" * 509, raw=True)
    assert (done.finish_reason, done.context_exhausted) == ("length", True)


def test_calls_and_logprobs(llm):
    done = llm.generate("Rain?", tools=TOOLS, logprobs=2)
    (call,) = done.message["tool_calls"]
    assert (done.text, done.finish_reason, done.tool_calls) == ("", "tool_calls", [call])
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert [len(each["top_logprobs"]) for each in done.logprobs] == [2] * len(done.token_ids)


def test_many_prompts_in_order(llm):
    done = llm.generate_many(iter(["It", "It is", "It is blue"]), raw=True)
    assert [each.text for each in done] == [" is blue.", " blue.", "."]


def test_a_system_setting_replaces_the_message(llm):
    messages = [{"role": "system", "content": "Old."}, {"role": "user", "content": "Hi"}]
    assert llm.encode(messages, system="New.") == llm.encode("Hi", system="New.")
    assert llm.encode(messages) == llm.encode("Hi", system="Old.") != llm.encode("Hi")


def test_a_shared_prefix_is_found(llm):
    messages = [{"role": "user", "content": "Why is the sky blue? " * 20}]
    first = llm.generate(messages)
    second = llm.generate([*messages, first.message, {"role": "user", "content": "And?"}])
    assert first.usage.cached_tokens < 64 <= second.usage.cached_tokens


def test_pieces(llm):
    with llm.stream("Hi") as stream:
        assert isinstance(stream, xrun.Stream)
        assert (stream.text, stream.completion) == ("", None)
        pieces = list(stream.pieces())
    assert all(isinstance(piece, xrun.Piece) for piece in pieces)
    assert pieces[-1] == (pieces[-1].text, pieces[-1].is_reasoning)
    assert "".join(text for text, _ in pieces) == REASONING + ANSWER
    assert "".join(text for text, is_reasoning in pieces if is_reasoning) == REASONING
    assert (stream.reasoning, stream.message) == (REASONING, stream.completion.message)
    assert stream.wait() == stream.completion
    stream = llm.stream("Hi")
    assert next(stream) + "".join(stream) == ANSWER


def test_prefill_goes_a_chunk_at_a_time(llm):
    prompt = "0123456789" * 12
    total = llm.check(prompt, raw=True)
    with llm.stream(prompt, raw=True, max_tokens=1) as stream:
        steps = list(stream.prefill())
    assert steps == [(min(done, total), total) for done in range(32, total + 32, 32)]


def test_advance_runs_one_step_for_every_stream(llm):
    first, second = llm.stream("Hi"), llm.stream("Ho")
    for _ in range(LENGTH - 1):
        first.advance()
    assert first.completion is None
    assert first.text
    assert second.text
    for _ in range(LENGTH):
        first.advance()
        second.advance()
    assert first.completion.text == "".join(second) == ANSWER


def test_closing_or_dropping_a_stream_frees_its_slot(llm):
    closed, dropped = (llm.stream("Hi", ignore_eos=True) for _ in range(2))
    assert next(closed) == next(dropped)
    closed.close()
    closed.close()
    del dropped
    text, both = closed.text, [llm.stream("Hi") for _ in range(2)]
    both[0].wait()
    assert both[1].text
    assert both[1].wait().text == ANSWER
    assert (closed.text, closed.completion) == (text, None)
    with pytest.raises(ValueError, match="closed"):
        closed.wait()


def test_unloading_fails_open_answers(llm):
    read, awaited = llm.stream("Hi"), llm.stream("Hi")
    llm.unload_weights()
    with pytest.raises(xrun.RunError):
        list(read)
    assert (awaited.wait().finish_reason, bool(awaited.wait().error)) == ("error", True)
    assert llm.generate("Hi").text == ANSWER


def test_weights_load_when_they_are_needed(scripted, capfd):
    units = []

    @contextmanager
    def progress(label, total, unit):
        yield lambda amount: units.append(unit)

    llm = xrun.LLM(EngineOptions(model=str(scripted), **OPTIONS), progress)
    assert llm.check("Hi") == len(llm.encode("Hi"))
    assert "B" not in units
    assert llm.generate("Hi").text == ANSWER
    assert "B" in units
    assert llm.load_s > 0
    assert capfd.readouterr() == ("", "")


def test_an_image_needs_no_option_at_load(scripted):
    llm, images = xrun.load(scripted, **OPTIONS), [Image.new("RGB", (24, 16))]
    earlier = llm.stream("Hi")
    assert llm.encode("Hi", images=images).count(IMAGE) == 6
    assert llm.generate("Hi", images=images).text == earlier.wait().text == ANSWER


def test_a_plan(scripted, monkeypatch):
    monkeypatch.setenv("XRUN_MODEL", str(scripted))
    plan = xrun.make_plan(card="b70", max_model_len=1024)
    found = json.loads(json.dumps(plan.to_json()))
    assert (found["model"], found["max_model_len"]) == (str(scripted), 1024)
    assert all(isinstance(each, str) for each in (*plan.notes, *plan.warnings))


def test_refusals(llm):
    with pytest.raises(xrun.UsageError, match="temperature"):
        llm.generate("Hi", temprature=0)
    with pytest.raises(xrun.UsageError, match="max_model_len"):
        xrun.load("./nowhere", max_model_length=8)
    with pytest.raises(xrun.ModelError):
        xrun.load("./nowhere")
    for call in (llm.check, llm.stream, llm.generate):
        with pytest.raises(xrun.UsageError):
            call("x" * 600)
    with pytest.raises(xrun.UsageError):
        llm.generate_many(["Hi", "x" * 600])
    with pytest.raises(xrun.UsageError):
        llm.generate([{"role": "user", "content": "Hi"}], raw=True)
