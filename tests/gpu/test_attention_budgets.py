"""What attention and the delta scan must keep to in Xe assembly."""

from functools import partial

import pytest

from benchmarks.xe.demands.attention import keys_and_values
from tests.gpu.test_delta_budgets import CHUNKED, by_file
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


def test_the_scan_fits_24_kib_of_local_memory():
    """The driver allots the next size up, which is 32 KiB."""
    scan = by_file([partial(CHUNKED, dtype="bfloat16")], XE2, "bmg-g21")["delta_scan"]
    assert scan.note("slm_size") <= 24 << 10
