"""The benchmark of a short request beside heavy ones. Nothing here reads a clock."""

import pytest

from benchmarks import heavy
from benchmarks.neighbours import Turn, judge


@pytest.mark.parametrize(
    ("loaded", "outcome", "passes"),
    [
        ([[0.1, 0.19], [0.15], [0.9]], "400", True),  # One turn may be noise.
        ([[0.1] * 99 + [14.0]] * 3, "400", False),
        ([[0.21]] * 3, "200", False),
        ([[0.1]] * 3, "500", False),
    ],
)
def test_a_stall_or_a_wrong_status_fails(loaded, outcome, passes):
    row, passed = judge("patterns", [Turn(0.1, each, outcome, 1.0) for each in loaded], 2**30)
    assert (passed, "FAILED" not in row) == (passes, passes)


def test_each_turn_has_a_grammar_that_no_cache_has_seen():
    for bodies in (heavy.ref_chain, heavy.patterns, heavy.lookaheads, heavy.required_tools):
        assert next(bodies(heavy.Client(0, turn=0))) != next(bodies(heavy.Client(0, turn=1)))
