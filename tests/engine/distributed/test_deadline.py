"""The deadline on one device. The tests make the ticks, so no clock has a say."""

import pytest

from tests.support import drive
from tests.support.oracle import reference_tokens
from xrun.engine.distributed.watchdog import TICK_S, DeviceThread
from xrun.errors import StallError

TICKS = 10  # in a deadline


@pytest.fixture
def slowed(tiny, monkeypatch):
    """An engine on which each op takes so many ticks."""

    def start(ticks_an_op, step_timeout=TICKS * TICK_S):
        options = {"backend": "torch", "enforce_eager": True, "step_timeout": step_timeout}
        engine, current = drive.start(tiny("qwen3"), **options), {}

        def result(thread, tick):
            current["tick"] = tick
            return current.pop("job")()

        def run_slowly(op, run=engine.runner.backend.run):
            for _ in range(ticks_an_op):
                current["tick"]()
            run(op)

        monkeypatch.setattr(DeviceThread, "start", lambda thread, job: current.update(job=job))
        monkeypatch.setattr(DeviceThread, "result", result)
        monkeypatch.setattr(engine.runner.backend, "run", run_slowly)
        return engine

    return start


def test_a_long_prefill_outlasts_the_deadline_and_a_decode_step_does_not(slowed, tiny):
    engine, prompt = slowed(TICKS - 1), drive.prompt(100)
    engine.add(drive.request(prompt, 2))
    assert drive.tokens_of(engine.step()) == reference_tokens(tiny("qwen3"), prompt, 1)
    with pytest.raises(StallError, match=r"Rank 0 \(.*\) stalled in step 2 \(decode\).* 1 s"):
        engine.step()


def test_one_op_that_outlasts_the_deadline_stalls_a_prefill(slowed):
    with pytest.raises(StallError, match=r"in step 1 \(prefill\)"):
        drive.answer(slowed(TICKS + 1), drive.prompt(100), 1)


def test_zero_is_no_deadline(slowed, tiny):
    prompt = drive.prompt(5)
    answer = drive.answer(slowed(1000, step_timeout=0), prompt, 2)
    assert answer == reference_tokens(tiny("qwen3"), prompt, 2)


def test_time_between_steps_does_not_count(slowed, tiny, monkeypatch):
    """An idle prompt: every clock leaps by a day whenever it is read."""
    engine, prompt = slowed(0), drive.prompt(5)
    expected, days = reference_tokens(tiny("qwen3"), prompt, 3), iter(range(0, 10**12, 86400))

    def result(thread, tick, run=DeviceThread.result):
        for _ in range(TICKS - 1):  # Nor do steps add up.
            tick()
        return run(thread, tick)

    with monkeypatch.context() as patch:
        patch.setattr(DeviceThread, "result", result)
        for clock in ("time", "monotonic", "perf_counter"):
            patch.setattr(f"time.{clock}", lambda: next(days))
        assert drive.answer(engine, prompt, 3) == expected
