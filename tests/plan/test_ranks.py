"""Plans for several cards, which may be unequal."""

import pytest

import xrun
from benchmarks.xe.models import MODELS
from xrun.cli.main import main
from xrun.errors import ModelError, UsageError


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return str(MODELS["27B-mix"].write(tmp_path_factory.mktemp("27B")))


def test_a_b70_beside_a_b580_holds_more_than_two_b580s(large, capsys):
    options = {"quantization": "int8", "mtp": 0, "max_num_seqs": 1, "max_model_len": 8192}
    with pytest.raises(ModelError, match="Arc B580 has"):
        xrun.make_plan(large, card="b580,b580", **options)
    plan = xrun.make_plan(large, card="b580, b70", **options)
    assert (plan.tensor_parallel_size, plan.device_name) == (2, "Arc B580, Arc Pro B70")
    small, big = (rank.memory for rank in plan.ranks)
    assert small.weights / (small.weights + big.weights) == pytest.approx(12 / 44, abs=0.02)
    assert small.total <= small.available < big.total <= big.available

    assert (
        main(["plan", "-m", large, "-q", "int8", "--card", "b70,b580", "--max-num-seqs", "1"]) == 0
    )
    out = capsys.readouterr().out
    assert "Arc Pro B70, a share of 73%" in out
    assert "Arc B580, a share of 27%" in out


def test_each_card_gets_its_own_kernels(tiny):
    plan = xrun.make_plan(tiny("qwen3"), card="a770,b50")
    assert [rank.kernel_config.name for rank in plan.ranks] == ["alchemist", "xe2"]
    assert [rank.share for rank in plan.ranks] == [1, 1]


@pytest.mark.parametrize(
    ("card", "ranks", "message"),
    [
        ("b70,b580", 3, "names 2 cards"),
        ("b70,", None, "cannot be ''"),
        ("b70 b580", None, "Commas"),
    ],
)
def test_a_list_of_cards_that_is_unclear(tiny, card, ranks, message):
    with pytest.raises(UsageError, match=message):
        xrun.make_plan(tiny("qwen3"), card=card, tensor_parallel_size=ranks)


def test_the_plan_says_when_one_card_would_be_faster(large, tiny):
    def warnings(model, card):
        return " ".join(
            xrun.make_plan(model, card=card, quantization="int4", mtp=0, max_num_seqs=1).warnings
        )

    assert "fits one Arc Pro B70" in warnings(tiny("qwen3"), "b70,b70")
    assert not warnings(large, "b70,b70")
    assert "fits one Arc Pro B70" in warnings(tiny("qwen3"), "b50,b70")


def test_every_rank_is_fitted_with_its_own_heads(tiny):
    folder = tiny("qwen3", num_attention_heads=16, num_key_value_heads=2)
    plan = xrun.make_plan(folder, card="b70,b570,b570,b570")
    # The second rank shares a KV head with the B70, and so has fewer query heads than the third.
    assert plan.ranks[1].memory.weights < plan.ranks[2].memory.weights


def test_host_memory_is_counted_once_on_unequal_cards(tiny):
    options = {"n_cpu_moe": 2, "kv_offloading_size": 1}
    folder = tiny("qwen3_moe", num_attention_heads=8, num_key_value_heads=4)
    one, two = (xrun.make_plan(folder, card=card, **options) for card in ("b70", "b70,b580"))
    assert two.host_weights.bytes == pytest.approx(one.host_weights.bytes, rel=0.1)
    assert two.offloading.pages == pytest.approx(one.offloading.pages, rel=0.05)
    assert two.offloading.bytes == pytest.approx(one.offloading.bytes, rel=0.05)
