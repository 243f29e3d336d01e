"""Logit biases, a least length and the prompt's log-probabilities, against transformers."""

import random
from functools import partial

import pytest
import torch

from tests.support.drive import (
    answer,
    finish,
    full_but,
    prompt,
    request,
    start,
    tokens_of,
    updates_for,
)
from tests.support.oracle import reference_logits
from xrun.engine.request import Request
from xrun.engine.sequence import Sequence
from xrun.sampling import Sampling

ENGINES = pytest.mark.parametrize(
    "options",
    full_but([{"mtp": 3}], [{"mtp": 3}, {"backend": "torch"}, {"tensor_parallel_size": 2}]),
    ids=str,
)


def prompt_logprobs(updates):
    return [each for update in updates for each in update.prompt_logprobs]


def assert_scored(found, folder, tokens):
    expected = reference_logits(folder, tokens)[:-1].log_softmax(1)
    own = expected[range(len(tokens) - 1), tokens[1:]]
    assert [x.logprob for x in found] == pytest.approx(own.tolist(), abs=2e-3)
    assert [x.top[0][0] for x in found] == expected.argmax(1).tolist()


@ENGINES
def test_each_field_changes_its_own_request_alone(trained, options):
    engine = start(trained.folder, max_num_batched_tokens=48, **options)
    opening, following = trained.passage[:40], trained.passage[40:70]
    bias, stop = {following[2]: -100.0, following[9]: 6.5, 499: 9.0}, following[4]
    plain = engine.add(request(opening, 30))
    biased = engine.add(request(opening, 30, logit_bias=bias))
    scored = engine.add(request(text := trained.passage[5:106], 2, prompt_logprobs=2))
    stopping = {"stop_ids": frozenset({stop}), "logit_bias": {stop: 100.0}}
    held = engine.add(request(opening, 30, min_tokens=6, **stopping))
    updates = finish(engine)

    tokens = tokens_of(updates[biased])
    logits = reference_logits(trained.folder, opening + tokens)[39:-1].clone()
    logits[:, list(bias)] += torch.tensor(list(bias.values()))
    assert tokens == logits.argmax(1).tolist() != tokens_of(updates[plain]) == following

    tokens = tokens_of(updates[held])
    logits = reference_logits(trained.folder, opening + tokens)[39:45].clone()
    logits[:, stop] = -torch.inf
    assert tokens == [*logits.argmax(1).tolist(), stop]

    assert_scored(prompt_logprobs(updates[scored]), trained.folder, text)
    assert not prompt_logprobs(updates[plain])
    # The next request in the slot does not inherit the biases.
    again = [engine.add(request(opening, 30)) for _ in range(4)]
    assert [tokens_of(each) for each in map(finish(engine).get, again)] == [following] * 4


def test_a_prompt_is_scored_once_though_it_is_cached_or_preempted(trained):
    engine = start(
        trained.folder,
        enable_prefix_caching=True,
        max_num_batched_tokens=16,
        max_model_len=128,
        block_size=16,
        pages=8,
        mtp=0,
    )
    text = trained.passage[:90]
    updates_for(engine, request(text, 1))
    assert_scored(
        prompt_logprobs(updates_for(engine, request(text, 1, prompt_logprobs=1))),
        trained.folder,
        text,
    )
    # The first grows into a third page while the second is being read. It is scored too, since
    # the second would otherwise give way to it for a time that depends on the machine.
    engine.add(request(prompt(30), 20, prompt_logprobs=1))
    scored, preempted, found = engine.add(request(text, 1, prompt_logprobs=1)), False, []
    while engine.busy:
        found += prompt_logprobs(x for x in engine.step() if x.request_id == scored)
        preempted |= bool(found) and scored in engine.scheduler.waiting
    assert preempted
    assert_scored(found, trained.folder, text)


@pytest.mark.parametrize("size", full_but([3], [1, 3]))
def test_a_quote_from_the_prompt_goes_on_greedily_with_and_without_drafts(trained, size):
    tokens = trained.passage[20:50] + trained.passage[:12]
    sampling = Sampling(temperature=1.2, presence_penalty=2, quote_tokens=size, seed=1)
    engines = [start(trained.folder, **options) for options in ({"backend": "torch", "mtp": 0}, {})]
    found, drafted = (answer(engine, tokens, 60, sampling) for engine in engines)
    assert drafted == found
    likeliest = reference_logits(trained.folder, tokens + found)[len(tokens) - 1 :].argmax(1)
    is_likeliest = {True: [], False: []}
    for at in range(1, len(found)):
        last = found[max(at - size, 0) : at]
        quotes = occurrences(last, found[:at]) <= 2 * occurrences(last, tokens)
        is_likeliest[quotes].append(found[at] == likeliest[at])
    assert len(is_likeliest[True]) > 8
    assert all(is_likeliest[True])
    assert not all(is_likeliest[False])


def occurrences(phrase, tokens):
    return sum(tokens[at : at + len(phrase)] == phrase for at in range(len(tokens)))


def test_a_third_copy_of_the_prompt_is_no_quote_so_that_a_loop_can_end():
    sampling = Sampling(temperature=1, quote_tokens=2)
    sequence = Sequence(0, Request(prompt=[1, 2, 3, 9], sampling=sampling), context=100)
    sequence.extend([1])
    sequence.drafts = [2, 3, 1, 2, 3, 1, 2, 3]
    assert sequence.quoting() == [True, True, True, False, True, True, False, False, False]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_quotes_are_counted_as_by_a_search_of_the_whole_text(size):
    def quotes(answer, text):
        answer, text = bytes(answer), bytes(text)
        return answer.count(answer[-size:]) <= 2 * text.count(answer[-size:])

    for seed in range(20):
        draw = partial(random.Random(seed).choices, [1, 1, 2, 3])
        text, sampling = draw(k=seed + 1), Sampling(temperature=1, quote_tokens=size)
        sequence = Sequence(0, Request(prompt=text, sampling=sampling), context=1000)
        for _ in range(30):
            sequence.extend(draw(k=4))
            found, sequence.drafts = sequence.tokens[len(text) :], draw(k=3)
            wanted = [quotes(found + sequence.drafts[:count], text) for count in range(4)]
            assert sequence.quoting() == wanted
