"""Divides the memory that is left for the KV cache between the two kinds of layer."""

from dataclasses import replace
from typing import NamedTuple

from xrun.kernels.layouts.operand import divide_up
from xrun.plan.plan import Plan

# An A770's driver refuses more than 4 GiB less 8 KiB, and torch rounds a request up to 2 MiB.
LARGEST_TENSOR = 2**32 - 2**21


class PageSizes(NamedTuple):
    """What a page takes in each layer."""

    full: list[int]
    windowed: list[int]

    def of(self, plan: Plan) -> int:
        window_pages = plan.window_pages if plan.window else plan.num_pages
        return plan.num_pages * sum(self.full) + window_pages * sum(self.windowed)

    def least(self, plan: Plan, context: int) -> int:
        """The bytes that one sequence of this length needs."""
        pages = divide_up(context, plan.block_size)
        return self.of(replace(plan, num_pages=pages, window_pages=min(pages, _one_reader(plan))))


def with_pages(plan: Plan, sizes: PageSizes, room: int, keeps_context: bool) -> Plan:
    """Window layers get half at first, or less if the context was asked for."""
    cache_config, full, windowed = plan.cache_config, sum(sizes.full), sum(sizes.windowed)

    def pages(layers: list[int], room: int) -> int:
        most = cache_config.slots * cache_config.pages_per_slot
        return min(room // max(sum(layers), 1), most, LARGEST_TENSOR // max([1, *layers]))

    together = pages(sizes.full + sizes.windowed, room)
    if plan.window:
        # A window for each slot and each prefix, and two prompts that are being read.
        ample = (cache_config.slots + plan.cached_prefixes) * cache_config.window_span(
            plan.drafts + 1
        )
        ample += 2 * divide_up(cache_config.chunk, plan.block_size)
        share = room // 2 if full else room
        share = min(share, room - cache_config.pages_per_slot * full) if keeps_context else share
        first = max(min(ample, pages(sizes.windowed, share)), _one_reader(plan))
        own = pages(sizes.full, room - first * windowed)
        if own >= min(together, cache_config.pages_per_slot):  # Else not even a window fits.
            more = min(ample, pages(sizes.windowed, room - own * full))
            return replace(plan, num_pages=own, window_pages=max(first, more))
    return replace(plan, num_pages=together, window=0, window_pages=0)


def _one_reader(plan: Plan) -> int:
    return plan.cache_config.window_span(max(plan.max_num_batched_tokens, plan.drafts + 1))
