"""Drafts change how many steps an answer takes, and never the answer."""

from dataclasses import replace

import pytest
import torch

from tests.support.drive import (
    answer_all,
    finish,
    full_but,
    poison,
    prompt,
    request,
    start,
    tokens_of,
    updates_for,
)
from tests.support.oracle import reference_logits, reference_tokens
from xrun.sampling import Sampling

PENALISED = Sampling(
    temperature=1.3,
    top_k=20,
    top_p=0.95,
    presence_penalty=1.5,
    frequency_penalty=1.0,
    repetition_penalty=1.6,
    seed=5,
)
MODES = {"recorded": {}, "eager": {"enforce_eager": True}, "torch": {"backend": "torch"}}


def ngram(count=4):
    config = {"method": "ngram", "num_speculative_tokens": count, "prompt_lookup_min": 1}
    return {"speculative_config": config}


def ragged(passage):
    """Prompts that the model knows, and two that it does not."""
    prompts = [passage[:1], passage[:62], prompt(7), passage[:17], prompt(66), passage[:125]]
    return [request(tokens, 30 - 5 * index) for index, tokens in enumerate(prompts)]


@pytest.fixture(scope="module")
def expected(trained):
    return [
        reference_tokens(trained.folder, each.prompt, each.max_tokens)
        for each in ragged(trained.passage)
    ]


@pytest.mark.parametrize(
    ("drafts", "mode"),
    [
        (3, "recorded"),
        *(pytest.param(x, "recorded", marks=pytest.mark.full) for x in (0, 1, 2, 4, 8)),
        *(pytest.param(3, mode, marks=pytest.mark.full) for mode in ("torch", "eager")),
    ],
)
def test_alone_and_in_a_ragged_batch(trained, expected, drafts, mode):
    engine = start(trained.folder, mtp=drafts, max_num_batched_tokens=48, **MODES[mode])
    requests = ragged(trained.passage)
    assert answer_all(engine, requests) == expected
    poison(engine)
    alone = [updates_for(engine, each) for each in requests]
    assert [tokens_of(each) for each in alone] == expected
    accepted = {update.accepted for updates in alone for update in updates if update.drafted}
    assert len(accepted) > min(drafts, 3) if drafts else not accepted


@pytest.mark.parametrize(
    ("drafts", "longest"),
    [(2, 36), *(pytest.param(each, 200, marks=pytest.mark.full) for each in range(5))],
)
def test_every_prompt_length(trained, drafts, longest):
    passage = trained.passage
    assert reference_logits(trained.folder, passage[:-1]).argmax(-1).tolist() == passage[1:]
    engine = start(trained.folder, mtp=drafts, max_num_batched_tokens=72, max_num_seqs=1)
    for length in range(1, longest + 1):
        poison(engine)
        updates = updates_for(engine, request(passage[:length], 6))
        assert tokens_of(updates) == passage[length : length + 6], length
        assert any(update.drafted for update in updates) == bool(drafts), length


