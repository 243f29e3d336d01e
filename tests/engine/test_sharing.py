"""Preempted = undisturbed, and a mixed step = separate steps."""

from dataclasses import replace

import pytest

from tests.engine.test_constraints import NoSevenths
from tests.engine.test_equivalences import SEEDED
from tests.support.drive import (
    answer_all,
    finish,
    full_but,
    illustrated,
    prompt,
    request,
    start,
    tokens_of,
)

NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
# The model, and the engine's options.
KINDS = {
    "attention": ("llama", {}),
    "experts with ngram drafts": ("qwen3_moe", {"speculative_config": NGRAM}),
    "hybrid with mtp and images": ("trained", {"mtp": 3, "vision": True}),
    "hybrid on two ranks": ("trained", {"mtp": 2, "vision": True, "ranks": 2}),
    "images": ("hunyuan_vl", {"vision": True}),
}


@pytest.fixture(params=full_but(["attention", "hybrid with mtp and images"], KINDS))
def begin(request, tiny, trained, on_ranks):
    family, options = KINDS[request.param]
    folder, options = trained.folder if family == "trained" else tiny(family), dict(options)
    ranks = options.pop("ranks", 1)
    return lambda **more: on_ranks(folder, ranks, block_size=16, **options | more)


def mixture(engine, passage):
    """Greedy and sampled, with a grammar's masks, log-probabilities and images."""
    requests = [
        request(passage[:21], 45),
        request(prompt(70), 40, SEEDED, logprobs=2),
        request(passage[:9], 50, constraint=NoSevenths()),
        request(prompt(3), 42, replace(SEEDED, presence_penalty=1.0)),
    ]
    if engine.plan.vision:
        tokens, images = illustrated(engine.plan.model_type, 5, (8, 6), 3, (4, 4), 4)
        requests.insert(3, request(tokens, 44, SEEDED, images=images))
    return requests


def one_by_one(engine, passage):
    return [answer_all(engine, [each])[0] for each in mixture(engine, passage)]


def watch(engine):
    batches, commit = [], engine.scheduler.commit
    engine.scheduler.commit = lambda batch, *rest: batches.append(batch) or commit(batch, *rest)
    return batches


@pytest.mark.parametrize("caching", [True, pytest.param(False, marks=pytest.mark.full)])
def test_preempted_equals_undisturbed(begin, trained, caching):
    engine = begin(max_num_seqs=5, max_model_len=128, pages=13, enable_prefix_caching=caching)
    preempted, preempt = [], engine.scheduler.preempt
    engine.scheduler.preempt = lambda: preempted.append(found := preempt()) or found
    requests = mixture(engine, trained.passage)
    numbers, updates = list(map(engine.add, requests)), finish(engine)
    assert {bool(x.request.images or x.request.constraint) for x in preempted} >= {True}
    assert [tokens_of(updates[x]) for x in numbers] == one_by_one(engine, trained.passage)
    for number, each in zip(numbers, requests, strict=True):
        assert sum(x.cached + x.prefilled for x in updates[number]) == len(each.prompt)


def test_a_mixed_step_equals_separate_steps(begin, trained):
    engine = begin(max_num_seqs=5, max_num_batched_tokens=90)
    separate, batches = one_by_one(engine, trained.passage), watch(engine)
    first, *others = mixture(engine, trained.passage)
    numbers, early = [engine.add(first)], engine.step()
    numbers += map(engine.add, others)
    updates = finish(engine)
    updates[numbers[0]][:0] = early
    assert [tokens_of(updates[each]) for each in numbers] == separate
    assert (len(batches[1].decoding), len(batches[1].chunks)) >= (1, 3)
    assert all(len(x.logprobs) == len(x.tokens) for x in updates[numbers[1]])


def test_sixteen_requests_with_no_limit_advance_together_in_a_small_pool(tiny):
    engine = start(tiny("llama"), max_num_seqs=16, max_model_len=192, block_size=16, pages=23)
    requests = [request(prompt(4, seed), None) for seed in range(16)]
    batches = watch(engine)
    found = answer_all(engine, requests)
    assert [len(each.decoding) + len(each.chunks) for each in batches[:12]] == [16] * 12
    assert found == answer_all(start(tiny("llama"), max_num_seqs=16, max_model_len=192), requests)
    assert [len(each) for each in found] == [188] * 16


def test_an_answer_gets_a_token_on_every_step_of_a_long_prompt(tiny):
    engine = start(tiny("llama", max_position_embeddings=8192), max_model_len=7100)
    running = engine.add(request(prompt(5), 100))
    engine.step()
    engine.add(request(prompt(7000), 1))
    steps = [engine.step() for _ in range(28)]
    assert sum(x.prefilled for step in steps for x in step) == 7000
    assert [[len(x.tokens) for x in step if x.request_id == running] for step in steps] == [
        [1]
    ] * 28


def test_running_ahead_changes_no_answer_and_a_cancelled_step_no_other(trained):
    engine, passage = start(trained.folder, enable_prefix_caching=True), trained.passage
    dropped, kept = (engine.add(request(passage[:at], 30)) for at in (12, 40))
    updates = engine.step(ahead=True)
    engine.abort(dropped)
    again = engine.add(request(passage[:20], 30))
    while engine.busy:
        updates += engine.step(ahead=True)
    found = [tokens_of(x for x in updates if x.request_id == each) for each in (kept, again)]
    assert found == [passage[40:70], passage[20:50]]
