"""Layers that see only a window, or only what an indexer picks, give transformers' results."""

import shutil
from itertools import product

import pytest
from safetensors.torch import load_file, save_file

from tests.models.tiers import cases
from tests.support import drive
from tests.support.drive import answer_all, assert_same_logits, logits, prompt, request, start
from tests.support.oracle import reference_logits, reference_tokens
from tests.support.tiny import edit_config
from tests.support.tiny_configs import WINDOW
from xrun.checkpoint import open_checkpoint
from xrun.engine.engine import Engine

ALL = ["gemma3", "gemma4", "gemma4_moe", "gpt_oss", "qwen4", "qwen4_moe"]
FAMILIES = cases(["gpt_oss", "qwen4_moe"], ALL)  # a sliding window, and an indexer
SMALL = {"block_size": 16, "max_num_batched_tokens": 20}
NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}


def window_pages(engine):
    return sum(map(bool, engine.scheduler.kv_cache.window.device.pins))


@pytest.mark.parametrize(
    ("family", "chunk"), cases([("gpt_oss", 20), ("qwen4_moe", 512)], product(ALL, (1, 20, 512)))
)
def test_every_length_whole_and_in_chunks(tiny, family, chunk):
    folder, tokens = tiny(family), prompt(90)
    expected = reference_logits(folder, tokens)
    engine = start(folder, block_size=16, max_num_batched_tokens=chunk)
    assert_same_logits(logits(engine, tokens), expected)
    if chunk > 1:
        found = answer_all(engine, [request(tokens[:length], 1) for length in range(1, 91)])
        assert found == expected.argmax(-1, keepdim=True).tolist()


@pytest.mark.parametrize(
    ("family", "drafts"), cases([("gemma4", NGRAM)], product(ALL, (None, NGRAM)))
)
def test_batched(tiny, family, drafts):
    folder, prompts = tiny(family), [prompt(length, vocabulary=9) for length in (3, 22, 47)]
    engine = start(folder, speculative_config=drafts, **SMALL)
    ids = [engine.add(request(each, 30)) for each in prompts]
    updates = drive.finish(engine)
    found = [drive.tokens_of(updates[each]) for each in ids]
    assert found == [reference_tokens(folder, each, 30) for each in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_right_and_wrong_drafts_across_the_edges(tiny, family):
    folder, tokens = tiny(family), prompt(9)
    expected = reference_tokens(folder, tokens, 60)
    engine, updates = start(folder, speculative_config=NGRAM, **SMALL), []
    engine.add(request(tokens, 60))
    while engine.busy:
        updates += engine.step()
        for sequence in engine.scheduler.running.values():
            right = expected[len(sequence.tokens) - 9 :][: len(updates) % 5]
            sequence.drafts = [*right, 7, 8][: min(sequence.room, 5)]
    assert drive.tokens_of(updates) == expected
    assert sum(each.accepted for each in updates) > 30


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_of_ten_windows_reads_only_what_is_new(tiny, family):
    folder, history, held = tiny(family), [], []
    engine = start(folder, enable_prefix_caching=True, max_num_seqs=1, **SMALL)
    while len(history) < 10 * WINDOW:
        known, history = max(len(history) - 1, 0), history + prompt(19, len(history))
        engine.add(request(history, 8))
        updates = []
        while engine.busy:
            updates += engine.step()
            held += [window_pages(engine)] if engine.scheduler.kv_cache.window else []
        assert sum(each.cached for each in updates) == known
        history += drive.tokens_of(updates)
    assert history[-8:] == reference_tokens(folder, history[:-8], 8)
    if not family.startswith("qwen"):
        assert max(held) == max(held[: len(held) // 3]) <= 5


def test_a_prefix_whose_window_is_gone_is_read_again_and_then_kept(tiny):
    folder, shared = tiny("gpt_oss"), prompt(70)
    engine, cached = start(folder, enable_prefix_caching=True, **SMALL), []
    for seed in range(3):
        updates = drive.updates_for(engine, request(tokens := shared + prompt(60, seed), 4))
        assert drive.tokens_of(updates) == reference_tokens(folder, tokens, 4)
        cached.append(sum(each.cached for each in updates))
    assert cached[:2] == [0, 0]
    assert cached[2] >= 64  # all of its whole pages


def test_few_window_pages_preempt_requests_and_spill_prefixes(tiny):
    folder, options = tiny("gpt_oss"), {"dtype": "float32", "max_model_len": 256} | SMALL
    plan = drive.plan_for(folder, max_num_seqs=4, kv_offloading_size=0.01, **options)
    engine = Engine(plan.with_cache(window_pages=5), open_checkpoint(str(folder)))
    drive.poison(engine)
    prompts = [prompt(10, seed) for seed in range(4)]
    found = answer_all(engine, [request(each, 50) for each in prompts])
    assert found == [reference_tokens(folder, each, 50) for each in prompts]
    updates = drive.updates_for(engine, request(again := [*prompts[0], *found[0], 5], 4))
    assert updates[0].cached == 59
    assert drive.tokens_of(updates) == reference_tokens(folder, again, 4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": WINDOW}),
        ("mixtral", {"sliding_window": WINDOW}),
        ("qwen2", {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_older_families_go_past_their_window(tiny, family, changes):
    folder = tiny(family, **changes)
    engine = start(folder, backend="torch", kv_offloading_size=0.01, enable_prefix_caching=True)
    drive.assert_gives_reference(engine, folder, 70)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("gemma3", {"sliding_window": WINDOW - 1}),
        ("gpt_oss", {"sliding_window": WINDOW + 1}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("qwen4_moe", {"indexer_budget": 2048}),
        ("qwen4_moe", {"output_gate_type": "silu"}),
    ],
    ids="".join,
)
def test_the_tolerance_shows_a_wrong_setting(tiny, tmp_path, family, fault):
    folder, tokens = edit_config(shutil.copytree(tiny(family), tmp_path / "m"), **fault), prompt(40)
    found = logits(start(folder, backend="torch"), tokens)
    with pytest.raises(AssertionError):
        assert_same_logits(found, reference_logits(tiny(family), tokens), 0.01)


def test_the_tolerance_shows_a_dropped_sink(tiny, tmp_path):
    folder, tokens = shutil.copytree(tiny("gpt_oss"), tmp_path / "m"), prompt(40)
    tensors = load_file(tiny("gpt_oss") / "model.safetensors")
    tensors["model.layers.1.self_attn.sinks"][2] = -1e4
    save_file(tensors, folder / "model.safetensors")
    found = logits(start(folder, backend="torch"), tokens)
    with pytest.raises(AssertionError):
        assert_same_logits(found, reference_logits(tiny("gpt_oss"), tokens), 0.01)
