"""The runner of every comparison. Its sides take turns, so a drift in speed affects all alike."""

import os
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import TypeVar

THIS_CHECKOUT = Path(__file__).resolve().parents[1]

Name = TypeVar("Name", bound=Hashable)
Value = TypeVar("Value")


def take_turns(
    sides: Mapping[Name, Callable[[], Value]],
    turns: int,
    *,
    warm_ups: int = 0,
    after_turn: Callable[[dict[Name, list[Value]]], object] = lambda results: None,
) -> dict[Name, list[Value]]:
    """Call every side once in each turn, and return each side's results in order.

    The side that goes first rotates. The results of the `warm_ups` extra turns are dropped.
    """
    for _ in range(warm_ups):
        for measure in sides.values():
            measure()
    order = list(sides)
    results: dict[Name, list[Value]] = {name: [] for name in sides}
    for _ in range(turns):
        for name in order:
            results[name].append(sides[name]())
        order.append(order.pop(0))
        after_turn(results)
    return results


def seconds_of(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def turn_ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def ratio_with_range(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The ratio of the medians, and the range of the ratios of single turns."""
    ratios = turn_ratios(ours, theirs)
    return f"{median(ours) / median(theirs):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def environment_for(checkout: Path) -> dict[str, str]:
    """The environment in which this interpreter, and its children, import that checkout's code."""
    if not (checkout / "xrun" / "__init__.py").is_file():
        sys.exit(f"error: {checkout} is not a checkout of xrun.")
    # Without PYTHONSAFEPATH, `python -m xrun` would prefer a checkout in the working folder.
    return os.environ | {"PYTHONPATH": str(checkout.resolve()), "PYTHONSAFEPATH": "1"}
