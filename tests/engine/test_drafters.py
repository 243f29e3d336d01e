"""Every method at every depth gives the text of plain decoding, and drafts what its oracle does."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.test_speculation import PENALISED, ragged
from tests.support.drafters import BLOCK, dflash_for, reference_block
from tests.support.drive import (
    answer_all,
    assert_same_logits,
    finish,
    full_but,
    poison,
    prompt,
    request,
    start,
    tokens_of,
    updates_for,
)
from tests.support.oracle import reference_model, reference_tokens
from tests.support.threads import start_on_threads
from xrun.sampling import Sampling

METHODS = ("mtp", "ngram", "llama", "qwen3_5", "dflash", "dflash2")
full = pytest.mark.full


@pytest.fixture(scope="module")
def drafting(drafter):
    """The options for a method, with a fixed count or an adaptive one."""

    def options(method, count=None, **more):
        source = {"method": method} if method in METHODS[:2] else {"model": str(drafter(method))}
        lookup = {"prompt_lookup_min": 1} if method == "ngram" else {}
        return {"speculative_config": source | lookup | {"num_speculative_tokens": count} | more}

    return options


class NoMultiplesOfSeven:
    """A constraint with state: after an even count of tokens, it bans every seventh id."""

    def __init__(self):
        self.count = 0
        self.mask = np.packbits(np.arange(544) % 7 > 0, bitorder="little").view(np.int32)

    def is_ready(self):
        return True

    def masks(self, drafts):
        masks = [None if (self.count + at) % 2 else self.mask for at in range(len(drafts) + 1)]
        banned = (at for at, x in enumerate(drafts) if masks[at] is not None and x % 7 == 0)
        return masks[: next(banned, len(drafts)) + 1]

    def advance(self, tokens):
        self.count += len(tokens)


def mixed_load(passage):
    return [
        *ragged(passage),
        request(passage[:9], 30, PENALISED),
        request(passage[:30], 30, Sampling(temperature=1.5, seed=3)),
        request(passage[:20], 30, constraint=NoMultiplesOfSeven()),
        request(passage[:60] + passage[:20], 40),
    ]


@pytest.fixture(scope="module")
def plain(trained):
    answers = answer_all(start(trained.folder, mtp=0), mixed_load(trained.passage))
    assert answers[1] == reference_tokens(trained.folder, trained.passage[:62], 25)
    assert answers[-2] != trained.passage[20:50]
    return answers


def assert_plain(engine, trained, plain):
    numbers = [engine.add(each) for each in mixed_load(trained.passage)]
    updates = finish(engine)
    assert [tokens_of(updates[each]) for each in numbers] == plain
    return [each for found in updates.values() for each in found]


@pytest.mark.parametrize("method", full_but(["llama"], METHODS))
@pytest.mark.parametrize(
    "count",
    [pytest.param(None, marks=full), *(pytest.param(x, marks=full) for x in range(1, 16)), 16],
)
def test_a_mixed_load_then_its_prefixes_again_in_too_few_pages(
    trained, drafting, plain, method, count
):
    options = {"enable_prefix_caching": True, "block_size": 16, "max_num_batched_tokens": 48}
    engine = start(
        trained.folder, pages=15, max_model_len=192, **options, **drafting(method, count)
    )
    preempt, preempted = engine.scheduler.preempt, []
    engine.scheduler.preempt = lambda: preempted.append(preempt()) or preempted[-1]
    updates = assert_plain(engine, trained, plain) + assert_plain(engine, trained, plain)
    assert sum(x.drafted for x in updates) > sum(x.accepted for x in updates) > 0
    assert sum(x.cached for x in updates) > 0
    if count:
        assert max(x.drafted for x in updates) == count
        assert max(x.accepted for x in updates) >= min(count, 4)
    assert preempted or count != 16


@pytest.mark.parametrize("method", full_but(["dflash2"], METHODS))
def test_two_ranks(trained, drafting, plain, method):
    engine = start_on_threads(trained.folder, 2, **drafting(method, 16))
    assert max(x.accepted for x in assert_plain(engine, trained, plain)) >= 4
    engine.close()


@pytest.mark.parametrize("method", full_but(["dflash2"], ["qwen3_5", "dflash2"]))
def test_torch_gives_the_same_text_among_the_first_tokens_alone(trained, drafting, method):
    options = drafting(method, 5, draft_vocab_size=448)
    engine = start(trained.folder, backend="torch", **options)
    biased = request(
        trained.passage[:20], 12, replace(PENALISED, temperature=0), logit_bias={500: 1.0}
    )
    updates = updates_for(engine, biased)
    assert [tokens_of(updates)] == answer_all(start(trained.folder, mtp=0), [biased])
    assert sum(x.accepted for x in updates) > 0


def offers(engine, tokens, steps):
    """The text so far, the network's drafts and how many of the last were kept, at each step."""
    number, tokens = engine.add(request(tokens, 100)), list(tokens)
    for _ in range(steps):
        (update,) = engine.step()
        tokens += update.tokens
        if drafts := engine._output.drafts[0]:
            yield tokens, drafts, update
    engine.abort(number)


@pytest.mark.parametrize("ranks", full_but([1], [1, 2]))
@pytest.mark.parametrize("method", ["dflash", "dflash2"])
def test_dflash_gives_its_makers_logits(trained, drafter, drafting, method, ranks):
    options = drafting(method, BLOCK - 1, prompt_lookup_max=0) | {"max_num_batched_tokens": 16}
    engine = (
        start(trained.folder, **options)
        if ranks == 1
        else start_on_threads(trained.folder, 2, **options)
    )
    kept = []
    for tokens, drafts, update in offers(engine, trained.passage[:40], 9):
        logits, expected = reference_block(drafter(method), trained.folder, tokens, BLOCK)
        assert drafts == expected
        if ranks == 1:
            found = engine.runner.program.workspace.buffers["draft logits"][: (BLOCK - 1) * 544]
            assert_same_logits(found.view(BLOCK - 1, -1)[:, :515], logits)
        kept += [update.accepted] * bool(update.drafted)
    assert min(kept) < BLOCK - 1
    assert max(kept) > 1
    engine.close()


