"""Wherever the experts live and whatever the card caches, the tokens are an unsplit run's."""

import functools
from dataclasses import replace

import pytest
import torch

from benchmarks.rows import EXPERTS_MODEL
from tests.support import drive, exports
from tests.support.drive import answer_all, assert_gives_reference, plan_for, prompt, request, start
from xrun.checkpoint import open_checkpoint
from xrun.engine.engine import Engine
from xrun.errors import ModelError
from xrun.models.offload.expert_cache import ExpertCache
from xrun.models.offload.host_experts import HostLayer
from xrun.plan import placement

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
# The longest goes up to the card a layer at a time, and joins while the others decode. For the one
# before it, only the busiest experts do.
REQUESTS = [request(prompt(x, vocabulary=9), count) for x, count in ((3, 20), (40, 6), (90, 12))]


def split(folder, layers, cached, **options):
    options = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 2} | options
    plan = plan_for(folder, n_cpu_moe=layers, enable_prefix_caching=False, **options)
    if layers:
        plan = replace(plan, host_weights=replace(plan.host_weights, cached_experts=cached))
    drive.poison(engine := Engine(plan, open_checkpoint(str(folder))))
    return engine


@functools.cache
def unsplit(folder, **options):
    return answer_all(split(folder, 0, 0, **options), REQUESTS)


@pytest.mark.parametrize("drafts", [None, NGRAM], ids=["plain", "drafts"])
@pytest.mark.parametrize(("layers", "cached"), [(1, 0), (2, 1), (4, 2), (4, 6)])
def test_each_split_and_cache_size(tiny, layers, cached, drafts):
    folder = tiny("granitemoe", num_hidden_layers=4)
    engine = split(folder, layers, cached, speculative_config=drafts)
    assert answer_all(engine, REQUESTS) == unsplit(folder)
    traffic, sizes = engine.runner.program.host.traffic, engine.plan.host_weights
    assert (traffic.hits > 0, traffic.misses > 0) == (cached > 0, True)
    assert traffic.staged_bytes == sizes.bytes


@pytest.mark.full
@pytest.mark.parametrize("drafts", [None, NGRAM], ids=["plain", "drafts"])
@pytest.mark.parametrize(("layers", "cached"), [(1, 32), (3, 0), (12, 5), (24, 1), (24, 16)])
def test_the_real_granite(layers, cached, drafts):
    expected = unsplit(EXPERTS_MODEL)
    engine = split(EXPERTS_MODEL, layers, cached, speculative_config=drafts)
    assert answer_all(engine, REQUESTS) == expected


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_moe", "qwen4_moe"])
def test_biases_gains_and_shared_experts(tiny, family):
    assert_gives_reference(split(tiny(family), 2, 3, backend="torch"), tiny(family), 70, 20)


def test_rounded_activations(tiny):
    folder, options = tiny("granitemoe"), {"dtype": "bfloat16", "quantization": "int8"}
    engines = [split(folder, layers, 2, max_num_batched_tokens=5, **options) for layers in (2, 0)]
    drive.assert_same_logits(*(drive.logits(each, prompt(30)) for each in engines), 0.01)


@pytest.mark.full
def test_experts_in_activation_order(tiny, tmp_path):
    how = {"preset": "W4A16_ASYM", "group_size": 64, "shuffle": True}
    folder, reference = exports.compressed(tiny("qwen3_moe"), tmp_path, **how)
    assert_gives_reference(split(folder, 2, 3), reference, 70, 20)


@pytest.mark.parametrize("apart", [False, True])
def test_ranks_and_an_embedding_on_disk(tiny, on_ranks, apart):
    options = {"n_cpu_moe": 2, "moe_cache_mib": 1, "enable_expert_parallel": apart}
    engine = on_ranks(tiny("mixtral"), 2, backend="torch", **options)
    assert engine.plan.disk_table_bytes == 515 * 128 * 4
    assert_gives_reference(engine, tiny("mixtral"), 70)


def test_the_plan_counts_what_each_side_holds(tiny):
    engine = start(tiny("granitemoe", num_hidden_layers=4), n_cpu_moe=3, moe_cache_mib=6)
    plan, whole = engine.plan, plan_for(engine.plan.model, dtype="float32")
    assert plan.host_weights.bytes == 3 * 6 * 3 * 256 * 128 * 4
    assert plan.memory.weights == whole.memory.weights - plan.host_weights.bytes
    assert plan.host_weights.cached_experts == 5
    program = engine.runner.program
    buffers = (program.inputs, program.outputs, program.top, program.prompt_logprobs)
    held = sum(each.nbytes for each in (program.arena, program.workspace, *buffers))
    assert plan.memory.total - plan.memory.weights == held


def test_more_than_the_host_has_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(placement, "host_memory", lambda: 1 << 20)
    with pytest.raises(ModelError, match=r"experts of 2 layers .* of host memory"):
        plan_for(tiny("granitemoe"), n_cpu_moe=9)


@pytest.mark.parametrize("side", ["card", "host"])
def test_a_tensor_on_the_wrong_side_is_noticed(tiny, side):
    engine = split(tiny("granitemoe"), 1, 6 * (side == "card"))
    layer: HostLayer = engine.runner.program.host.layers[0]
    if side == "card":
        layer.cache.experts = layer.layer.experts
    else:
        assert layer.shared.holds(layer.layer.experts.tensors[0])
        layer.layer.experts = layer.layer.experts.map(torch.clone)
    with pytest.raises(Exception, match="codes is not memory of this queue"):
        drive.answer(engine, prompt(3), 5)


def test_a_full_cache_gives_up_its_oldest_for_an_expert_that_was_missed_twice():
    cache = ExpertCache(None, 2, is_borrowed=False)

    def step(*experts):
        rows = dict.fromkeys(experts, 1)
        return cache.admit_recurring(cache.use(rows), rows)

    assert [step(4), step(5), step(4, 6), step(6)] == [[(4, 0)], [(5, 1)], [], [(6, 1)]]
    # The card may still be computing both of its own.
    assert [step(4, 6, 7), step(4, 6, 7), step(6, 7)] == [[], [], [(7, 0)]]


def test_a_short_turn_uploads_the_busiest_experts_while_the_cpu_does_the_rest():
    cache = ExpertCache(None, 8, is_borrowed=False)
    assert cache.admit_busiest({0: 3, 1: 2, 2: 1}) == []  # Three reads take less than an upload.
    rows = {0: 6, 1: 40, 2: 2, 3: 30, 4: 9, 5: 20, 6: 1}
    # After two uploads, of 24 each, the CPU has 20 + 9 + 6 + 5 + 5 left.
    assert cache.admit_busiest(rows) == [(1, 0), (3, 1)]
    assert cache.use(rows).keys() == {0, 2, 4, 5, 6}
    cache.count = 2
    assert cache.admit_busiest({1: 50, 3: 1, 7: 45, 8: 45}) == [(7, 1)]


def test_a_short_turn_moves_less_than_half_of_the_experts(tiny):
    folder = tiny("granitemoe", num_local_experts=16, num_hidden_layers=4)
    engine = split(folder, 4, 4)
    assert_gives_reference(engine, folder, 75, 4)
    engine = split(folder, 4, 4)
    drive.answer(engine, prompt(75), 1)
    traffic = engine.runner.program.host.traffic
    assert traffic.staged_bytes == 0
    assert 0 < traffic.cached_bytes <= engine.plan.host_weights.bytes / 4
