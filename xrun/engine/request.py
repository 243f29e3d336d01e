"""What goes into the engine and what comes out, as token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from xrun.errors import ErrorText, XrunError, first_line
from xrun.sampling import Sampling

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# "length" is max_tokens; "context" is the end of the context window.
Finish = Literal["stop", "length", "context", "error"]


class Constraint(Protocol):
    """Restricts an answer's tokens, as a grammar does. Each request needs its own."""

    def is_ready(self) -> bool:
        """False while a slow mask is being computed. The request then skips a step."""

    def masks(self, drafts: Sequence[int]) -> "list[NDArray[np.int32] | None]":
        """A mask for the next token, and one after each draft for as long as they are allowed.

        Bit t % 32 of word t // 32 allows token t, and one bit at least is set. None allows all.
        """

    def advance(self, tokens: Sequence[int]) -> None:
        """Move past tokens that were generated."""


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities before penalties, temperature, filters and constraints are applied."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


@dataclass(frozen=True, eq=False)
class Image:
    start: int  # the index in the prompt of its first placeholder token
    pixels: "NDArray[np.float32]" = field(repr=False)  # [patches, values], from the image processor
    grid: tuple[int, int]  # height and width, in patches
    key: int  # a 62-bit hash of pixels and grid


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: tuple[int, ...]  # with every placeholder token of its images
    images: tuple[Image, ...] = ()  # in order
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None runs until the context ends
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # Stop tokens are banned until the answer has this many tokens.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # The length of the prompt before the assistant's turn, which a later prompt will likely repeat.
    boundary: int | None = None
    constraint: Constraint | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each one
    prompt_logprobs: int | None = None  # the same for the prompt; bypasses the prefix cache
    # With n > 1, only the first choice has `prompt_logprobs`. The others set this, so that the
    # scheduler throttles them along with it and does not count them as other clients.
    follows_scoring: bool = False
    reuse: bool = True  # whether to read and write the prefix cache
    cache_salt: str | None = None  # Only requests with the same salt share prefixes.
    logits_only: bool = False  # for `Engine.logits`, which needs an idle engine


class Update(NamedTuple):
    """What one step did for one request. A prefill chunk before the last brings no tokens."""

    request_id: int
    tokens: tuple[int, ...] = ()  # a final stop token included
    prefilled: int = 0  # prompt tokens that this step computed for the first time
    cached: int = 0  # prompt tokens before those, which the prefix cache had
    drafted: int = 0  # drafts that this step verified
    accepted: int = 0  # drafts that it accepted
    seconds: float = 0.0  # the step's duration
    finish: Finish | None = None
    logprobs: tuple[Logprobs, ...] = ()  # for each token, if they were asked for
    prompt_logprobs: tuple[Logprobs, ...] = ()  # for the prompt's next tokens, from its second
    error: str | ErrorText | None = None  # what went wrong, and the fix
    cause: BaseException | None = None  # the exception behind `error`, if there was one


def failure(request_id: int, cause: BaseException) -> Update:
    error: str | ErrorText = "A step was interrupted during this answer. Ask again."
    if isinstance(cause, XrunError):
        error = cause.message
    elif isinstance(cause, Exception):
        error = f"Unexpected {type(cause).__name__}: {first_line(cause)}\nPlease report it."
    return Update(request_id=request_id, finish="error", error=error, cause=cause)
