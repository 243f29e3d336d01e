"""The eviction rule that all cache groups share, against a list that is sorted afresh each time."""

import gc
import random
import weakref

import pytest

from xrun.engine.kv_cache.block_pool import BlockPool, CachedBlock, Priority
from xrun.engine.kv_cache.groups import FullAttentionGroup
from xrun.models.cache_config import CacheConfig, CacheGroup, Offloading

GUESSES = (Priority.ANSWER, Priority.UNPROVEN)


def pool_of(group, device, host):
    sizes = dict.fromkeys(("pages", "window_pages", "snapshots"), device)
    offloading = Offloading(**dict.fromkeys(sizes, host))
    return BlockPool(group, CacheConfig(page_size=1, **sizes, offloading=offloading), [])


def cache(pool, priority, saves=0):
    block = CachedBlock(priority=priority, saves=saves, used=pool.requests)
    (number,) = pool.allocate(1)
    pool.device.add(block, number)
    pool.device.unpin([number])
    return block


def rank(block):
    return block.priority, block.saves if block.priority in GUESSES else 0


@pytest.mark.parametrize("host_size", [0, 3])
@pytest.mark.parametrize("group", CacheGroup)
def test_the_lowest_rank_goes_first_and_among_equals_the_oldest(group, host_size):
    pool, choose = pool_of(group, 4, host_size), random.Random(0)
    blocks, device, host = [], [], []  # oldest first
    for _ in range(200):
        if len(device) == 4:
            device.remove(victim := min(device, key=rank))
            if victim.priority != Priority.SUPERSEDED:
                host.append(victim)
            if len(host) > host_size:
                host.remove(min(host, key=rank))
        blocks.append(cache(pool, choose.choice(list(Priority)), choose.randrange(3)))
        device.append(blocks[-1])
        if choose.random() < 0.5:
            used = device.pop(choose.randrange(len(device)))
            pool.touch(used, used.priority)
            device.append(used)
        assert {x for x in blocks if x.tier is pool.device} == set(device)
        assert {x for x in blocks if x.tier is pool.host} == set(host)
        if choose.random() < 0.3:  # Otherwise conversations would soon hold every block.
            for tier in filter(None, (device, host)):
                tier[0].set_priority(Priority.NORMAL)
                tier.append(tier.pop(0))


@pytest.mark.parametrize(
    ("group", "priority", "requests"),
    [
        (CacheGroup.FULL, Priority.CONVERSATION, 16),
        (CacheGroup.WINDOW, Priority.CONVERSATION, 16),
        (CacheGroup.STATE, Priority.CONVERSATION, 64),
        (CacheGroup.STATE, Priority.UNPROVEN, 8),
    ],
)
def test_a_priority_expires(group, priority, requests):
    pool = pool_of(group, 1, 0)
    block, seen = cache(pool, priority), []
    for _ in range(requests + 1):
        pool.count_request()
        seen.append(block.priority)
    assert seen == [priority] * requests + [Priority.NORMAL]


def test_a_dropped_prefix_needs_no_garbage_collection():
    group = FullAttentionGroup(CacheConfig(page_size=1, pages=3), [])
    path = group.insert((1, 2, 3), group.allocate(3), Priority.NORMAL)
    references = list(map(weakref.ref, path))
    gc.disable()
    try:
        path[0].drop()
        del path
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()
