"""A reused prefix saves reading, and changes nothing."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.drive import (
    answer,
    answer_all,
    assert_same_logits,
    finish,
    full_but,
    last_logits,
    prompt,
    request,
    start,
    tokens_of,
    updates_for,
)
from tests.support.oracle import reference_draft_logits, reference_logits, reference_tokens
from xrun.sampling import Sampling

NGRAM = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}
KINDS = {
    "attention": {},
    "attention ngram": NGRAM,
    "hybrid": {"mtp": 0},
    "hybrid ngram": NGRAM,
    "hybrid mtp": {"mtp": 3},
}


@pytest.fixture
def begin(tiny, trained):
    def get(kind, **options):
        folder = trained.folder if "hybrid" in kind else tiny("llama")
        usual = {"enable_prefix_caching": True, "block_size": 16}
        return start(folder, **usual | KINDS[kind] | options)

    return get


def read(engine, tokens, count=8, **settings):
    """Answer, and hold the logits after the prompt to transformers'. Gives (cached, answer)."""
    number, updates = engine.add(request(tokens, count, **settings)), []
    while not tokens_of(updates):
        updates += engine.step()
    plan = engine.plan
    if plan.limits.mtp:
        expected = reference_draft_logits(plan.model, tokens + tokens_of(updates), plan.drafts)
    else:
        expected = reference_logits(plan.model, tokens)
    assert_same_logits(last_logits(engine), expected[-1])
    updates += finish(engine).get(number, [])
    assert updates[0].cached + sum(each.prefilled for each in updates) == len(tokens)
    return updates[0].cached, tokens_of(updates)


@pytest.mark.parametrize("thinking", ["kept", "dropped"])
@pytest.mark.parametrize(
    "kind", full_but(["attention", "hybrid mtp"], ["attention", "hybrid", "hybrid mtp"])
)
def test_five_turns_read_only_the_last_exchange(begin, kind, thinking):
    engine, history, known = begin(kind, max_num_seqs=1), prompt(20), 0
    for turn in range(5):
        history += prompt(9, turn)
        boundary = len(history)
        # The turn's header, then the token that opens the thinking.
        tokens = [*history, 1, 30, 513]
        # With no token limit, as in a chat, each answer reserves the whole cache.
        stop = reference_tokens(engine.plan.model, tokens, 12)[-1]
        cached, said = read(engine, tokens, None, boundary=boundary, stop_ids={stop})
        assert cached >= known
        history += [1, 30, *([513, *said] if thinking == "kept" else said[-2:]), 2]
        known = len(history) - 2 if thinking == "kept" else boundary


@pytest.mark.parametrize("backend", full_but(["sycl"], ["sycl", "torch"]))
def test_state_after_a_rejection_at_each_position_and_an_interrupt(begin, trained, backend):
    engine, passage, seen = begin("hybrid mtp", backend=backend), trained.passage, set()
    for length in range(8, 40):
        number = engine.add(request(passage[:length], 50))
        (first,), (second,) = engine.step(), engine.step()
        engine.abort(number)
        if second.accepted not in seen:
            seen.add(second.accepted)
            held = passage[:length] + tokens_of([first, second])
            assert read(engine, held + prompt(2))[0] == len(held) - 1
        if len(seen) == 4:
            break
    assert seen == {0, 1, 2, 3}


@pytest.mark.parametrize("kind", ["attention ngram", "hybrid ngram"])
def test_state_after_rejected_ngram_drafts(begin, trained, kind):
    engine, tokens = begin(kind), trained.passage[20:50] * 2 + trained.passage[:21]
    number, updates = engine.add(request(tokens, 200)), []
    while not any(each.drafted > each.accepted for each in updates):
        updates += engine.step()
    engine.abort(number)
    held = tokens + tokens_of(updates)
    assert read(engine, held + prompt(2))[0] == len(held) - 1


def test_state_after_a_stop_token_inside_an_accepted_run(begin, trained):
    engine, passage = begin("hybrid mtp"), trained.passage
    for stop in passage[21:28]:
        held = passage[:20] + tokens_of(
            updates_for(engine, request(passage[:20], 40, stop_ids={stop}))
        )
        assert read(engine, held + prompt(2))[0] == len(held) - 1


@pytest.mark.parametrize("kind", full_but(["attention", "hybrid mtp"], KINDS))
def test_a_regenerated_answer(begin, trained, kind):
    engine, tokens = begin(kind), trained.passage[:40]
    (_, first), (cached, again) = (read(engine, tokens, boundary=37) for _ in range(2))
    assert cached == (37 if "hybrid" in kind else 39)
    assert first == again == reference_tokens(engine.plan.model, tokens, 8)


@pytest.mark.parametrize(
    "kind", full_but(["attention", "hybrid"], ["attention", "hybrid", "hybrid mtp"])
)
def test_regenerating_again_when_an_answer_reserves_the_whole_cache(begin, trained, kind):
    """That is a chat's usual state: one slot, and no token limit."""
    engine, tokens = begin(kind, max_num_seqs=1, max_model_len=64), trained.passage[:40]
    turns = [read(engine, tokens, None, boundary=37) for _ in range(4)]
    assert all(cached >= 37 for cached, _ in turns[1:])
    assert [said for _, said in turns] == [reference_tokens(engine.plan.model, tokens, 24)] * 4


@pytest.mark.parametrize("kind", ["attention", "hybrid mtp"])
def test_an_interrupted_prompt_is_not_read_again(begin, kind):
    engine, tokens = begin(kind, max_num_batched_tokens=20), prompt(70)
    number = engine.add(request(tokens, 5))
    engine.step(), engine.step()
    engine.abort(number)
    assert read(engine, tokens)[0] == 40