def test_rows_that_accept_none_one_and_all_share_a_step(trained):
    engine, passage = start(trained.folder, mtp=3, max_num_seqs=9), trained.passage
    lengths = {engine.add(request(passage[:at], 40 - at // 2)): at for at in range(3, 66, 7)}
    found, mixed = {number: [] for number in lengths}, False
    while engine.busy:
        updates = engine.step()
        mixed |= {each.accepted for each in updates if each.drafted == 3} >= {0, 1, 3}
        for each in updates:
            found[each.request_id] += each.tokens
    assert mixed
    assert found == {x: passage[at : at + 40 - at // 2] for x, at in lengths.items()}


@pytest.mark.parametrize("backend", full_but(["sycl"], ["sycl", "torch"]))
def test_drafts_stop_at_the_end_of_the_context(trained, backend):
    engine = start(trained.folder, mtp=4, max_model_len=64, block_size=16, backend=backend)
    lengths = {engine.add(request(trained.passage[:at], None)): at for at in (40, *range(57, 64))}
    for number, updates in finish(engine).items():
        assert tokens_of(updates) == trained.passage[lengths[number] : 64]
        assert updates[-1].finish == "context"


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_an_answer_ends_inside_an_accepted_run(trained, reason):
    engine, passage = start(trained.folder, mtp=4), trained.passage
    whole = updates_for(engine, request(passage[:20], 40))
    step = next(index for index, each in enumerate(whole) if each.accepted == 4)
    before = len(tokens_of(whole[:step]))
    for count in range(before + 1, before + 6):
        stop = passage[19 + count]
        each = request(passage[:20], count)
        if reason == "stop":
            each, count = request(passage[:20], 40, stop_ids={stop}), passage[20:].index(stop) + 1
        updates = updates_for(engine, each)
        assert (tokens_of(updates), updates[-1].finish) == (passage[20 : 20 + count], reason)
        assert all(each.accepted <= min(each.drafted, len(each.tokens)) for each in updates)


@pytest.mark.parametrize(
    "options",
    full_but([{"mtp": 3}], [{"mtp": 3}, {"mtp": 3, "backend": "torch"}, ngram()]),
    ids=["mtp", "torch", "ngram"],
)
def test_a_seed_and_penalties_give_the_same_tokens_with_drafts(trained, options):
    greedy = replace(PENALISED, temperature=0)
    requests = [
        request(trained.passage[:at], 30, sampling)
        for at, sampling in [(9, PENALISED), (150, PENALISED), (150, greedy)]
    ]
    engine = start(trained.folder, **options)
    numbers = [engine.add(each) for each in requests]
    updates = finish(engine)
    plain = answer_all(start(trained.folder, mtp=0), requests)
    assert [tokens_of(updates[each]) for each in numbers] == plain
    assert plain[2] != trained.passage[150:180]
    every = [each for found in updates.values() for each in found]
    assert sum(x.drafted for x in every) > sum(x.accepted for x in every) >= ("mtp" in options)


@pytest.mark.full
def test_sampling_with_drafts_keeps_the_distribution(trained):
    """Chi-squared over whole answers, against transformers' chance for each."""
    tokens, temperature, top_k, count, runs = trained.passage[:6], 5.0, 2, 4, 400
    chances = {(): 1.0}
    for _ in range(count):
        shorter, chances = chances, {}
        for so_far, chance in shorter.items():
            scores = reference_logits(trained.folder, [*tokens, *so_far])[-1]
            scores[list(set(so_far))] -= 2.0
            best = scores.topk(top_k)
            for token, share in zip(
                best.indices, (best.values / temperature).softmax(0), strict=True
            ):
                chances[*so_far, int(token)] = chance * float(share)
    sampling = Sampling(temperature=temperature, top_k=top_k, presence_penalty=2.0)
    engine = start(trained.folder, mtp=2, max_num_seqs=4)
    for seed in range(runs):
        engine.add(request(tokens, count, replace(sampling, seed=seed)))
    updates = finish(engine).values()
    answers = [tuple(tokens_of(each)) for each in updates]
    assert set(answers) <= set(chances)
    statistic = sum((answers.count(x) - runs * p) ** 2 / (runs * p) for x, p in chances.items())
    tail = torch.special.gammaincc(
        torch.tensor((len(chances) - 1) / 2), torch.tensor(statistic / 2)
    )
    assert tail > 0.001
    accepted = [x.accepted for each in updates for x in each if x.drafted == 2]
    assert min(accepted.count(0), accepted.count(2)) > runs / 20


@pytest.mark.parametrize("mode", full_but(["recorded"], MODES))
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_ngram_drafts(tiny, family, mode):
    """Every token is in the long prompt, so each step has drafts, and nearly all are wrong."""
    folder, prompts = tiny(family, vocab_size=40), [prompt(at, vocabulary=40) for at in (120, 3)]
    engine = start(folder, block_size=16, **ngram(), **MODES[mode])
    numbers = [engine.add(request(each, 25)) for each in prompts]
    updates = finish(engine)
    for number, tokens in zip(numbers, prompts, strict=True):
        assert tokens_of(updates[number]) == reference_tokens(folder, tokens, 25)
    assert sum(each.drafted - each.accepted for each in updates[numbers[0]]) > 25


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_ngram_drafts_are_accepted_where_text_repeats(trained, tiny, family):
    folder, tokens = trained.folder, trained.passage[:60] + trained.passage[:20]
    if family == "llama":
        folder, tokens = tiny("llama", vocab_size=8), [3]
    updates = updates_for(start(folder, **ngram(8)), request(tokens, 40))
    assert tokens_of(updates) == reference_tokens(folder, tokens, 40)
    assert max(each.accepted for each in updates) >= 4
    assert len(updates) < 35
