"""How the next token is chosen."""

from dataclasses import dataclass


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
