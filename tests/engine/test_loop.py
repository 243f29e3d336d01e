import gc
import os
import shutil
import signal
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.drive import (
    answer,
    answer_all,
    finish,
    plan_for,
    prompt,
    request,
    start,
    tokens_of,
)
from tests.support.oracle import reference_tokens
from xrun.checkpoint import open_checkpoint
from xrun.engine.engine import Engine
from xrun.errors import UsageError


@pytest.fixture
def folder(tiny):
    return tiny("qwen3")


def test_each_way_to_end(folder):
    tokens = prompt(20)
    expected = reference_tokens(folder, tokens, 12)
    engine = start(folder, max_model_len=32)
    stop = expected[4]
    ids = [
        engine.add(request(tokens, None, stop_ids=frozenset([stop]))),
        engine.add(request(tokens, 3)),
        engine.add(request(tokens, 12)),
        engine.add(request(tokens, 13)),
    ]
    updates = finish(engine)
    assert [(tokens_of(updates[each]), updates[each][-1].finish) for each in ids] == [
        (expected[: expected.index(stop) + 1], "stop"),
        (expected[:3], "length"),
        (expected, "length"),
        (expected, "context"),
    ]


def test_prefill_reports_each_chunk(folder):
    engine = start(folder, max_num_batched_tokens=16)
    engine.add(request(prompt(40), 2))
    (updates,) = finish(engine).values()
    assert [(each.prefilled, len(each.tokens)) for each in updates] == [
        (16, 0),
        (16, 0),
        (8, 1),
        (0, 1),
    ]


def test_a_finished_slot_is_refilled_while_others_run(folder):
    engine = start(folder, max_num_seqs=2)
    long, *short = (engine.add(request(prompt(5), count)) for count in (30, 2, 2, 2))
    ended = []
    while engine.busy:
        ended += [update.request_id for update in engine.step() if update.finish]
    assert ended == [*short, long]


def test_requests_wait_for_pages(folder):
    plan = plan_for(folder, max_model_len=64, max_num_seqs=4, block_size=16)
    engine = Engine(plan.with_cache(pages=5), open_checkpoint(str(folder)))
    prompts = [prompt(30, seed) for seed in range(4)]
    found = answer_all(engine, [request(each, 10) for each in prompts])
    assert found == [reference_tokens(folder, each, 10) for each in prompts]


def test_abort_frees_running_and_waiting_requests(folder):
    engine = start(folder, max_num_seqs=1)
    running, waiting, kept = (engine.add(request(prompt(9, seed), 5)) for seed in range(3))
    engine.step()
    for each in (running, waiting, running):
        engine.abort(each)
    updates = finish(engine)
    assert list(updates) == [kept]
    assert tokens_of(updates[kept]) == reference_tokens(folder, prompt(9, 2), 5)


def test_an_interrupt_in_a_step_loses_nothing(folder, monkeypatch):
    engine = start(folder)
    engine.add(request(prompt(9), 6))
    found = tokens_of(engine.step())
    wait = engine.runner.backend.wait
    with monkeypatch.context() as patch:
        interrupt = lambda: (os.kill(os.getpid(), signal.SIGINT), wait())  # noqa: E731
        patch.setattr(engine.runner.backend, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    (rest,) = finish(engine).values()
    assert found + tokens_of(rest) == reference_tokens(folder, prompt(9), 6)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([], "no tokens"), ([1] * 64, "64 tokens.*holds 64"), ([515], "outside"), ([-1], "outside")],
)
def test_bad_prompts_are_refused(folder, tokens, message):
    engine = start(folder, max_model_len=64)
    with pytest.raises(UsageError, match=message):
        engine.add(request(tokens, 1))
    assert not engine.busy


@pytest.mark.parametrize("backend", ["sycl", "torch"])
def test_a_row_that_is_not_finite_fails_alone(folder, tmp_path, backend):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][2, 5] = torch.nan
    save_file(tensors, damaged / "model.safetensors")
    engine = start(damaged, backend=backend, max_num_seqs=2, max_num_batched_tokens=8)
    bad, good = engine.add(request([2, *prompt(20)], 5)), engine.add(request(prompt(9), 5))
    updates = finish(engine)
    (failure,) = updates[bad]
    assert (failure.finish, failure.tokens) == ("error", ())
    assert "not finite" in str(failure.error)
    assert tokens_of(updates[good]) == reference_tokens(folder, prompt(9), 5)
    for _ in range(2):  # Both slots serve again.
        assert answer(engine, prompt(9), 5) == reference_tokens(folder, prompt(9), 5)


def test_dropping_the_engine_frees_its_weights_at_once(folder):
    engine = start(folder, quantization="int8")
    answer(engine, prompt(9), 3)
    weight = weakref.ref(engine.runner.program.model.lm_head.matrices[0].weight.codes)
    gc.disable()
    try:
        del engine
        assert weight() is None
    finally:
        gc.enable()


def test_the_callers_torch_settings_do_no_harm(tiny, monkeypatch):
    monkeypatch.setenv("XRUN_CACHE_GIB", "0")
    folder, options = tiny("qwen2"), {"quantization": "int8", "group_size": 32}
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            engine = Engine(plan_for(folder, **options), open_checkpoint(str(folder)))
        found = answer(engine, prompt(9), 9)
    finally:
        torch.set_default_dtype(torch.float32)
    assert found == answer(start(folder, **options), prompt(9), 9)
