"""What DeltaNet's kernels must keep to in Xe assembly."""

from functools import partial

import pytest

from tests.gpu.test_build import faults_of, listings_of
from xrun.kernels import ops
from xrun.kernels.config import XE, XE2
from xrun.kernels.selfcheck.case_builder import CHUNKS

pytestmark = pytest.mark.gpu_build

CHUNKED = partial(ops.Delta.case, key_size=128, size=128, ranges=((1, 1), (0, 32)))


def by_file(cases, config, device):
    listings = listings_of(cases, config, device)
    assert faults_of(listings) == {}
    return {kernel.file: listing for kernel, listing in listings.items()}


@pytest.mark.parametrize("device", ["bmg-g21", "lnl-m"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_tile_of_a_prompt_takes_the_matrix_units_and_two_trips(dtype, device):
    (tile,) = by_file([partial(CHUNKED, dtype=dtype)], XE2, device)["delta_scan"].loops
    assert (tile.unit, tile.products) == ("dpas", 26 * 8 * 16 * 16)
    assert len(tile) <= 1600
    assert 2 * tile.in_flight >= tile.loaded


@pytest.mark.parametrize(
    ("device", "width", "in_flight"), [("bmg-g21", 256, 1024), ("acm-g10", 128, 384)]
)
def test_rows_are_loaded_in_blocks(device, width, in_flight):
    """Alchemist's registers are half the size, so its compiler asks for less at once."""
    cases = [CHUNKED, partial(ops.Convolve.case, size=128, taps=4, ranges=CHUNKS)]
    for listing in by_file(cases, XE, device).values():
        row = max(listing.loops, key=lambda loop: loop.products)
        assert row.load_width >= width
        assert row.in_flight >= in_flight
