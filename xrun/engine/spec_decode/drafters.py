"""The sources of a sequence's drafts, with their acceptance rates. Networks run in xrun.step."""

from collections import abc
from dataclasses import dataclass

from xrun.engine.sequence import Sequence

_PRIOR_TRIALS = 5  # the weight of the prior acceptance rate, in observed drafts
_OWN_DECAY = 0.95  # the decay per step of a sequence's own acceptance counts


@dataclass
class AcceptanceCounts:
    accepted: float = 0.0
    tried: float = 0.0

    def decay(self, factor: float) -> None:
        self.accepted *= factor
        self.tried *= factor

    def rate(self, prior: float) -> float:
        return (self.accepted + _PRIOR_TRIALS * prior) / (self.tried + _PRIOR_TRIALS)


class Drafter:
    """Drafts for one sequence with an MTP head or DFlash. Other methods are subclasses."""

    prior = 0.7  # the acceptance rate, until one has been measured

    def __init__(self, sequence: Sequence, shared: AcceptanceCounts) -> None:
        """`shared` has the counts of all sequences for this kind of drafter."""
        self.sequence, self._shared, self._own = sequence, shared, AcceptanceCounts()
        self.offer: abc.Sequence[int] = ()  # the drafts proposed for the next step

    @property
    def chance(self) -> float:
        """The estimated chance that a draft is accepted, given that those before it are."""
        return self._own.rate(self._shared.rate(self.prior))

    @property
    def backlog(self) -> int:
        """The tokens that the drafter has to prefill before it can draft."""
        return 0

    def expected_tokens(self) -> float:
        chance = self.chance
        return chance * (1 - chance ** len(self.offer)) / (1 - chance)

    def score(self, tokens: abc.Sequence[int]) -> None:
        """Update acceptance counts from the sampled tokens, even for drafts not verified."""
        self._own.decay(_OWN_DECAY)
        for draft, token in zip(self.offer, tokens, strict=False):
            for counts in (self._own, self._shared):
                counts.accepted += draft == token
                counts.tried += 1
            if draft != token:
                break

    def propose(self, drafted: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        """Up to `count` tokens to follow the sequence. `drafted` is the network's output."""
        return drafted[:count]


class NgramDrafter(Drafter):
    """Proposes what followed the last `size` tokens when they last occurred."""

    def __init__(self, sequence: Sequence, shared: AcceptanceCounts, size: int) -> None:
        super().__init__(sequence, shared)
        self.prior = min(0.3 + 0.07 * size, 0.86)
        self._size = self._indexed = size
        self._ends: dict[int, int] = {}  # by an n-gram's hash, where its latest occurrence ends

    def propose(self, drafted: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        tokens, size = self.sequence.tokens, self._size
        end = len(tokens)
        if end > self._indexed:  # This avoids a Python loop, since a prompt may be long.
            shifted = [tokens[self._indexed - back : end - back] for back in range(size, 0, -1)]
            hashes = map(hash, zip(*shifted, strict=True))
            self._ends.update(zip(hashes, range(self._indexed, end), strict=True))
            self._indexed = end
        first = self._ends.get(hash(tuple(tokens[-size:])))
        if not first:
            return ()
        # A match near the end has too few tokens after it, so repeat them as a cycle.
        return (tokens[first : first + count] * count)[:count]


class ModelDrafter(Drafter):
    """A draft model prefills only when it is about to draft, so it costs nothing while unused."""

    def __init__(
        self, sequence: Sequence, shared: AcceptanceCounts, filled: set[int], page_size: int
    ) -> None:
        """`filled` has the pages in which the draft model's KV entries are valid."""
        super().__init__(sequence, shared)
        self._filled, self._page_size = filled, page_size
        pages = 0
        while pages < sequence.computed // page_size and sequence.pages[pages] in filled:
            pages += 1
        self._computed = pages * page_size

    @property
    def backlog(self) -> int:
        return len(self.sequence.tokens) - self._computed

    def propose(self, drafted: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        if drafted:
            first = self._computed // self._page_size
            self._computed = len(self.sequence.tokens)
            self._filled.update(self.sequence.pages[first : self._computed // self._page_size])
        return drafted[:count]
