"""Shares cover everything once, are about equal, and are largest on rank 0, which is planned."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrun.quant.shard import Shard

RANKS = st.integers(1, 16)


def shards(ranks):
    return [Shard(rank, ranks) for rank in range(ranks)]


def assert_partition(shares, count):
    assert [x.start for x in shares] == [0, *(x.stop for x in shares[:-1])]
    assert shares[-1].stop == count
    assert 0 < min(map(len, shares)) <= max(map(len, shares)) == len(shares[0])


@given(RANKS, st.integers(0, 300))
def test_items(ranks, spare):
    shares = [shard.items(ranks + spare) for shard in shards(ranks)]
    assert_partition(shares, ranks + spare)
    assert len(shares[0]) - len(shares[-1]) <= 1


@given(RANKS, st.integers(1, 2000) | st.integers(1, 300_000))
def test_columns(ranks, spare):
    width = 32 * (ranks - 1) + spare
    shares = [shard.columns(width) for shard in shards(ranks)]
    assert_partition(shares, width)
    assert all(share.start % 32 == 0 for share in shares)
    assert len(shares[0]) <= 1.03 * (width / ranks + 32)


def test_columns_keep_groups_whole_only_where_that_is_even():
    assert [len(shard.columns(768)) for shard in shards(4)] == [192] * 4
    assert [len(shard.columns(17408)) for shard in shards(3)] == [5888, 5760, 5760]


@given(st.integers(1, 16), st.integers(1, 8), st.data())
def test_heads(shared, each, data):
    ranks = data.draw(st.integers(1, shared * each))
    keys, heads = zip(*(shard.heads(shared, shared * each) for shard in shards(ranks)), strict=True)
    assert_partition(heads, shared * each)
    assert len(keys[0]) == max(map(len, keys)) == -(-shared // ranks)
    for own_keys, own_heads in zip(keys, heads, strict=True):
        # Kernels find a head's KV head by division.
        ratio = len(own_heads) // len(own_keys)
        found = [own_keys[number // ratio] for number in range(len(own_heads))]
        assert found == [head // each for head in own_heads]
    if shared % ranks == 0 or (ranks % shared == 0 and shared * each % ranks == 0):
        assert len(heads[0]) == len(heads[-1])


@pytest.mark.parametrize("shares", [(32, 12), (12, 12, 32), (1, 100), (24, 16, 12, 10)])
def test_unequal_shares_cover_everything_in_proportion(shares):
    each = [Shard(rank, len(shares), shares) for rank in range(len(shares))]
    columns = [shard.columns(17408) for shard in each]
    assert [x for own in columns for x in own] == list(range(17408))
    assert list(map(len, columns)) == pytest.approx(
        [17408 * x / sum(shares) for x in shares], abs=256
    )
    for shared in (1, 2, 4, 8):
        heads = [shard.heads(shared, 24)[1] for shard in each]
        assert all(heads)
        assert [x for own in heads for x in own] == list(range(24))
