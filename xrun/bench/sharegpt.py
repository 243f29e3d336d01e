"""Reading ShareGPT files, and sampling them by the rules of `vllm bench serve`."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from xrun.bench.workload import BenchRequest
from xrun.errors import UsageError
from xrun.io.json_entries import read_entries
from xrun.io.text import CHUNK_BYTES

MIN_TOKENS = 4
MAX_PROMPT_TOKENS = 1024
MAX_TOTAL_TOKENS = 2048
MAX_FILE_BYTES = 2**31  # three times the real file; it stops an endless pipe

Pair = tuple[str, str]  # a conversation's first two turns

_SHAPE = 'Expected a list of {"conversations": [{"value": PROMPT}, {"value": REPLY}]}.'


def read_pairs(path: Path) -> list[Pair]:
    """The first two turns of each entry that has two, from a JSON list or from JSON Lines."""
    pairs, size = [], 0
    try:
        with path.open("rb") as file:
            for entry in read_entries(iter(partial(file.read, CHUNK_BYTES), b""), str(path)):
                if (size := size + len(entry.data)) > MAX_FILE_BYTES:
                    raise UsageError(f"{path} holds more than 2 GiB of text. Pass a part of it.")
                name = f"{entry.place} of {path}"
                if pair := _first_turns(entry.parse(name), name):
                    pairs.append(pair)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --dataset-path.") from error
    if not pairs:
        raise UsageError(f"{path} holds no conversation of two turns or more.\n{_SHAPE}")
    return pairs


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
) -> list[BenchRequest]:
    """Up to `count` samples, in the order that vLLM would pick them with the same seed."""
    shuffled = list(pairs)
    random.Random(seed).shuffle(shuffled)
    samples: list[BenchRequest] = []
    for prompt, reply in shuffled:
        if len(samples) == count:
            break
        length = output_len or len(encode(_well_formed(reply)))
        sample = BenchRequest(tuple(encode(_well_formed(prompt))), length)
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


def repeat_to(samples: list[BenchRequest], count: int, seed: int) -> list[BenchRequest]:
    generator = random.Random(seed)
    return samples + [generator.choice(samples) for _ in range(count - len(samples))]


def _well_formed(text: str) -> str:
    """JSON can hold half of a surrogate pair, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
