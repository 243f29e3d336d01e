"""However a model is split over ranks, it computes what transformers computes."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.models.tiers import cases
from tests.support.drive import (
    answer_all,
    assert_drafts_match,
    assert_gives_reference,
    logits,
    plan_for,
    prompt,
    request,
    start,
    tokens_of,
    updates_for,
)
from tests.support.oracle import reference_logits, reference_tokens
from tests.support.tiny_configs import FAMILIES
from xrun.devices.device import Device
from xrun.errors import ModelError
from xrun.kernels.layouts.mailbox import MailboxShape
from xrun.kernels.op import HostCall
from xrun.models.families import open_model
from xrun.plan.dump import Sketch
from xrun.plan.plan import Plan
from xrun.sampling import Sampling

BACKENDS = ["sycl", "torch"]
SYCL_IN_CI = ["sycl", pytest.param("torch", marks=pytest.mark.full)]
SAMPLINGS = [
    Sampling(temperature=1.5, top_p=0.95),
    Sampling(temperature=0),
    Sampling(temperature=1, top_k=20, top_p=0.8, repetition_penalty=1.3),
    Sampling(temperature=2, min_p=0.1, presence_penalty=1.5, frequency_penalty=0.5),
    Sampling(temperature=3, top_k=5),
]


def splits():
    """The quick cases split each kind of layer once."""
    quick = {
        ("llama", 3, False, "torch"),
        ("qwen2", 4, False, "sycl"),
        ("qwen3_moe", 3, True, "sycl"),
        ("qwen3_next", 4, False, "sycl"),
        ("gemma4_moe", 2, False, "sycl"),
        ("gpt_oss", 2, False, "sycl"),
        ("qwen4_moe", 2, True, "sycl"),
    }
    for case in itertools.product(FAMILIES, (2, 3, 4), (False, True), BACKENDS):
        family, ranks, apart, backend = case
        has_experts = FAMILIES[family].keys() & {"num_experts_per_tok", "top_k_experts"}
        if (apart and not has_experts) or (family, ranks) == ("llama", 4):
            continue
        name = f"{family}-{ranks}-{'experts' if apart else 'widths'}-{backend}"
        marks = () if case in quick else pytest.mark.full
        yield pytest.param(family, ranks, apart, backend, id=name, marks=marks)


@pytest.mark.parametrize(("family", "ranks", "apart", "backend"), list(splits()))
def test_each_family(tiny, on_ranks, family, ranks, apart, backend):
    """The vocabulary is odd, and most of them have fewer KV heads than ranks."""
    options = {"enable_expert_parallel": apart, "backend": backend, "max_num_batched_tokens": 50}
    assert_gives_reference(on_ranks(tiny(family), ranks, **options), tiny(family), 70)


@pytest.mark.parametrize(
    ("ranks", "backend"), cases([(3, "sycl")], itertools.product((2, 3), BACKENDS))
)
def test_sizes_that_fit_no_block_with_every_bias(tiny, on_ranks, ranks, backend):
    sizes = {"hidden_size": 75, "intermediate_size": 101, "head_dim": 24}
    folder = tiny("llama", **sizes, attention_bias=True, mlp_bias=True)
    assert_gives_reference(on_ranks(folder, ranks, backend=backend), folder)


@pytest.mark.parametrize("ranks", cases([4], [2, 5]))
def test_kv_heads_that_ranks_cannot_share_evenly(tiny, on_ranks, ranks):
    folder = tiny("qwen3", num_attention_heads=6, num_key_value_heads=3)
    assert_gives_reference(on_ranks(folder, ranks), folder)


@pytest.mark.parametrize(
    ("family", "options", "most"),
    cases(
        [("llama", {}, 3)],
        [("qwen3_5_moe", {}, 4), ("qwen3_moe", {"enable_expert_parallel": True}, 6)],
    ),
)
def test_a_refusal_lists_the_counts_that_work(tiny, on_ranks, family, options, most):
    counts = ", ".join(map(str, range(1, most + 1)))
    with pytest.raises(ModelError, match=rf"over {most + 1} ranks.*\n.*: {counts}\.$"):
        plan_for(tiny(family), tensor_parallel_size=most + 1, device="cpu", **options)
    assert_gives_reference(on_ranks(tiny(family), most, **options), tiny(family))


@pytest.mark.parametrize("backend", SYCL_IN_CI)
def test_a_batch_of_different_samplings_gives_the_tokens_of_one_rank(tiny, on_ranks, backend):
    requests = [
        request(prompt(3 + 7 * number), 6 + 4 * number, replace(sampling, seed=number))
        for number, sampling in enumerate(SAMPLINGS)
    ]
    expected = answer_all(start(tiny("qwen3_moe"), backend=backend), requests)
    engine = on_ranks(tiny("qwen3_moe"), 3, backend=backend, enable_expert_parallel=True)
    assert answer_all(engine, requests) == expected


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_drafted_step_has_no_host_call_and_few_exchanges(trained, ranks):
    plan = plan_for(trained.folder, tensor_parallel_size=ranks, mtp=2, device="cpu")
    sketch = Sketch(plan, open_model(str(trained.folder)))
    for traced in (sketch.decode(1, 3), sketch.prefill(plan.max_num_batched_tokens)):
        assert not [item.name for _, item in traced if isinstance(item, HostCall)]
    layers = len(sketch.program.model.layers)
    sends = Counter(type(op).__name__ for op, item in sketch.decode(1, 3) if item.name == "send")
    # Two sums a layer, which the norms receive; the MTP head has one layer, and runs twice.
    # One for each pass's embedding, and one gather for each time that tokens are sampled.
    assert sends == {"Norm": 2 * layers + 4, "AllReduce": 3, "AllGather": 3}


@pytest.mark.parametrize("path", ["host", pytest.param("distributed", marks=pytest.mark.full)])
def test_the_other_paths_give_the_same_tokens(trained, on_ranks, monkeypatch, path):
    monkeypatch.setenv("XRUN_COLLECTIVES", path)
    requests = [request(trained.passage[:9], 12, replace(x, seed=1)) for x in SAMPLINGS[:3]]
    engine = on_ranks(trained.folder, 2, mtp=2)
    assert engine.runner.program.group.mailboxes is None
    assert answer_all(engine, requests) == answer_all(start(trained.folder, mtp=2), requests)


@pytest.mark.parametrize(
    ("family", "gibibytes", "apart"),
    [
        ("qwen3_moe", (24, 12), True),
        ("qwen3_next", (12, 32, 16), False),
        ("qwen2", (32, 12, 12, 24), False),
    ],
)
def test_unequal_shares(tiny, on_ranks, monkeypatch, family, gibibytes, apart):
    devices = [Device(id="cpu", name="CPU", total=x << 30, free=1 << 30) for x in gibibytes]
    monkeypatch.setattr("xrun.plan.planner.choose_devices", lambda *_: devices)
    engine = on_ranks(tiny(family), len(devices), enable_expert_parallel=apart)
    assert_gives_reference(engine, tiny(family), 70)
    held = [len(runner.program.model.own_tokens) for runner in engine.runners]
    assert held == pytest.approx([sum(held) * x / sum(gibibytes) for x in gibibytes], abs=64)


def test_drafts_on_unequal_shares(trained, on_ranks, monkeypatch):
    devices = [Device(id="cpu", name="CPU", total=x << 30, free=1 << 30) for x in (12, 32)]
    monkeypatch.setattr("xrun.plan.planner.choose_devices", lambda *_: devices)
    updates = updates_for(on_ranks(trained.folder, 2, mtp=2), request(trained.passage[:10], 30))
    assert tokens_of(updates) == reference_tokens(trained.folder, trained.passage[:10], 30)
    assert sum(x.accepted for x in updates) > 0


@pytest.mark.parametrize("family", cases(["qwen3_5_moe"], ["qwen3_moe"]))
def test_a_reused_prefix(tiny, on_ranks, family):
    engine = on_ranks(tiny(family), 2, enable_prefix_caching=True, block_size=16)
    first = prompt(45)
    second = first + tokens_of(updates_for(engine, request(first, 6, boundary=37))) + prompt(5)
    for tokens, least in [(second, 45), (first[:40] + prompt(7), 32)]:
        updates = updates_for(engine, request(tokens, 6))
        assert sum(update.cached for update in updates) >= least
        assert tokens_of(updates) == reference_tokens(tiny(family), tokens, 6)


@pytest.mark.parametrize("backend", SYCL_IN_CI)
def test_the_int4_hybrid_drafts_as_on_one_rank(trained, trained_int4, on_ranks, backend):
    folder, reference = trained_int4
    options, requested = {"mtp": 2, "backend": backend}, request(trained.passage[:10], 30)
    engine = on_ranks(folder, 2, **options)
    found, alone = (updates_for(each, requested) for each in (engine, start(folder, **options)))
    assert [(x.tokens, x.accepted) for x in found] == [(x.tokens, x.accepted) for x in alone]
    assert tokens_of(found) == reference_tokens(reference, requested.prompt, 30)
    assert sum(assert_drafts_match(engine, reference, trained.passage[:20], 4)) > 0


def test_the_4_bit_copy_of_the_head_is_split_too(trained, trained_int4, on_ranks):
    engine = on_ranks(trained_int4.folder, 2, mtp=2, dtype="bfloat16")
    updates = updates_for(engine, request(trained.passage[:10], 40))
    assert engine.plan.draft_head_copy
    assert tokens_of(updates) == trained.passage[10:50]
    assert sum(x.accepted for x in updates) > 0.3 * sum(x.drafted for x in updates)


@pytest.mark.parametrize("apart", [False, True])
def test_each_rank_holds_its_share_of_the_weights(tiny, on_ranks, apart):
    folder = tiny("qwen3_moe", num_experts=8, num_key_value_heads=4, num_attention_heads=8)
    engine = on_ranks(folder, 4, enable_expert_parallel=apart, backend="torch")
    on_disk = (folder / "model.safetensors").stat().st_size
    assert engine.plan.memory.weights == pytest.approx(on_disk / 4, rel=0.03)
    for runner in engine.runners:
        (down,) = runner.program.model.layers[0].feed_forward.experts.down.matrices
        assert down.weight.nbytes == 8 * 768 * 128 * torch.float32.itemsize / 4


@pytest.mark.parametrize("ranks", [2, 3])
def test_parts_in_bfloat16_as_between_cards_stay_near_transformers(
    tiny, on_ranks, monkeypatch, ranks
):
    def as_on_cards(plan):
        return MailboxShape.of(
            ranks, plan.limits.rows + plan.limits.chunk, plan.widest_sum, "bfloat16"
        )

    monkeypatch.setattr(Plan, "mailbox", property(as_on_cards))
    model, tokens = tiny("llama"), prompt(70)
    found, expected = logits(on_ranks(model, ranks), tokens), reference_logits(model, tokens)
    # The lower bound shows that the parts were rounded. bfloat16 has 8 bits.
    assert 2**-14 < (found - expected).norm() / expected.norm() < 2**-7
