"""What attention and the delta scan must keep to in Xe assembly."""

from functools import partial

import pytest

from benchmarks.xe.demands.attention import dpas_count, flash_loops, keys_and_values
from tests.gpu.test_build import CARDS, config_of, faults_of, listings_of
from tests.gpu.test_delta_budgets import CHUNKED, by_file
from tests.support.drive import full_but
from xrun.kernels import ops
from xrun.kernels.config import CAUTIOUS_XE, XE, XE2

pytestmark = pytest.mark.gpu_build


def attention(config, device, kind, size, sharing, rows):
    case = partial(ops.PagedAttention.case, kind=kind, size=size, sharing=sharing, drafted=rows > 1)
    return by_file([partial(case, ranges=((9, rows),))], config, device)["attention"]


def stores_in_each_chunk(listing):
    return bool(listing.around(*keys_and_values(listing)).store_sizes)


@pytest.mark.parametrize(
    "device",
    [
        *("bmg-g21", "acm-g10"),
        *(pytest.param(x, marks=pytest.mark.full) for x in ("bmg-g31", "lnl-m")),
    ],
)
@pytest.mark.parametrize(
    "shape",
    [
        ("bfloat16", 256, 6, 8),
        ("float16", 64, 8, 3),
        *(
            pytest.param(x, marks=pytest.mark.full)
            for x in [
                ("bfloat16", 256, 6, 1),
                ("e4m3", 256, 6, 4),
                ("e4m3", 128, 16, 1),
                ("e4m3", 96, 1, 16),
                ("bfloat16", 512, 8, 16),
            ]
        ),
    ],
    ids=str,
)
def test_attention_holds_its_sums_in_registers(shape, device):
    config = XE if device == "acm-g10" else XE2
    assert not stores_in_each_chunk(attention(config, device, *shape))


def test_sums_in_memory_are_noticed():
    assert stores_in_each_chunk(attention(CAUTIOUS_XE, "bmg-g21", "bfloat16", 64, 2, 1))


def flash(device, kind, size, sharing, rows):
    """Up to 16 rows are drafts, and more are a prefill chunk."""
    shape = {"kind": kind, "size": size, "sharing": sharing, "drafted": 1 < rows <= 16}
    case = partial(ops.PagedAttention.case, **shape, ranges=((9, rows),), dtype="bfloat16")
    return by_file([case], config_of(device), device)["flash_attention"]


@pytest.mark.parametrize("rows", [8, 100])
def test_flash_attention_has_few_instructions_for_each_dpas(rows):
    """The 27B's heads, for which eight rows make 48 queries."""
    _, (keys, values) = flash_loops(flash("bmg-g21", "bfloat16", 256, 6, rows))
    for loop in (keys, values):
        assert len(loop) <= 10 * dpas_count(loop.code)
        assert loop.in_flight >= 2048


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("kind", ["int8", "e4m3"])
def test_a_small_cache_has_as_many_bytes_in_flight(kind, rows):
    _, loops = flash_loops(flash("bmg-g21", kind, 256, 6, rows))
    assert min(loop.in_flight for loop in loops) >= 2048


def test_an_integer_caches_keys_are_multiplied_as_integers():
    _, loops = flash_loops(flash("bmg-g21", "int8", 256, 6, 8))
    keys = min(loops, key=lambda loop: loop.start)
    assert keys.products == dpas_count(keys.code) * 8 * 16 * 32


@pytest.mark.full
@pytest.mark.parametrize("device", ["bmg-g21", "bmg-g31", "lnl-m", "acm-g10"])
@pytest.mark.parametrize("kind", ["bfloat16", "e4m3", "int8", "int4"])
@pytest.mark.parametrize("size", [32, 64, 72, 96, 128, 144, 192, 256, 512])
def test_flash_attention_never_spills(size, kind, device):
    """Four heads share a KV head, so these rows give one to four vectors of queries."""
    assert [flash(device, kind, size, 4, rows).faults for rows in (1, 8, 12, 100)] == [[]] * 4


def test_the_scan_fits_24_kib_of_local_memory():
    """The driver allots the next size up, which is 32 KiB."""
    scan = by_file([partial(CHUNKED, dtype="bfloat16")], XE2, "bmg-g21")["delta_scan"]
    assert scan.note("slm_size") <= 24 << 10


@pytest.mark.parametrize("device", full_but(["bmg-g21", "acm-g10"], CARDS))
@pytest.mark.parametrize(
    "kind", full_but(["bfloat16", "int4"], ["bfloat16", "e4m3", "int8", "int4"])
)
def test_rotary_holds_a_large_head_in_registers(kind, device):
    cases = [partial(ops.Rotary.case, kind=kind, size=x, channels=x) for x in (128, 256, 512)]
    assert faults_of(listings_of(cases, config_of(device), device)) == {}
