"""What goes into the engine and what comes out, as token ids."""

from dataclasses import dataclass, field
from typing import Literal

from xrun.sampling import Sampling

# "length" is max_tokens; "context" is the end of the context window.
Finish = Literal["stop", "length", "context", "error"]


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None runs until the context ends
    stop_ids: frozenset[int] = frozenset()
    # How much of the prompt a later one is likely to repeat: all before the assistant's turn.
    boundary: int | None = None


@dataclass(frozen=True, kw_only=True)
class Update:
    """What one step did for one request. A prefill chunk before the last brings no tokens."""

    request_id: int
    tokens: tuple[int, ...] = ()  # a final stop token included
    prefilled: int = 0  # prompt tokens that this step read
    cached: int = 0  # prompt tokens that needed no reading, on the request's first update
    drafted: int = 0  # drafts that this step checked
    accepted: int = 0  # how many of them, from the first, were right
    finish: Finish | None = None
    error: str | None = None  # the cause and the fix, when finish is "error"
