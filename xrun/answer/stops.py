"""Finds stop strings in text as it streams, at a cost that their count and length do not raise."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache


class _Automaton:
    """Aho and Corasick's. A state is the longest ending of the text that starts a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._next: list[dict[str, int]] = [{}]
        self.depth = [0]
        self.match: dict[int, str] = {}  # the longest stop string that ends at a state
        for stop in stops:
            state = 0
            for character in stop:
                if character not in self._next[state]:
                    self._next[state][character] = len(self._next)
                    self._next.append({})
                    self.depth.append(self.depth[state] + 1)
                state = self._next[state][character]
            self.match[state] = stop
        self._fallback = [0] * len(self._next)
        waiting = deque(self._next[0].values())
        while waiting:
            parent = waiting.popleft()
            for character, state in self._next[parent].items():
                shorter = self._fallback[state] = self.step(self._fallback[parent], character)
                if shorter in self.match:
                    self.match.setdefault(state, self.match[shorter])
                waiting.append(state)

    def step(self, state: int, character: str) -> int:
        while state and character not in self._next[state]:
            state = self._fallback[state]
        return self._next[state].get(character, 0)


_automaton = lru_cache(maxsize=8)(_Automaton)  # A request's choices, and a batch's rows, share one.


class StopStrings:
    """Passes text on, but holds back an ending that could still grow into a stop string.

    The one that ends first wins, so the cut does not depend on where tokens end. A control token is
    no part of the text, yet a stop string may spell it. So the text is followed twice: as it is
    shown, and as it is spelt with the control tokens that the stop strings name.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops, self._automaton = stops, _automaton(tuple(stops))
        self._named: dict[str, bool] = {}
        self._shown = self._spelt = 0  # the automaton's two states
        self._held = deque[str]()
        self._count = 0  # of the characters shown or held
        # For the last characters spelt: the count before each, and whether a match may start there.
        self._places = deque[tuple[int, bool]](maxlen=max(map(len, stops), default=0))

    def names(self, control: str) -> bool:
        """Whether a stop string holds all of this control token."""
        if control not in self._named:
            self._named[control] = bool(control) and any(control in stop for stop in self._stops)
        return self._named[control]

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        if self.found:
            return ""
        for character in text:
            self._shown = self._automaton.step(self._shown, character)
            self._spell(character, may_start=True)
            self._held.append(character)
            self._count += 1
            if self._shown in self._automaton.match or self._spelt in self._automaton.match:
                cut = self._cut()
                if cut is not None:
                    return cut
        return self._certain()

    def push_control(self, control: str) -> str:
        """Take a token that is not shown, and that a stop string `names`."""
        if self.found:
            return ""
        for at, character in enumerate(control):
            self._spell(character, may_start=at == 0)
        cut = self._cut()
        return self._certain() if cut is None else cut

    def flush(self) -> str:
        self._shown = self._spelt = 0
        return self._release(self._count)

    def drop_held(self) -> None:
        """What is held back turns out to be no part of the text."""
        self._shown = 0
        self._held.clear()

    def _spell(self, character: str, may_start: bool) -> None:
        self._spelt = self._automaton.step(self._spelt, character)
        self._places.append((self._count, may_start))

    def _cut(self) -> str | None:
        """The text before a stop string that has just ended, if one has."""
        starts = {}
        if stop := self._automaton.match.get(self._shown):
            starts[stop] = self._count - len(stop)
        if stop := self._automaton.match.get(self._spelt):
            start, may_start = self._places[-len(stop)]
            if may_start:
                starts.setdefault(stop, start)
        if not starts:
            return None
        self.found = min(starts, key=starts.__getitem__)
        text = self._release(starts[self.found])
        self._held.clear()
        return text

    def _certain(self) -> str:
        shown, spelt = self._automaton.depth[self._shown], self._automaton.depth[self._spelt]
        start = self._places[-spelt][0] if spelt else self._count
        return self._release(min(start, self._count - shown))

    def _release(self, end: int) -> str:
        return "".join([self._held.popleft() for _ in range(len(self._held) - self._count + end)])