@pytest.mark.parametrize(
    "kind", full_but(["attention", "hybrid"], ["attention", "hybrid", "hybrid mtp"])
)
def test_requests_that_run_together_share_a_system_message(begin, kind):
    engine = begin(kind)
    requests = [request(prompt(50) + prompt(6, seed), 9) for seed in range(4)]
    numbers = [engine.add(each) for each in requests]
    updates = finish(engine)
    cold = answer_all(begin(kind, enable_prefix_caching=False), requests)
    assert [tokens_of(updates[each]) for each in numbers] == cold
    # Recurrent state is kept at a fork only once a second prompt has shown where it is.
    assert all(updates[x][0].cached >= 49 for x in numbers[1 + ("hybrid" in kind) :])


@pytest.mark.parametrize("kind", ["attention", "hybrid mtp"])
def test_the_prefix_used_longest_ago_makes_room(begin, kind):
    engine = begin(kind, max_num_seqs=1, max_model_len=96)  # Six pages, and two for each text.
    texts = [prompt(18, seed) for seed in range(4)]
    texts = [tokens + answer(engine, tokens, 5) + [9] for tokens in texts]
    assert read(engine, texts[3], 5)[0] == 22
    assert read(engine, texts[0], 5)[0] == 0
    whole = prompt(90)  # It needs every page.
    assert read(engine, whole, 6)[1] == reference_tokens(engine.plan.model, whole, 6)


def test_nothing_is_reused_when_caching_is_off(begin):
    engine = begin("attention", enable_prefix_caching=False)
    assert [read(engine, prompt(40))[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_state_that_is_not_finite_is_never_reused(tiny, tmp_path, family):
    damaged = shutil.copytree(tiny(family), tmp_path / "damaged")
    tensors = load_file(tiny(family) / "model.safetensors")
    tensors["model.embed_tokens.weight"][2, 5] = torch.nan
    save_file(tensors, damaged / "model.safetensors")
    engine, good = start(damaged, enable_prefix_caching=True, max_num_seqs=1), prompt(20)
    for _ in range(2):
        updates = updates_for(engine, request([*good, 2, 7, 8], 5, boundary=22))
        assert (updates[0].cached, updates[-1].finish) == (0, "error")
    assert answer(engine, good, 5) == reference_tokens(tiny(family), good, 5)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("attention ngram", 0),
        pytest.param("hybrid mtp", 0, marks=pytest.mark.full),
        *(pytest.param(x, seed, marks=pytest.mark.full) for x in KINDS for seed in range(1, 7)),
    ],
)
def test_random_traffic_gives_cold_answers_and_leaks_nothing(begin, trained, kind, seed):
    choose = random.Random(f"{kind} {seed}")
    sizes = {"max_model_len": 80, "max_num_batched_tokens": 24}
    engine = begin(kind, max_num_seqs=3, pages=10, **sizes)  # Pages for two whole contexts.
    texts, requests, said, ended, cached = [trained.passage[:45], prompt(33)], {}, {}, set(), 0

    def add():
        text = choose.choice(texts[:2] + texts[-3:])
        tokens = text[: choose.choice([74, 74, 16, 32, choose.randint(1, 74)])]
        tokens = tokens + prompt(choose.choice([0, 0, 1, 5]), choose.randrange(3))
        sampling = Sampling(temperature=choose.choice([0, 2]), seed=seed, frequency_penalty=0.5)
        boundary = choose.choice([None, choose.randint(0, len(tokens))])
        each = request(tokens, choose.choice([None, *range(1, 16)]), sampling, boundary=boundary)
        number = engine.add(each)
        requests[number], said[number] = each, []

    for _ in range(260):
        action = choose.random()
        if action < 0.25 and engine.pending < 5:
            add()
        elif action > 0.95 and requests:
            engine.abort(choose.choice(list(requests)[-4:]))
        for update in engine.step():
            number, cached = update.request_id, cached + update.cached
            said[number] += update.tokens
            texts.append([*requests[number].prompt, *said[number]])
            ended |= {number} if update.finish else set()
    for number in requests:
        engine.abort(number)

    cold = start(engine.plan.model, mtp=0, **sizes)
    for number, whole in zip(requests, answer_all(cold, requests.values()), strict=True):
        assert said[number] == (whole if number in ended else whole[: len(said[number])])
    assert cached > 100
    # Only if every page is free, or can be freed, do two whole contexts run at once.
    steps, whole = [], [request(prompt(70, number), 10) for number in range(2)]
    numbers = [engine.add(each) for each in whole]
    while engine.busy:
        steps.append(engine.step())
    assert max(map(len, steps)) == 2
    found = [tokens_of(x for step in steps for x in step if x.request_id == y) for y in numbers]
    assert found == answer_all(cold, whole)


@pytest.mark.parametrize("kind", full_but(["attention"], ["attention", "hybrid mtp"]))
def test_a_prefix_serves_only_requests_with_its_salt(begin, kind):
    engine, tokens = begin(kind), prompt(70)
    salts = ["a", "b", None, "", "\ud800"]
    first = [read(engine, tokens, boundary=64, cache_salt=salt) for salt in salts]
    assert first == [(0, first[0][1])] * len(salts)
    assert read(engine, tokens, boundary=64, cache_salt=salts[-1])[0] >= 64


def test_a_prompt_that_is_being_read_is_not_shared_across_salts(begin):
    engine, tokens = begin("attention", max_num_batched_tokens=32), prompt(100)
    numbers = [engine.add(request(tokens, 2, cache_salt=salt)) for salt in "aba"]
    updates = finish(engine)
    assert [sum(x.cached for x in updates[each]) > 0 for each in numbers] == [False, False, True]
