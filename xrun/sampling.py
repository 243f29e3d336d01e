"""How the next token is chosen."""

from dataclasses import dataclass
from numbers import Integral, Real

from xrun.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Settings apply in this order: penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 keep every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # on generated tokens
    frequency_penalty: float = 0.0  # on generated tokens
    repetition_penalty: float = 1.0  # on the prompt too
    seed: int | None = None  # None draws a fresh one

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1000)
        check_number("top_k", self.top_k, -1, 2**31 - 1, whole=True)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**63 - 1, whole=True)


def check_number(
    name: str, value: object, low: float, high: float, *, whole: bool = False, above: bool = False
) -> None:
    """Refuse a setting outside its range. NaN fails every comparison, so it is refused too."""
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and (isinstance(value, Integral) or not whole)
        and not (value <= low if above else value < low)
        and value <= high
    ):
        return
    kind = "a whole number" if whole else "a number"
    span = f"above {low} and at most {high}" if above else f"from {low} to {high}"
    raise UsageError(f"--{name.replace('_', '-')} must be {kind} {span}, not {value!r}.")
