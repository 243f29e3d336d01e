"""What comes back from host memory is what was there before."""

import pytest
import torch

from tests.support.drive import (
    assert_same_logits,
    finish,
    illustrated,
    last_logits,
    poison_runner,
    prompt,
    request,
    start,
    tokens_of,
    updates_for,
)
from tests.support.oracle import reference_logits, reference_tokens
from xrun.engine.batch import CopyState, Swap
from xrun.models.cache_config import CacheGroup
from xrun.plan import fitting, paging

SMALL = {"enable_prefix_caching": True, "block_size": 16, "max_model_len": 96, "max_num_seqs": 1}
HOST = SMALL | {"kv_offloading_size": 0.05}


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    """Four snapshots, and a prefix takes several copies."""
    monkeypatch.setattr(fitting, "_AMPLE_SNAPSHOTS", 0)
    monkeypatch.setattr(paging, "_STAGING", 200_000)


def flood(engine):
    """Conversations take every page and snapshot, which then all become NaN."""
    for seed in range(3):
        for length in (70, 80, 90):
            updates_for(engine, request(prompt(90, seed)[:length], 1))
    for runner in getattr(engine, "runners", [engine.runner]):
        poison_runner(runner)


def commands_of(engine, monkeypatch):
    seen, apply = [], engine.runner.copier.apply
    monkeypatch.setattr(
        engine.runner.copier, "apply", lambda each: (seen.append(each), apply(each))
    )
    return seen


def second_turn(engine, first, between, images=()):
    """Gives what was cached, the logits after the prompt, the prompt and the answer."""
    said = tokens_of(updates_for(engine, request(first, 6, images=images)))
    between(engine)
    tokens, updates = first + said + prompt(5), []
    number = engine.add(request(tokens, 8, images=images))
    while not tokens_of(updates):
        updates += engine.step()
    logits = last_logits(engine).clone()
    return updates[0].cached, logits, tokens, tokens_of(updates + finish(engine)[number])


@pytest.mark.parametrize(
    ("hybrid", "ranks", "options"),
    [
        (False, 1, {}),
        (False, 1, {"kv_cache_dtype": "fp8"}),
        (False, 2, {}),
        (True, 1, {"mtp": 0}),
        (True, 1, {"mtp": 3, "kv_cache_dtype": "fp8"}),
        (True, 2, {"mtp": 3}),
        (False, 1, {"kv_cache_dtype": "int8"}),
        (True, 2, {"mtp": 3, "kv_cache_dtype": "int4"}),
    ],
    ids=str,
)
def test_restored_logits_are_undisturbed_ones(
    tiny, trained, on_ranks, monkeypatch, hybrid, ranks, options
):
    folder, first = trained.folder if hybrid else tiny("llama"), trained.passage[:55]
    calm, engine = (
        on_ranks(folder, ranks, **sizes | options)
        if ranks > 1
        else start(folder, **sizes | options)
        for sizes in (SMALL, HOST)
    )
    commands = commands_of(engine, monkeypatch)
    cached, logits, tokens, said = second_turn(engine, first, flood)
    _, expected, _, undisturbed = second_turn(calm, first, lambda engine: None)
    assert (cached, said) == (60, undisturbed)
    assert torch.equal(logits, expected)
    if "kv_cache_dtype" not in options:
        assert said == reference_tokens(folder, tokens, 8)
        if not engine.plan.limits.mtp:
            assert_same_logits(logits, reference_logits(folder, tokens)[-1])
    assert [len(x.blocks) for x in commands if type(x) is Swap and not x.to_host][-1] == 4
    if hybrid:
        assert [x.on_host for x in commands if type(x) is CopyState and x.restore][-1]


def test_an_image_comes_back_only_for_the_same_image(tiny):
    folder = tiny("qwen3_5_nested")
    (tokens, images), (_, others) = (
        illustrated("qwen3_5_nested", 20, (4, 6), 20, seed=seed) for seed in range(2)
    )
    engine, calm = (start(folder, vision=True, **sizes) for sizes in (HOST, SMALL))

    def between(engine):
        updates = updates_for(engine, request([*tokens, 9], 1, images=others))
        assert sum(each.cached for each in updates) == 0
        flood(engine)

    cached, logits, *_ = second_turn(engine, tokens, between, images)
    assert cached == len(tokens) + 5
    assert torch.equal(logits, second_turn(calm, tokens, lambda engine: None, images)[1])


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_preempted_sequence_does_not_read_its_tokens_again(tiny, trained, monkeypatch, hybrid):
    folder = trained.folder if hybrid else tiny("llama")
    engine = start(folder, pages=6, **HOST | {"max_num_seqs": 2})
    commands, prompts = commands_of(engine, monkeypatch), [prompt(30, seed) for seed in range(2)]
    read, run = [], engine.runner.run

    def counting(batch, *rest):
        read.extend(len(span.tokens) for span in batch.chunks)
        return run(batch, *rest)

    monkeypatch.setattr(engine.runner, "run", counting)
    numbers = [engine.add(request(tokens, 60)) for tokens in prompts]
    updates = finish(engine)
    assert [tokens_of(updates[x]) for x in numbers] == [
        reference_tokens(folder, tokens, 60) for tokens in prompts
    ]
    assert any(type(x) is Swap and not x.to_host for x in commands)
    assert read == [30, 30, 1]


def test_the_pool_is_the_plans_and_each_copy_feeds_the_watchdog(trained):
    runner = start(trained.folder, **HOST).runner
    host, sizes = runner.copier.host, runner.plan.offloading
    slabs = [slab for blocks in host.values() for slab in blocks.slabs]
    assert 0.049 * 2**30 < sum(slab.nbytes for slab in slabs) == sizes.bytes <= 0.05 * 2**30
    assert len({host[CacheGroup.FULL][x].data_ptr() for x in range(sizes.pages)}) == sizes.pages
    last = sizes.pages - 1
    count = 3 * sizes.pages_a_copy
    runner.copier.apply(Swap(CacheGroup.FULL, [0] * count, [last] * count, to_host=True))
    runner.copier.apply(Swap(CacheGroup.STATE, [0], [sizes.snapshots - 1], to_host=True))
    assert runner.executor.heartbeats == 4
