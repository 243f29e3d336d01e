"""The plan's sums for --kv-offloading-size."""

import pytest

from tests.cli.conftest import xrun  # noqa: F401
from tests.support.drive import plan_for
from xrun.checkpoint import open_checkpoint
from xrun.errors import ModelError, UsageError
from xrun.options import EngineOptions
from xrun.plan import make_plan, paging

PAGE = 64 * 2 * 2 * 2 * 128 * 4  # tokens, layers, K and V of 2 heads, in float32
MIB = 1 / 1024


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_size_is_the_total_over_ranks(tiny, ranks):
    plan = plan_for(tiny("qwen3"), kv_offloading_size=1, tensor_parallel_size=ranks)
    sizes = plan.to_json()["offloading"]
    assert (sizes["pages"], sizes["snapshots"], sizes["bytes"]) == (2**30 // PAGE, 0, 2**30)


def test_the_command_shows_it(xrun, tiny):  # noqa: F811
    _, out, _ = xrun("plan", "-m", tiny("qwen3"), "--kv-offloading-size", "0.5")
    assert "Host memory           512.0 MiB for 131,072 tokens\n" in out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "without prefix caching"),
        ({"kv_offloading_size": 0.2 * MIB}, "one page takes 0.2 MiB"),
    ],
)
def test_a_size_that_has_no_effect_is_noted(tiny, options, words):
    plan = plan_for(tiny("qwen3"), **options)
    assert plan.offloading is None
    assert any(words in note for note in plan.notes)


def test_a_hybrid_gets_snapshots_or_a_note(trained):
    plan = plan_for(trained.folder, kv_offloading_size=100 * MIB, block_size=16)
    page, sizes = plan.memory.kv_cache // plan.num_pages, plan.offloading
    assert 0.25 < 1 - sizes.pages * page / sizes.bytes <= 0.34
    plan = plan_for(trained.folder, kv_offloading_size=page / 2**30, block_size=16)
    assert (plan.offloading.pages, plan.offloading.snapshots) == (1, 0)
    assert any("holds only pages" in note for note in plan.notes)


def test_it_is_counted_against_the_hosts_memory(tiny, monkeypatch):
    monkeypatch.setattr(paging, "host_memory", lambda: 100 << 20)
    assert plan_for(tiny("qwen3"), kv_offloading_size=10 * MIB).memory.available == 90 << 20
    with pytest.raises(ModelError, match="a lower kv_offloading_size"):
        plan_for(tiny("qwen3"), kv_offloading_size=99 * MIB)
    with pytest.raises(ModelError, match=r"takes 1\.00 GiB, and the host has 100\.0 MiB free"):
        plan_for(tiny("qwen3"), kv_offloading_size=1)
    options = EngineOptions(model=tiny("qwen3"), kv_offloading_size=1)
    assert make_plan(options, open_checkpoint(options.model), card="b70").offloading.bytes == 2**30


@pytest.mark.parametrize("size", [-1, float("nan"), float("inf"), "much", True])
def test_bad_sizes(size):
    with pytest.raises(UsageError, match="kv_offloading_size must be a number"):
        EngineOptions(kv_offloading_size=size)
