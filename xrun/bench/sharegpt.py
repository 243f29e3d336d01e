"""Reading ShareGPT files, and sampling them by the rules of `vllm bench serve`."""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from xrun.bench.workload import Sample
from xrun.errors import UsageError
from xrun.text.decoding import decode_text

MIN_TOKENS = 4
MAX_PROMPT_TOKENS = 1024
MAX_TOTAL_TOKENS = 2048
MAX_FILE_BYTES = 2**31  # three times the real file; it stops an endless pipe

Pair = tuple[str, str]  # a conversation's first two turns

_SHAPE = 'Expected a list of {"conversations": [{"value": PROMPT}, {"value": REPLY}]}.'
_NOT_SPACE = re.compile(r"\S")


def read_pairs(path: Path) -> list[Pair]:
    """The first two turns of each entry that has two, from a JSON list or from JSON Lines."""
    try:
        with path.open("rb") as file:
            text = decode_text(file.read(MAX_FILE_BYTES + 1), str(path), limit=MAX_FILE_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --dataset-path.") from error
    if text.startswith("version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    try:
        entries = list(_entries(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.\n{_SHAPE}") from error
    pairs = [
        pair
        for number, entry in enumerate(entries, start=1)
        if (pair := _first_turns(entry, f"Entry {number} of {path}"))
    ]
    if not pairs:
        raise UsageError(f"{path} holds no conversation of two turns or more.\n{_SHAPE}")
    return pairs


def _entries(text: str) -> Iterator[object]:
    decoder = json.JSONDecoder()
    end = 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]


def _first_turns(entry: object, name: str) -> Pair | None:
    match entry:
        case {"conversations": [{"value": str(prompt)}, {"value": str(reply)}, *_]}:
            return prompt, reply
        case {"conversations": None | [] | [_]}:
            return None
        case {"conversations": _}:
            raise UsageError(f'{name} has no text under "value" in its first two turns.\n{_SHAPE}')
        case dict():
            return None
    raise UsageError(f"{name} is not a JSON object.\n{_SHAPE}")


def sample_pairs(
    pairs: Sequence[Pair],
    encode: Callable[[str], Sequence[int]],
    count: int,
    output_len: int | None,
    seed: int,
) -> list[Sample]:
    """Up to `count` samples, in the order that vLLM would pick them with the same seed."""
    shuffled = list(pairs)
    random.Random(seed).shuffle(shuffled)
    samples: list[Sample] = []
    for prompt, reply in shuffled:
        if len(samples) == count:
            break
        length = output_len or len(encode(_well_formed(reply)))
        sample = Sample(tuple(encode(_well_formed(prompt))), length)
        if (
            MIN_TOKENS <= len(sample.prompt) <= MAX_PROMPT_TOKENS
            and sample.total_len <= MAX_TOTAL_TOKENS
            and (output_len or length >= MIN_TOKENS)
        ):
            samples.append(sample)
    if not samples:
        fix = "Lower --output-len." if output_len else "Give other data with --dataset-path."
        raise UsageError(
            f"None of the {len(pairs):,} conversations has a prompt of {MIN_TOKENS} to "
            f"{MAX_PROMPT_TOKENS} tokens and a reply that keeps the sum within "
            f"{MAX_TOTAL_TOKENS}. {fix}"
        )
    return samples


def repeat_to(samples: list[Sample], count: int, seed: int) -> list[Sample]:
    generator = random.Random(seed)
    return samples + [generator.choice(samples) for _ in range(count - len(samples))]


def _well_formed(text: str) -> str:
    """JSON can hold half of a surrogate pair, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
