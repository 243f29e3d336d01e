"""The state of one request inside the engine."""

import hashlib
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from xrun.engine.request import Finish, Request
from xrun.sampling import NOT_FINITE

if TYPE_CHECKING:
    from xrun.engine.images import PromptImages

# How often the answer may repeat a phrase of the prompt and still decode it greedily: once in the
# reasoning and once in the reply. More is likely a loop, which greedy decoding would never leave.
_MOST_COPIES = 2


class Sequence:
    def __init__(self, id: int, request: Request, context: int) -> None:
        self.id, self.request = id, request
        self.images: PromptImages | None = None
        # Without a seed, one is drawn here once, so that it stays the same across preemptions.
        seed = request.sampling.seed
        self.seed = secrets.randbits(63) if seed is None else seed
        self.tokens = list(request.prompt)
        self._searchable_answer = ""
        self._salt = _salt_number(request.cache_salt)
        self.drafts: list[int] = []
        self.computed = 0  # the number of this sequence's tokens that are in the KV cache
        self.prefilling = True
        self.reported = 0  # prompt tokens already reported in an `Update` as prefilled or cached
        wanted = len(self.tokens) + (request.max_tokens or context)
        self.limit = min(wanted, context)
        self._at_limit: Finish = "length" if wanted <= context else "context"
        # The KV cache manager sets the attributes below.
        self.slot = -1
        self.pages: list[int] = []  # the sequence's KV pages for the full-attention layers
        self.resumed_at = 0  # the length of the cached prefix at admission
        # The token count at the last recurrent-state snapshot that the sequence saved or resumed
        # from.
        self.snapshot_at = 0
        # Token positions at which a prefill chunk must end, so that the recurrent state or the
        # sliding window there can be cached.
        self.stops: list[int] = []
        self.is_conversation = False  # whether the prompt extends that of a recent request

    def prefilled_to(self, end: int) -> tuple[int, int]:
        """Record a prefill up to `end`. Return the unreported (prefilled, cached) token counts."""
        self.computed, prompt = end, len(self.request.prompt)
        cached = max(min(self.resumed_at, prompt) - self.reported, 0)
        prefilled = max(min(end, prompt) - self.reported - cached, 0)
        self.reported += cached + prefilled
        return prefilled, cached

    def key(self, length: int | None = None) -> tuple[int, ...]:
        """The prefix cache key of the first `length` tokens, with image hashes and `cache_salt`."""
        tokens = self.tokens[:length]
        if self.images:
            tokens = self.images.keyed(tokens)
        if tokens:
            # Salting the first token is enough, since keys that differ there share no prefix.
            tokens[0] += self._salt
        return tuple(tokens)

    @property
    def room(self) -> int:
        """The most drafts that fit the length limit, besides the token that every step samples."""
        return self.limit - len(self.tokens) - 1

    def masks(self) -> list[Any]:
        """Return the grammar's token masks for the next step, and drop drafts that it forbids."""
        if self.request.constraint is None:
            return []
        masks = self.request.constraint.masks(self.drafts)
        del self.drafts[len(masks) - 1 :]
        return masks

    def quoting(self) -> list[bool]:
        """For the next token and the one after each draft: whether the answer quotes the prompt."""
        sampling = self.request.sampling
        if not (sampling.quote_tokens and sampling.temperature and self._searchable_answer):
            return []
        text = self._searchable_answer + _searchable(self.drafts)
        ends = range(len(self._searchable_answer), len(text) + 1)
        return [self._ends_in_quote(text[:end]) for end in ends]

    def _ends_in_quote(self, answer: str) -> bool:
        phrase = answer[-self.request.sampling.quote_tokens :]
        in_prompt = self._searchable_prompt.count(phrase)
        return in_prompt > 0 and answer.count(phrase) <= _MOST_COPIES * in_prompt

    @cached_property
    def _searchable_prompt(self) -> str:
        return _searchable(self.request.prompt)

    def extend(self, samples: Iterable[int]) -> tuple[tuple[int, ...], Finish | None]:
        """Append sampled tokens, up to the first that rejects a draft or ends the answer.

        Returns the appended tokens and the finish reason.
        """
        request, drafts, self.drafts = self.request, self.drafts, []
        taken: list[int] = []
        finish: Finish | None = None
        for token in samples:
            if token == NOT_FINITE:
                finish = "error"
                break
            taken.append(token)
            if token in request.stop_ids:
                finish = "stop"
            elif len(self.tokens) + len(taken) == self.limit:
                finish = self._at_limit
            if finish or len(taken) > len(drafts) or token != drafts[len(taken) - 1]:
                break
        self.tokens += taken
        self._searchable_answer += _searchable(taken)
        self.computed, self.prefilling = len(self.tokens) - 1, False
        if request.constraint:
            request.constraint.advance(taken)
        return tuple(taken), finish


def _searchable(tokens: Iterable[int]) -> str:
    """Encode each token id as one character, since Python searches a string faster than a list."""
    return "".join(map(chr, tokens))


def _salt_number(salt: str | None) -> int:
    """Hash `cache_salt` to an integer whose low 64 bits are zero, free for a token or image id."""
    if salt is None:
        return 0
    return int.from_bytes(hashlib.sha256(salt.encode(errors="surrogatepass")).digest()) << 64
