"""The scheduler, the pages and the prefix cache, on a make-believe device that checks each read."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from tests.engine.fake_device import Device, alone
from xrun.engine.batch import CopyPage, Swap, Timing
from xrun.engine.request import Request
from xrun.engine.scheduler import Scheduler
from xrun.engine.sequence import Sequence
from xrun.engine.spec_decode.speculator import Speculator
from xrun.models.cache_config import CacheConfig, CacheGroup, Offloading
from xrun.plan.speculation import Speculation
from xrun.step.shapes import Limits

FULL = pytest.mark.full


def check_pages(scheduler):
    """No block of any group is lost, and none is both free and held."""
    cache, running = scheduler.kv_cache, scheduler.running.values()
    for node in (tree := [cache.full.root]):
        tree += node.children
    groups = [(cache.full, [each.pages for each in running], tree[1:])]
    if cache.window:
        assert cache.window.tables.keys() == {each.slot for each in running}
        cached = [x.window for x in tree if x.window and x.window.tier]
        groups.append((cache.window, [x.values() for x in cache.window.tables.values()], cached))
    if cache.state:
        groups.append((cache.state, [], [x for x in cache.state._snapshots if x.tier]))
    for group, tables, cached in groups:
        pinned = [page for table in tables for page in table]
        assert all(each.tier for each in cached)
        for tier, pins in ((group.device, Counter(pinned)), (group.host, Counter())):
            own = [each for each in cached if each.tier is tier]
            assert Counter(own) == Counter(each for queue in tier.queues for each in queue)
            entries = Counter(each.number for each in own)
            assert {at: count for at, count in enumerate(tier.pins) if count} == pins
            assert {at: count for at, count in enumerate(tier.entries) if count} == entries
            assert sorted(tier.free) == sorted(set(range(len(tier.pins))) - {*pins, *entries})
            assert tier.available == len(tier.pins) - len(pins)


class Traffic:
    def __init__(self, context=64, seed=0, speculation=None, slots=4, chunk=16, **sizes):
        limits, speculator = Limits(slots=slots, context=context, chunk=chunk), None
        host = {x.removeprefix("host_"): sizes.pop(x) for x in list(sizes) if "host_" in x}
        cache = CacheConfig(**{"pages": 64, "page_size": 4} | sizes, offloading=Offloading(**host))
        if speculation:
            drafts, method = speculation.num_speculative_tokens, speculation.method
            limits = replace(limits, drafts=drafts, adaptive=speculation.adaptive)
            limits = replace(limits, mtp=method == "mtp", lookahead=drafts * (method != "ngram"))
            speculator = Speculator(speculation, limits, 9, cache.page_size)
        self.scheduler, self.context = Scheduler(limits, cache, speculator), context
        self.device = Device(limits, cache, random.Random(seed))
        self.sequences, self.updates = [], []

    def cached_length(self, prompt):
        sequence = Sequence(0, Request(prompt=(*prompt, 1)), self.context)
        return self.scheduler.kv_cache.find_prefix(sequence).length

    def add(self, prompt, count=None, **settings):
        request = Request(prompt=tuple(prompt), max_tokens=count, **settings)
        self.sequences.append(sequence := Sequence(len(self.sequences), request, self.context))
        self.updates.append([])
        self.scheduler.add(sequence)
        return sequence.id

    def step(self, meanwhile=lambda: None):
        if batch := self.scheduler.schedule():
            assert sum(len(span.tokens) for span in batch.chunks) <= self.scheduler.limits.chunk
            output = self.device.run(batch)
            meanwhile()
            if self.scheduler.speculator:  # Any times must do, and these keep the depth changing.
                times = (self.device.choose.random() * x for x in (1, 0.1, 0.3))
                self.scheduler.speculator.timed(batch, Timing(*times))
            self.scheduler.commit(batch, *output)
        for update in self.scheduler.take_updates():
            self.updates[update.request_id].append(update)
        check_pages(self.scheduler)
        return batch

    def finish(self):
        return list(iter(self.step, None))

    def said(self, number):
        return [token for update in self.updates[number] for token in update.tokens]


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(x, marks=FULL) for x in range(100, 600, 100))]
)
def test_random_traffic_ends_with_the_answers_that_each_has_alone(first_seed):
    totals = sum(map(random_traffic, range(first_seed, first_seed + 100)), Counter())
    assert min(totals["preempted"], totals["cached"], totals["accepted"]) > 50
    assert min(totals["restored pages"], totals["restored states"], totals["passed"]) > 5


@pytest.mark.parametrize("seeds", [60, pytest.param(300, marks=FULL)])
def test_random_traffic_through_window_layers(seeds):
    totals = sum((random_traffic(seed, (1, 5, 16)[seed % 3]) for seed in range(seeds)), Counter())
    assert (
        min(totals[x] for x in ("preempted", "cached", "accepted", "restored windows")) > seeds / 6
    )


def random_traffic(seed, window=0):
    choose, drafts = random.Random(seed), (0, 1, 2, 16)[seed % 4]
    method = choose.choice(["mtp", "mtp", "ngram", "draft_model"])
    context, page_size = choose.choice([24, 60]), choose.choice([1, 2, 4, 16])
    slots, spare, chunk = (
        choose.randint(1, 5),
        choose.choice([0, 1, 3, 40]),
        choose.choice([1, 7, 64]),
    )
    seen = sum(-(-(x - 1) // page_size) for x in (window, max(chunk, drafts + 1))) + 1
    least = min(seen, -(-context // page_size))
    traffic = Traffic(
        context,
        seed,
        window=window,
        window_pages=window and least + choose.choice([0, 2, 30]),
        host_window_pages=window and choose.choice([0, 2, 30]),
        slots=slots,
        pages=-(-context // page_size) + spare,
        page_size=page_size,
        chunk=chunk,
        speculation=drafts and Speculation(method, drafts, 2, 3, choose.random() < 0.5),
        prefix_caching=choose.random() < 0.85,
        snapshots=choose.choice([0, 0, 1, 4]),
        host_pages=choose.choice([0, 1, 5, 40]),
        host_snapshots=choose.choice([0, 1, 6]),
    )
    scheduler, cancelled, texts, preempted = traffic.scheduler, set(), [[1] * 40], 0

    def cancel():
        if traffic.sequences and choose.random() < 0.06:
            cancelled.add(number := choose.choice(traffic.sequences[-4:]).id)
            scheduler.cancel(number)

    for turn in range(5000):
        while turn < 30 and choose.random() < 0.3:
            known = choose.choice(texts + [each.tokens for each in traffic.sequences])
            prompt = known[: choose.randint(0, context)] + choose.choices(
                [1, 2], k=choose.randint(1, 5)
            )
            prompt = prompt[: context - 1]
            count = choose.choice([None, 1, 2, 9])
            traffic.add(prompt, count, boundary=choose.randint(0, len(prompt)))
        cancel()
        in_line = (*scheduler.running, *scheduler.waiting)  # by admission, then by arrival
        oldest = next((each for each in in_line if each not in cancelled), None)
        running = set(scheduler.running)
        readers = [x for x in scheduler.running.values() if x.prefilling and x.id not in cancelled]
        due = [min(at for at in (*x.stops, len(x.tokens)) if at > x.computed) for x in readers]
        batch = traffic.step(meanwhile=cancel)
        if readers and readers[0].id not in {*scheduler.waiting, *cancelled}:
            # Short prompts that pass the one being read leave it half of the budget.
            (own,) = [span for span in batch.chunks if span.request_id == readers[0].id]
            assert len(own.tokens) >= min(due[0] - own.start, scheduler.limits.chunk / 2)
            traffic.device.counts["passed"] += own is not batch.chunks[0]
        preempted += len(running & scheduler.waiting.keys())
        if oldest is not None:
            assert oldest in [span.request_id for span in (*batch.decoding, *batch.chunks)]
        elif turn >= 30:
            break
    assert (scheduler.pending, scheduler.kv_cache.usage) == (0, 0)
    for sequence, updates in zip(traffic.sequences, traffic.updates, strict=True):
        prompt, said = sequence.request.prompt, traffic.said(sequence.id)
        whole = alone(prompt, sequence.limit - len(prompt))
        assert said == (whole[: len(said)] if sequence.id in cancelled else whole)
        assert not said or sum(x.cached + x.prefilled for x in updates) == len(prompt)
    every = [update for updates in traffic.updates for update in updates]
    sums = {name: sum(getattr(x, name) for x in every) for name in ("cached", "accepted")}
    return Counter(preempted=preempted, **sums) + traffic.device.counts


def test_short_prompts_share_a_step():
    traffic = Traffic(chunk=16)
    for first in range(4):
        traffic.add([first] * 5, 1)
    assert [[len(x.tokens) for x in batch.chunks] for batch in traffic.finish()] == [
        [5, 5, 5, 1],
        [4],
    ]


def test_a_request_that_waits_for_a_shared_prefix_lets_others_by():
    traffic = Traffic(chunk=200, slots=8, pages=200)
    for first in (1, 1, 2, 2, 3, 3):
        traffic.add([first] * 40, 1)
    read = [[len(x.tokens) for x in batch.chunks] for batch in traffic.finish()]
    assert read == [[40, 40, 40], [1, 1, 1]]


def test_many_slots_do_not_push_out_the_snapshot_that_they_share():
    traffic = Traffic(context=128, chunk=200, slots=8, pages=900, snapshots=4)
    for number in range(40):
        traffic.add([5] * 64 + [number + 6] * 8, 3, boundary=70)
    read = sum(len(x.tokens) for batch in traffic.finish() for x in batch.chunks)
    assert read == 2 * 64 + 40 * 8  # The second request finds where the prompts part.


def test_as_many_prefixes_are_kept_as_free_pages_hold():
    traffic = Traffic(pages=100, slots=1)
    prompts = [[first] * 8 for first in range(60)]
    for prompt in prompts:
        traffic.add(prompt, 1)
    traffic.finish()
    found = [traffic.cached_length(prompt) for prompt in prompts]
    assert found == [0] * 10 + [8] * 50


@pytest.mark.parametrize("method", ["masks", "advance"])
def test_a_constraint_that_raises_ends_only_its_request(method):
    class Faulty:
        masks, advance = (lambda self, drafts: [None]), (lambda self, tokens: None)

        def is_ready(self):
            return True

    setattr(Faulty, method, lambda self, given: 1 / 0)
    traffic = Traffic()
    bad, good = traffic.add([1, 2], 5, constraint=Faulty()), traffic.add([2, 1], 5)
    traffic.finish()
    assert [(x.finish, type(x.cause)) for x in traffic.updates[bad]] == [
        ("error", ZeroDivisionError)
    ]
    assert traffic.said(good) == alone([2, 1], 5)


@pytest.mark.parametrize(
    "skipped",
    [
        lambda x: type(x) is CopyPage,
        lambda x: type(x) is Swap and x.group == CacheGroup.FULL and x.to_host,
        lambda x: type(x) is Swap and not x.to_host,
        lambda x: type(x) is Swap and x.group == CacheGroup.STATE,
    ],
    ids=["copy", "swap out", "swap in", "swap out a snapshot"],
)
def test_a_copy_that_is_left_out_is_noticed(monkeypatch, skipped):
    def apply(device, command, apply=Device.apply):
        if not skipped(command):
            apply(device, command)

    monkeypatch.setattr(Device, "apply", apply)
    with pytest.raises(AssertionError, match=r"model|mtp|state|window"):
        sum(map(random_traffic, range(100)), Counter())


def converse(traffic, turns, system=0, keeps_answers=True, conversations=2):
    """Conversations in turn, with three longer side requests after each turn.

    Gives, for each turn after the first, how much it read again of the one before's messages.
    """
    choose, lost = random.Random(0), []

    def text(length):
        return choose.choices(range(4, 1000), k=length)

    def ask(messages):
        number = traffic.add([*messages, 1, 2], 12, boundary=len(messages))
        traffic.finish()
        return sum(each.cached for each in traffic.updates[number]), traffic.said(number)

    templates, opening = [text(50) for _ in range(3)], text(system)
    histories, known = [opening.copy() for _ in range(conversations)], [0] * conversations
    for turn in range(turns):
        for index, history in enumerate(histories):
            history += text(20)
            cached, said = ask(history)
            lost += [max(known[index] - cached, 0)] * bool(turn)
            known[index] = len(history)
            history += [1, 2, *said] if keeps_answers else [1, *said[-3:]]
            for template in templates:
                ask(template + text(5) + history[-60:])
    return lost


@pytest.mark.parametrize("keeps_answers", [False, True])
@pytest.mark.parametrize("mtp", [False, True])
@pytest.mark.parametrize(
    ("snapshots", "system", "unproven"),
    [(0, 0, 0), (16, 0, 0), (19, 40, 0), (4, 0, 2), (4, 40, 2)],
)
def test_conversations_outlast_side_requests(snapshots, system, unproven, mtp, keeps_answers):
    """With the fewest snapshots, only a second turn shows which request was a conversation."""
    limits = {
        "slots": 1,
        "page_size": 16,
        "chunk": 256,
        "speculation": mtp and Speculation("mtp", 1),
    }
    traffic = Traffic(context=512, pages=200, snapshots=snapshots, **limits)
    assert set(converse(traffic, 5, system, keeps_answers)[unproven:]) == {0}


@pytest.mark.parametrize("keeps_answers", [False, True])
def test_conversations_keep_their_windows_through_side_requests(keeps_answers):
    limits = {"slots": 1, "page_size": 4, "chunk": 64, "window": 8, "window_pages": 64}
    traffic = Traffic(context=512, pages=900, **limits)
    assert set(converse(traffic, 6, 40, keeps_answers)[2:]) == {0}  # after first turns


def test_a_long_first_turn_outlasts_side_requests_on_the_fewest_snapshots():
    traffic = Traffic(context=512, slots=1, pages=32, page_size=16, chunk=256, snapshots=4)
    assert converse(traffic, 3, system=200, conversations=1) == [0, 0]


@pytest.mark.parametrize("snapshots", [4, 16])
def test_a_side_request_that_repeats_the_conversation_leaves_it_its_snapshot(snapshots):
    traffic = Traffic(context=512, slots=1, pages=200, page_size=16, chunk=256, snapshots=snapshots)
    history = []
    for turn in range(20):
        known, history = len(history), history + [turn + 10] * 9
        number = traffic.add([*history, 4], 3, boundary=len(history))
        traffic.add([*history, 5, 6, 7, 4], 3, boundary=len(history) + 3)
        traffic.finish()
        assert traffic.updates[number][0].cached == known


@pytest.mark.parametrize("snapshots", [0, 4])
def test_side_requests_that_fill_the_pages_push_out_each_other(snapshots):
    traffic = Traffic(context=512, slots=1, pages=36, page_size=16, chunk=256, snapshots=snapshots)
    assert converse(traffic, 5)[2:] == [0] * 6


@pytest.mark.parametrize("snapshots", [0, 1])
def test_host_memory_holds_conversations_that_the_device_cannot(snapshots):
    limits = {"slots": 1, "pages": 10, "page_size": 16, "chunk": 256, "snapshots": snapshots}
    assert min(converse(Traffic(context=160, **limits), 4)) > 0
    assert max(converse(Traffic(context=160, host_pages=70, host_snapshots=16, **limits), 4)) == 0


def test_host_memory_gives_up_the_prefix_used_longest_ago():
    traffic = Traffic(context=12, pages=3, slots=1, host_pages=8)
    prompts = [[first] * 8 for first in range(7)]
    for index in (0, 1, 2, 3, 0, 4, 5, 6):
        traffic.add([*prompts[index], 9], 1)
        traffic.finish()
    found = [traffic.cached_length(prompt) for prompt in prompts]
    assert found == [8, 0, 0, 0, 8, 8, 8]


def test_the_scheduler_needs_neither_torch_nor_numpy():
    code = (
        "import sys, xrun.engine.scheduler; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("beside_an_answer", [False, True])
def test_a_prompt_that_is_scored_gets_a_fifth_of_the_time_beside_an_answer(beside_an_answer):
    """A step takes 1 ms, and 1 ms more for each row of a prompt."""
    traffic = Traffic(context=512, pages=256, chunk=128)
    scheduler, scoring_ms, total_ms, chunks = traffic.scheduler, 0, 0, []
    if beside_an_answer:
        traffic.add([1], 500)
        traffic.step()
    scored = traffic.add([2, 3] * 64, 1, prompt_logprobs=0)
    while scored in scheduler.waiting or scored in scheduler.running:
        batch = scheduler.schedule()
        rows = sum(len(span.tokens) for span in batch.chunks)
        scheduler.commit(batch, *traffic.device.run(batch), seconds=(1 + rows) / 1000)
        scoring_ms, total_ms, chunks = scoring_ms + rows, total_ms + 1 + rows, [*chunks, rows]
    assert max(chunks) == (16 if beside_an_answer else 128)
    assert scoring_ms / total_ms == pytest.approx(0.22 if beside_an_answer else 1, abs=0.02)
