"""The Python API against transformers."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

import xrun
from tests.support.oracle import reference_tokens
from xrun.answer import events
from xrun.engine.engine import Engine
from xrun.options import EngineOptions
from xrun.progress import silent
from xrun.settings import Settings

PROMPTS = ["Why is the sky blue?", "One, two, three", "你好 🙂", "The quick brown fox " * 9, "Hi"]


@pytest.fixture(scope="module")
def llm(tiny):
    return xrun.load(tiny("qwen3"), backend="torch", max_num_seqs=2, max_model_len=128)


def expected(source, prompt, count):
    tokenizer = AutoTokenizer.from_pretrained(source)
    messages = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = reference_tokens(source, ids, count)
    return tokens, tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def answers(tiny):
    return [expected(tiny("qwen3"), prompt, 10) for prompt in PROMPTS]


def test_generate_and_stream_agree_with_transformers(llm, answers):
    completion = llm.generate(PROMPTS[0], max_tokens=10)
    assert (completion.token_ids, str(completion)) == answers[0]
    stream = llm.stream([{"role": "user", "content": PROMPTS[0]}], max_tokens=10)
    pieces = list(stream)
    assert (stream.completion.token_ids, "".join(pieces)) == answers[0]
    assert len(pieces) > 1


def test_more_prompts_than_slots_come_back_in_order(llm, answers):
    completions = llm.generate_many(PROMPTS, max_tokens=10, ignore_eos=True)
    assert [(each.token_ids, each.text) for each in completions] == answers


def test_streams_can_be_read_in_any_order(llm, answers):
    streams = [llm.stream(prompt, max_tokens=10, ignore_eos=True) for prompt in PROMPTS]
    texts = ["".join(stream) for stream in reversed(streams)]
    assert texts[::-1] == [text for _, text in answers]


def test_a_slot_is_freed_by_closing_dropping_or_a_stop_string(llm, answers):
    with llm.stream(PROMPTS[0]) as closed:
        next(closed)
    assert (closed.completion, llm.engine.busy) == (None, False)
    next(llm.stream(PROMPTS[0]))
    assert not llm.engine.busy
    stopped = llm.stream(PROMPTS[0], stop=answers[0][1][:4])
    assert (list(stopped), stopped.completion.finish_reason) == ([], "stop")
    assert not llm.engine.busy


def test_an_interrupted_step_leaves_no_answer_with_a_hole(llm, answers, monkeypatch):
    step = Engine.step

    def lose_the_updates(engine, ahead):
        step(engine, ahead)
        raise KeyboardInterrupt

    reader, other = (llm.stream(prompt, max_tokens=10) for prompt in PROMPTS[:2])
    next(other)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lose_the_updates)
        with pytest.raises(KeyboardInterrupt):
            reader.wait()
    with pytest.raises(xrun.RunError, match="interrupted"):
        list(other)
    assert llm.generate(PROMPTS[0], max_tokens=10).token_ids == answers[0][0]


def test_threads_get_the_answers_that_they_have_alone_and_share_steps(llm, answers, monkeypatch):
    step, sizes = Engine.step, []

    def counting(engine, ahead):
        sizes.append(len(updates := step(engine, ahead)))
        return updates

    def ask(prompt):
        return "".join(llm.stream(prompt, max_tokens=10, ignore_eos=True))

    async def ask_all():
        return await asyncio.gather(*(asyncio.to_thread(ask, each) for each in 4 * PROMPTS))

    monkeypatch.setattr(Engine, "step", counting)
    assert asyncio.run(ask_all()) == 4 * [text for _, text in answers]
    assert max(sizes) == llm.plan.max_num_seqs


def test_threads_that_race_to_the_first_prompt_load_once(tiny, answers):
    labels = []
    progress = lambda label, *rest: labels.append(label) or silent(label, *rest)  # noqa: E731
    llm = xrun.LLM(EngineOptions(model=str(tiny("qwen3")), backend="torch"), progress)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda prompt: llm.generate(prompt, max_tokens=10).text, PROMPTS[:1] * 4)
    assert list(found) == [answers[0][1]] * 4
    assert labels.count("Loading weights") == 1


def test_a_stream_that_is_collected_while_another_closes_gives_up_its_slot(llm, monkeypatch):
    closing, dropped, abort = llm.stream("Hi"), [llm.stream("Ho")], Engine.abort
    next(closing), next(dropped[0])
    depth = []

    def abort_and_collect(engine, request_id):
        assert not depth, "The engine was entered twice."
        depth.append(1)
        dropped.clear()
        abort(engine, request_id)
        depth.clear()

    monkeypatch.setattr(Engine, "abort", abort_and_collect)
    closing.close()
    assert not llm.engine.busy


def test_a_sink_gets_typed_events_and_its_fault_ends_only_its_answer(llm, answers):
    good, bad, settings = [], [], Settings(max_tokens=10, ignore_eos=True, logprobs=0)

    def faulty(event):
        bad.append(event)
        if isinstance(event, events.Text):
            raise KeyError("a bug")

    llm.submit(llm.prepare(PROMPTS[1], settings), faulty)
    llm.submit(llm.prepare(PROMPTS[0], settings), good.append)
    llm.loop.drain()
    count = len(llm.encode(PROMPTS[0]))
    assert (good[0], type(good[-1]), good[-1].cause) == ((count, count), events.End, None)
    assert "".join(x.text for x in good if isinstance(x, events.Text)) == answers[0][1]
    assert sum(isinstance(x, events.TokenLogprobs) for x in good) == 10
    assert (type(bad[-1].cause), bad[-1].completion.finish_reason) == (KeyError, "error")


def test_a_stream_whose_request_left_the_engine_fails(llm):
    stream = llm.stream("Hi", max_tokens=2)
    while llm.engine.busy:
        llm.engine.step()
    assert "no longer has" in stream.wait().error


def test_unloading_in_the_middle_of_a_step_does_not_wait_for_itself(tiny):
    """As a handler of TERM would."""
    llm = xrun.load(tiny("llama"), backend="torch", max_num_seqs=2, max_model_len=128)
    other = llm.stream("Ho")
    events = []
    llm.submit(llm.prepare("Hi", Settings()), lambda x: (events.append(x), llm.unload_weights()))
    assert "unloaded" in other.wait().error
    assert [type(each).__name__ for each in events].count("End") == 1


def test_one_bad_prompt_is_named_before_any_starts(llm):
    with pytest.raises(xrun.UsageError, match=r"Prompt 2: .* holds 128"):
        llm.generate_many(["Hi", "sky " * 300])
    assert not llm.engine.busy


@pytest.mark.parametrize("prompt", ["", [{"role": "user", "content": "Hi"}]])
def test_a_raw_prompt_is_a_string_with_some_text(llm, prompt):
    with pytest.raises(xrun.UsageError):
        llm.generate(prompt, raw=True)


def test_the_plan_is_the_one_that_load_follows(llm, tiny, monkeypatch):
    monkeypatch.setenv("XRUN_MODEL", str(tiny("qwen3")))
    plan = xrun.make_plan(backend="torch", max_num_seqs=2, max_model_len=128)
    assert (plan.model, plan.memory.total) == (llm.plan.model, llm.plan.memory.total)


@pytest.mark.full
def test_a_real_model_answers_as_in_transformers(smol):
    llm = xrun.load(smol, dtype="float32", max_model_len=256, max_num_seqs=1)
    completion = llm.generate("What is the capital of France?", temperature=0, max_tokens=24)
    count = len(completion.token_ids)
    reference = expected(smol, "What is the capital of France?", count)
    assert (completion.token_ids, completion.text) == reference
    assert "Paris" in completion.text


def test_an_unknown_keyword_is_refused_with_the_nearest(tiny):
    with pytest.raises(xrun.UsageError, match="nearest is max_model_len"):
        xrun.load(tiny("llama"), max_model_length=64)
    with pytest.raises(xrun.UsageError, match="Pass it to generate"):
        xrun.make_plan(tiny("llama"), temperature=0)
    llm = xrun.load(tiny("llama"), backend="torch")
    with pytest.raises(xrun.UsageError, match="nearest is max_tokens"):
        llm.generate("Hi", max_new_tokens=4)
    with pytest.raises(xrun.UsageError, match="Pass it to load"):
        llm.generate_many(["Hi"], mtp=2)


def test_unloading_fails_open_answers_and_the_next_request_loads_again(tiny):
    llm = xrun.load(tiny("llama"), backend="torch")
    before = llm.generate("Hi", max_tokens=4).token_ids
    stream = llm.stream("Hi")
    llm.unload_weights()
    assert "unloaded" in stream.wait().error
    assert llm.generate("Hi", max_tokens=4).token_ids == before


def test_a_sink_that_raises_on_its_end_gets_no_second_one(llm):
    ends = []

    def sink(event):
        if isinstance(event, events.End):
            ends.append(event.completion.finish_reason)
            raise ValueError

    llm.submit(llm.prepare("Hi", Settings(max_tokens=2)), sink)
    llm.loop.drain()
    assert ends == ["length"]


def test_unloading_does_not_wait_for_a_sink_that_waits_for_it(llm):
    in_sink, errors = threading.Event(), []

    def sink(event):
        if isinstance(event, events.End):
            in_sink.set()
            while not loop._closing:
                time.sleep(0.01)
            with pytest.raises(xrun.RunError) as raised:
                llm.submit(llm.prepare("Hi", Settings()), sink)
            errors.append(str(raised.value))

    llm.submit(llm.prepare("Hi", Settings(max_tokens=1)), sink)
    loop = llm.loop
    threading.Thread(target=llm.step, daemon=True).start()
    in_sink.wait()
    (unloading := threading.Thread(target=llm.unload_weights, daemon=True)).start()
    unloading.join(60)
    assert errors == ["The model was unloaded during this answer. Ask again."]


def test_short_prompts_share_a_step_where_the_context_is_short_too(tiny):
    llm = xrun.load(tiny("qwen3"), max_model_len=40, max_num_seqs=4)
    prompts = [f"{number} and so on, and so on" for number in range(4)]
    streams = [llm.stream(prompt, max_tokens=1) for prompt in prompts]
    streams[0].advance()
    found = [stream.completion.token_ids for stream in streams]
    assert found == [expected(tiny("qwen3"), prompt, 1)[0] for prompt in prompts]
    assert sum(stream.completion.usage.prompt_tokens for stream in streams) > 40


def test_unloading_from_a_signal_handler_stops_a_long_step(llm, monkeypatch):
    backend, ending, ran = llm.engine.runner.backend, llm.engine._ranks._thread.ending, []

    def signal_and_wait(op):
        ran.append(op)
        os.kill(os.getpid(), signal.SIGUSR1)
        ending.wait(60)

    monkeypatch.setattr(backend, "run", signal_and_wait)
    usual = signal.signal(signal.SIGUSR1, lambda *_: llm.unload_weights())
    try:
        completion = llm.stream(PROMPTS[3] * 2, max_tokens=2).wait()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert ("was unloaded" in completion.error, len(ran)) == (True, 1)
