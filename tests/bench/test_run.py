"""The driver and its figures, against an engine with a made-up clock and known costs."""

from itertools import count, pairwise
from statistics import mean, stdev
from types import SimpleNamespace

import pytest

from xrun.bench.local import EngineTarget
from xrun.bench.metrics import details, drafting, summarize
from xrun.bench.run import BenchRun
from xrun.bench.workload import BenchRequest, arrival_times, warm_up_samples
from xrun.engine.loop import Loop
from xrun.engine.request import Update

PREFILL_S, DECODE_S = 3.0, 1.0


class ClockworkEngine:
    """Prefills one whole prompt in a step, or else gives every request `width` tokens."""

    def __init__(self, slots, width=1, failing=None):
        self.plan = SimpleNamespace(max_num_seqs=slots)
        self.width, self.failing = width, failing
        self.now = 100.0
        self.ids = count()
        self.unread, self.left, self.batch_sizes = {}, {}, []

    def sleep(self, seconds):
        self.now += seconds

    def accept(self, request):
        number = next(self.ids)
        self.unread[number], self.left[number] = len(request.prompt), request.max_tokens
        assert len(self.left) <= self.plan.max_num_seqs
        return SimpleNamespace(id=number)

    def abort(self, request_id):
        pass

    busy, scheduler = True, SimpleNamespace(add=lambda sequence: None)

    def step(self, ahead):
        if self.unread:
            self.now += PREFILL_S
            number = min(self.unread)
            return [self.emit(number, 1, self.unread.pop(number))]
        self.now += DECODE_S
        self.batch_sizes.append(len(self.left))
        return [self.emit(number, self.width, 0) for number in list(self.left)]

    def emit(self, number, tokens, prefilled):
        if number == self.failing and not prefilled:
            del self.left[number]
            return Update(request_id=number, finish="error", error="not finite")
        self.left[number] -= tokens
        finish = None if self.left[number] else "length"
        if finish:
            del self.left[number]
        return Update(request_id=number, tokens=(7,) * tokens, prefilled=prefilled, finish=finish)


def run_on(engine, samples, arrivals=None):
    run, target = BenchRun(samples, arrivals or [0.0] * len(samples)), EngineTarget(Loop(engine))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("xrun.bench.run.perf_counter", lambda: engine.now)
        patch.setattr("xrun.bench.local.perf_counter", lambda: engine.now)
        patch.setattr("xrun.bench.local.sleep", engine.sleep)
        run.drive(target, engine.plan.max_num_seqs, lambda amount: None)
    return run, target


def drive(engine, samples, arrivals=None):
    run, target = run_on(engine, samples, arrivals)
    return summarize(run) | target.step_rates(bytes_per_step=2 * 10**9) | details(run)


def sample(input_len, output_len):
    return BenchRequest((1,) * input_len, output_len)


def test_the_engines_queue_counts_toward_the_first_token():
    result = drive(ClockworkEngine(slots=2), [sample(10, 3), sample(20, 5)])
    assert result["ttfts"] == [PREFILL_S, 2 * PREFILL_S]
    assert result["itls"] == [[PREFILL_S + DECODE_S, DECODE_S], [DECODE_S] * 4]
    assert result["duration"] == 2 * PREFILL_S + 4 * DECODE_S
    assert result["output_throughput"] == 8 / result["duration"]
    assert result["total_token_throughput"] == 38 / result["duration"]
    assert result["prefill_tokens_per_s"] == 30 / (2 * PREFILL_S)
    assert result["decode_tokens_per_s"] == 6 / (4 * DECODE_S)
    assert result["weight_gb_per_s"] == 2 / DECODE_S
    assert result["mean_tpot_ms"] == 1000 * mean([(PREFILL_S + 2 * DECODE_S) / 2, DECODE_S])
    assert result["p99_slot_wait_ms"] == 0


def test_the_wait_for_a_slot_is_reported_apart():
    result = drive(ClockworkEngine(slots=1), [sample(10, 3)] * 3)
    each = PREFILL_S + 2 * DECODE_S
    assert result["ttfts"] == [PREFILL_S] * 3
    assert result["slot_waits"] == [0, each, 2 * each]
    assert result["mean_e2el_ms"] == 1000 * each


def test_a_request_is_timed_from_its_arrival_during_a_step_or_after_a_lull():
    result = drive(ClockworkEngine(slots=2), [sample(4, 1)] * 3, [0.0, 1.0, 500.0])
    assert result["ttfts"] == [PREFILL_S, 2 * PREFILL_S - 1, PREFILL_S]
    assert result["slot_waits"] == [0, 0, 0]
    assert result["duration"] == 500 + PREFILL_S
    assert result["mean_tpot_ms"] is result["decode_tokens_per_s"] is None


def test_several_tokens_in_a_step_are_one_emission():
    result = drive(ClockworkEngine(slots=1, width=3), [sample(4, 7)])
    assert result["itls"] == [[DECODE_S, DECODE_S]]
    assert result["mean_tpot_ms"] == pytest.approx(1000 * DECODE_S / 3)


def test_acceptance_is_counted_by_position_and_rejected_drafts_are_no_output():
    engine = ClockworkEngine(slots=1)
    steps = iter(
        [Update(request_id=0, **step)]
        for step in (
            {"tokens": (7,), "prefilled": 3, "cached": 1},
            {"tokens": (7, 7, 7), "drafted": 3, "accepted": 2},
            {"tokens": (7,), "drafted": 3},
            {"tokens": (7,)},
            {"tokens": (7, 7), "drafted": 2, "accepted": 1, "finish": "length"},
        )
    )
    engine.step = lambda ahead: next(steps)
    run, _ = run_on(engine, [sample(4, 8)])
    summary = summarize(run)
    assert (summary["total_output_tokens"], summary["total_cached_tokens"]) == (8, 1)
    assert drafting(run, "ngram", 3) == {
        "spec_decode_method": "ngram",
        "spec_decode_num_drafts": 3,
        "spec_decode_draft_tokens": 8,
        "spec_decode_accepted_tokens": 3,
        "spec_decode_acceptance_rate": 37.5,
        "spec_decode_acceptance_length": 2.0,
        "spec_decode_per_position_acceptance_rates": [2 / 3, 1 / 3, 0],
        "tokens_per_step": 7 / 4,
    }


def test_a_failed_request_frees_its_slot_and_adds_nothing_to_the_totals():
    result = drive(ClockworkEngine(slots=1, failing=0), [sample(10, 3), sample(20, 5)])
    assert (result["completed"], result["failed"]) == (1, 1)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (20, 5)
    assert result["errors"] == ["not finite", ""]


@pytest.mark.parametrize("slots", [1, 5, 16, 200])
def test_the_warm_up_meets_the_full_batch_and_every_power_of_two(slots):
    engine = ClockworkEngine(slots)
    drive(engine, warm_up_samples(range(9), slots, context=100))
    assert set(engine.batch_sizes) == {slots} | {2**i for i in range(slots.bit_length())}


def test_arrival_gaps_are_exponential():
    gaps = [later - earlier for earlier, later in pairwise(arrival_times(5000, 4.0, seed=0))]
    assert [mean(gaps), stdev(gaps)] == pytest.approx([1 / 4, 1 / 4], rel=0.05)
    assert arrival_times(3, float("inf"), seed=0) == [0, 0, 0]
