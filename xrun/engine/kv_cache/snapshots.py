"""Which copies of a hybrid's recurrent state are worth their few places."""

from dataclasses import dataclass
from enum import IntEnum

from xrun.engine.batch import Command, CopySnapshot

Tokens = tuple[int, ...]

# How many requests later a snapshot that nobody has used falls back to the order of last use.
_UNTRIED_REQUESTS, _PROVEN_REQUESTS = 8, 64


class EvictionPriority(IntEnum):
    SPENT = 0  # Its conversation has a later one.
    OLD = 1
    ANSWER = 2  # It only saves reading an answer, in what may be no conversation.
    UNTRIED = 3  # A first turn and a request for a title look alike.
    SHARED = 4  # Two prompts have had it in common.
    CONVERSATION = 5


@dataclass(eq=False)
class Saved:
    tokens: Tokens
    worth: EvictionPriority
    saves: int  # tokens of reading, over the snapshot before it
    turn: int = 0  # A conversation that has gone on from this many of the tokens has spent it.
    number: int = -1
    used: int = 0  # on the clock of requests


class Snapshots:
    """Numbers from `places` on are in host memory, which takes what the device gives up."""

    def __init__(self, places: int, host_places: int, commands: list[Command]) -> None:
        self.places, self._host_places, self._commands = places, host_places, commands
        self.on_device: list[Saved] = []  # by number
        self.on_host: list[Saved] = []

    def find(self, tokens: Tokens, reach: int, now: int) -> Saved | None:
        """The longest that starts these tokens, and is no longer than `reach`."""
        fitting = (
            each
            for each in self.on_device + self.on_host
            if len(each.tokens) <= reach and _alike(tokens, each.tokens, len(each.tokens))
        )
        if best := max(fitting, key=lambda each: len(each.tokens), default=None):
            best.worth, best.used = max(best.worth, EvictionPriority.SHARED), now
        return best

    def add(self, new: Saved, base: int, now: int) -> int | None:
        """The number under which to save the state, unless it is known or not worth a place.

        The one of length `base`, which it came from, is not spent: this may be a side request
        that repeats the conversation, or a message that will be edited.
        """
        new.used, known, length = now, False, len(new.tokens)
        for each in self.on_device + self.on_host:
            if len(each.tokens) == length and _alike(each.tokens, new.tokens, length):
                each.worth, each.used, known = max(each.worth, new.worth), now, True
                each.turn = min(each.turn, new.turn)
            elif (
                0 < each.turn < new.turn
                and len(each.tokens) != base
                and _alike(each.tokens, new.tokens, each.turn)
            ):
                each.worth = EvictionPriority.SPENT
        if known:
            return None
        follows_another = 0 < new.turn < length
        number, old = _seat(self.on_device, self.places, new, now, insists=not follows_another)
        if old and old.worth != EvictionPriority.SPENT:
            place, _ = _seat(self.on_host, self._host_places, old, now, insists=False)
            if place is not None:
                old.number = self.places + place
                self._commands.append(CopySnapshot(self.on_device.index(new), old.number))
        if number is not None:
            new.number = number
        return number


def _seat(
    seats: list[Saved], most: int, new: Saved, now: int, insists: bool
) -> tuple[int | None, Saved | None]:
    """Gives the place that it took, and who had it."""
    if len(seats) < most:
        seats.append(new)
        return len(seats) - 1, None
    old = min(seats, key=lambda each: _rank(each, now), default=None)
    if old is None or not (insists or _rank(old, now) <= _rank(new, now)):
        return None, None
    seats[place := seats.index(old)] = new
    return place, old


def _rank(saved: Saved, now: int) -> tuple[int, int]:
    untried = saved.worth in (EvictionPriority.ANSWER, EvictionPriority.UNTRIED)
    if now - saved.used > (_UNTRIED_REQUESTS if untried else _PROVEN_REQUESTS):
        return min(saved.worth, EvictionPriority.OLD), saved.used
    return saved.worth, saved.saves if untried else saved.used


def _alike(first: Tokens, second: Tokens, length: int) -> bool:
    """Their ends come first, since long prompts often differ only there."""
    end = slice(max(length - 16, 0), length)
    return first[end] == second[end] and first[:length] == second[:length]