def test_dflash_reads_the_mean_of_qwen4s_streams(tiny, tmp_path):
    kinds = ["linear_attention", "linear_attention", "full_attention"]
    target = tiny("qwen4_moe", num_hidden_layers=3, layer_types=kinds, ple_layer_ids=[2])
    taps = {"dflash_config": {"target_layer_ids": [0, 1]}}
    dflash_for(reference_model(target), **taps).save_pretrained(tmp_path)
    config = {"model": str(tmp_path), "num_speculative_tokens": BLOCK - 1, "prompt_lookup_max": 0}
    engine = start(target, speculative_config=config)
    for tokens, drafts, _ in offers(engine, prompt(30), 3):
        logits, expected = reference_block(tmp_path, target, tokens, BLOCK)
        found = engine.runner.program.workspace.buffers["draft logits"][: (BLOCK - 1) * 544]
        assert_same_logits(found.view(BLOCK - 1, -1)[:, :515], logits)
        assert drafts == expected
    assert tokens[30:] == reference_tokens(target, prompt(30), len(tokens) - 30)


@pytest.mark.parametrize("family", full_but(["llama"], ["llama", "qwen3_5"]))
def test_a_draft_model_drafts_its_own_greedy_text(trained, drafter, drafting, family):
    options = drafting(family, 6, prompt_lookup_max=0) | {"enable_prefix_caching": True}
    engine = start(trained.folder, block_size=16, max_num_batched_tokens=32, **options)
    kept = set()
    for length in (70, 90):  # The second finds pages that the draft model has filled.
        for tokens, drafts, update in offers(engine, trained.passage[:length], 14):
            assert drafts == reference_tokens(drafter(family), tokens, 6)
            kept.add(update.accepted)
    assert {0, 6} <= kept


def test_a_draft_model_with_a_shorter_vocabulary(tiny):
    target, tokens = tiny("llama", vocab_size=530), [*prompt(20), 525]
    config = {"model": str(tiny("qwen3")), "num_speculative_tokens": 3}
    updates = updates_for(start(target, speculative_config=config), request(tokens, 12))
    assert tokens_of(updates) == reference_tokens(target, tokens, 12)
    assert any(x.drafted == 3 for x in updates)


@pytest.mark.parametrize("backend", ["torch", pytest.param("sycl", marks=full)])
@pytest.mark.parametrize("sizes", full_but([(515, 2048)], [(515, 2048), (2048, 515)]))
def test_either_embedding_may_have_any_padding(tiny, sizes, backend):
    target, drafter = (tiny("llama", vocab_size=size) for size in sizes)
    config = {"model": str(drafter), "num_speculative_tokens": 3}
    tokens, penalised = [*prompt(20), sizes[0] - 1], replace(PENALISED, temperature=0)
    requests = [request(tokens, 30), request(tokens, 30, penalised, logit_bias={sizes[0] - 2: 1.0})]
    engine = start(target, backend=backend, speculative_config=config)
    updates = [updates_for(engine, each) for each in requests]
    assert list(map(tokens_of, updates)) == answer_all(start(target, backend=backend), requests)
    assert any(x.drafted for each in updates for x in each)


def test_a_long_match_in_the_text_goes_before_the_head(trained):
    text, engine = prompt(40), start(trained.folder, mtp=5)
    engine.add(request(text + text[:20], 9, logit_bias={text[20]: 100.0}))
    engine.step()
    assert engine.scheduler.schedule().decoding[0].tokens == text[20:26]


@pytest.mark.parametrize("method", full_but(["dflash"], ["mtp", "llama", "dflash"]))
def test_drafts_stop_at_the_end_of_the_context(trained, drafting, method):
    engine = start(trained.folder, max_model_len=64, block_size=16, **drafting(method, 16))
    poison(engine)
    lengths = {engine.add(request(trained.passage[:at], None)): at for at in (40, *range(57, 64))}
    for number, updates in finish(engine).items():
        assert tokens_of(updates) == trained.passage[lengths[number] : 64]


def test_prompts_join_a_step_that_drafts_have_filled(trained):
    engine, passage = start(trained.folder, max_num_seqs=7), trained.passage
    lengths = {engine.add(request(passage[:at], 30)): at for at in range(20, 24)}
    early = engine.step()
    for sequence in engine.scheduler.running.values():
        sequence.drafts = passage[len(sequence.tokens) :][:15]
    lengths |= {engine.add(request(passage[:at], 30, logprobs=1)): at for at in range(5, 8)}
    buffers = dict(engine.runner.program.workspace.buffers)
    updates = finish(engine)
    assert [x[0].accepted for x in updates.values()] == [15] * 4 + [0] * 3
    assert all(
        x is buffers[name]
        for name, x in engine.runner.program.workspace.buffers.items()
        if "logits" in name
    )
    for number, at in lengths.items():
        found = tokens_of([x for x in early if x.request_id == number] + updates[number])
        assert found == passage[at : at + 30]


@pytest.mark.parametrize("method", full_but(["mtp"], ["mtp", "llama"]))
def test_a_mixed_load_at_adaptive_depth(trained, drafting, plain, method):
    updates = assert_plain(start(trained.folder, **drafting(method)), trained, plain)
    assert any(update.drafted for update in updates)
