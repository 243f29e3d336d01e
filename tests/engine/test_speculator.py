"""Adaptive depth on machines that are only a formula, where the best fixed depth is known."""

import random

import pytest

from tests.support.drive import full_but
from xrun.engine.batch import Timing
from xrun.engine.request import Request
from xrun.engine.scheduler import Scheduler
from xrun.engine.sequence import Sequence
from xrun.engine.spec_decode.drafters import AcceptanceCounts, NgramDrafter
from xrun.engine.spec_decode.speculator import Speculator
from xrun.models.cache_config import CacheConfig
from xrun.plan.speculation import Speculation
from xrun.step.shapes import Limits

# The rows that cost no more than one, and a draft pass as a share of a step.
MACHINES = {"card": (16, 0.03), "cpu": (5, 0.06)}


def serve(machine, method, chances, count=None, tokens=700, waits=None):
    """The time that it takes, and the drafts that each request checked in each step.

    `waits` gets an entry for each step that drafts: whether it waited for the target first.
    """
    (free, share), slots, choose = MACHINES[machine], len(chances), random.Random(0)
    settings = Speculation(method, 15 if count is None else count, 0, 0, count is None)
    sizes = Limits(
        slots=slots,
        context=9999,
        chunk=256,
        drafts=settings.num_speculative_tokens,
        adaptive=settings.adaptive,
        lookahead=16,
    )
    speculator = Speculator(settings, sizes, 9, 16)
    cache = CacheConfig(pages=9999, page_size=16)
    scheduler, total, checked = Scheduler(sizes, cache, speculator), 0, [[] for _ in chances]
    # The text is all ones. Every run drafts the same token for a position.
    luck = [[1 + (choose.random() > x) for _ in range(tokens + 99)] for x in chances]
    for number in range(slots):
        scheduler.add(
            Sequence(number, Request(prompt=(1,) * 64, max_tokens=tokens, reuse=False), 9999)
        )
    while batch := scheduler.schedule():
        spans, order = batch.spans, batch.drafting
        rows = sum(len(span.tokens) for span in spans)
        if not batch.chunks:
            rows = int.__mul__(*sizes.padded(len(spans), rows))
        passes = min(order.depth, 1) if method == "dflash" else order.depth
        unread = sum(len(span.tokens) for span in order.backlog)
        times = (
            max(rows / free, 1),
            share * unread / free,
            share * passes * max(len(spans) / free, 1),
        )
        total += sum(times)
        timing = Timing(*(x * choose.uniform(0.93, 1.07) for x in times))
        if not order.timed_apart:
            timing = Timing(timing.target + timing.draft, timing.backlog)
        speculator.timed(batch, timing)
        if waits is not None and passes:
            waits.append(order.timed_apart)
        drafts = []
        for span in spans:
            kept = (
                [*span.tokens[1:], 2].index(2) if span in batch.decoding else len(span.tokens) - 1
            )
            first = span.start + kept + 2
            drafts.append(
                luck[span.request_id][first : first + order.depth * (span.slot in order.limits)]
            )
        scheduler.commit(batch, [[1] * len(span.tokens) for span in spans], drafts)
        for span in batch.decoding:
            checked[span.request_id].append(len(span.tokens) - 1)
    return total, checked


@pytest.mark.parametrize("slots", [1, 3, pytest.param(16, marks=pytest.mark.full)])
@pytest.mark.parametrize("chance", full_but([0.0, 0.8], [0.0, 0.3, 0.6, 0.8, 0.95]))
@pytest.mark.parametrize(
    ("machine", "method"), [("cpu", "draft_model"), ("card", "mtp"), ("card", "dflash")]
)
def test_it_is_near_the_best_fixed_depth_and_hardly_behind_none(machine, method, chance, slots):
    fixed = [serve(machine, method, [chance] * slots, x)[0] for x in (0, 1, 2, 3, 4, 7, 15)]
    adaptive, _ = serve(machine, method, [chance] * slots)
    assert adaptive < 1.03 * fixed[0]
    assert adaptive < 1.10 * min(fixed)


@pytest.mark.parametrize(("count", "least", "most"), [(None, 0.05, 0.15), (3, 0, 0)])
def test_few_steps_wait_before_drafting(count, least, most):
    serve("card", "mtp", [0.8], count, tokens=2000, waits=(waits := []))
    assert least <= sum(waits) / len(waits) <= most


def test_each_request_gets_the_depth_that_it_earns():
    _, (good, bad) = serve("cpu", "mtp", [0.95, 0.05])
    assert sum(good[10:]) > 3 * len(good[10:])
    assert sum(bad[10 : len(good)]) < len(good)


def test_an_explicit_count_stays_though_no_draft_is_right():
    _, (checked,) = serve("cpu", "mtp", [0.0], count=7, tokens=40)
    assert checked == [min(7, room) for room in reversed(range(39))]


@pytest.mark.parametrize(
    ("tokens", "size", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], 2, [3, 4, 5]),
        ([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3], 3, [7, 9, 2]),
        ([2, 3, 7, 2, 3, 8, 9, 2, 3], 2, [8, 9, 2]),  # The latest match wins.
        ([5, 6, 5, 6], 2, [5, 6, 5]),
        ([1, 2, 3, 2], 2, []),
        ([1], 2, []),
    ],
)
def test_what_ngram_drafts(tokens, size, drafts):
    whole, part = (Sequence(0, Request(prompt=tuple(x)), 99) for x in (tokens, tokens[:1]))
    growing = NgramDrafter(part, AcceptanceCounts(), size)
    for token in tokens[1:]:
        growing.propose([], 3)
        part.tokens.append(token)
    assert (
        list(growing.propose([], 3))
        == list(NgramDrafter(whole, AcceptanceCounts(), size).propose([], 3))
        == drafts
    )


@pytest.mark.parametrize("slots", [1, 5, 7, 16, 20, 70])
def test_a_step_has_a_recorded_shape_however_many_are_preempted(slots):
    sizes = Limits(slots=slots, context=99, chunk=1, drafts=15, adaptive=True)
    for before in range(1, slots + 1):
        allotted = sizes.bucket(before) * sizes.widths(sizes.bucket(before))[-1] - before
        for left in range(1, before + 1):
            bucket, width = sizes.padded(left, rows := left + min(allotted, 15 * left))
            assert rows <= bucket * width <= sizes.rows
