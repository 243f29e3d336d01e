"""Cards that `xrun plan --card` can plan for, on any machine."""

import re
from dataclasses import dataclass

from xrun.errors import UsageError


@dataclass(frozen=True)
class Card:
    name: str
    mebibytes: int  # what torch sees where an owner has reported it, else 95% of the nominal size
    gb_per_s: int  # rated


CARDS = {
    "b70": Card("Arc Pro B70", 31_023, 608),
    "b60": Card("Arc Pro B60", 23_256, 456),
    "b50": Card("Arc Pro B50", 15_564, 224),
    "b580": Card("Arc B580", 11_673, 456),
    "a770": Card("Arc A770", 15_564, 560),
}


def recognize(name: str) -> Card | None:
    """The card in a name such as `Intel(R) Arc(TM) Pro B60 Graphics`."""
    return next(
        (CARDS[word] for word in re.findall(r"[a-z]\d+", name.lower()) if word in CARDS), None
    )


def find_card(name: str) -> Card:
    if card := recognize(name):
        return card
    raise UsageError(f"--card cannot be {name!r}. Choose one of: {', '.join(CARDS)}.")
