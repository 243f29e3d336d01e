"""Where ShareGPT conversations come from: a given file, the hub, or the built-in sample."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub

from xrun.errors import UsageError, first_line
from xrun.io.json_entries import read_entries
from xrun.io.text import CHUNK_BYTES, UTF_8

REPOSITORY = "anon8231489123/ShareGPT_Vicuna_unfiltered"
FILENAME = "ShareGPT_V3_unfiltered_cleaned_split.json"
PROBE_TIMEOUT_S = 5
BUILT_IN = Path(__file__).with_name("builtin_sample.json")
# Three times the size of the ShareGPT file. The limit stops reading from an endless pipe.
MAX_FILE_BYTES = 2**31

Pair = tuple[str, str]  # a conversation's first two turns

_SHAPE = 'Expected a list of {"conversations": [{"value": PROMPT}, {"value": REPLY}]}.'


def load_conversations(
    path: Path | None,
    note: Callable[[str], None],
    warn: Callable[[str], None],
    encoding: str = UTF_8,
) -> tuple[str, list[Pair]]:
    """Return a label for the source, and its conversations. `encoding` applies only to `path`."""
    if path is not None:
        label = "sharegpt" if path.name == FILENAME else f"sharegpt ({path.name})"
        return label, read_pairs(path, encoding)
    try:
        return "sharegpt", read_pairs(_hub_file(note))
    except (OSError, httpx2.HTTPError) as error:
        reason = first_line(error).removesuffix(": None.").rstrip(".")
        warn(
            f"ShareGPT cannot be fetched ({reason}), so this run uses a "
            "small model-written sample.\nIts figures do not compare with published ones; for "
            f"those, give --dataset-path {FILENAME}."
        )
        return "built-in sample (model-written, not ShareGPT)", read_pairs(BUILT_IN)


def _hub_file(note: Callable[[str], None]) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(REPOSITORY, FILENAME, repo_type="dataset")
    if isinstance(cached, str):
        return Path(cached)
    # Probe the hub first, because hf_hub_download retries for a long time if it is unreachable.
    url = huggingface_hub.hf_hub_url(REPOSITORY, FILENAME, repo_type="dataset")
    size = huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_S).size
    note(f"Downloading ShareGPT once ({(size or 0) / 1e6:,.0f} MB).")
    return Path(huggingface_hub.hf_hub_download(REPOSITORY, FILENAME, repo_type="dataset"))


def read_pairs(path: Path, encoding: str = UTF_8) -> list[Pair]:
    """Read the first two turns of each conversation that has two, from JSON or JSON Lines."""
    pairs, size = [], 0
    try:
        with path.open("rb") as file:
            chunks = iter(partial(file.read, CHUNK_BYTES), b"")
            for entry in read_entries(chunks, str(path), encoding):
                size += len(entry.data)
                if size > MAX_FILE_BYTES:
                    raise UsageError(f"{path} holds more than 2 GiB of text. Pass a part of it.")
                name = f"{entry.place} of {path}"
                pair = _first_turns(entry.parse(name), name)
                if pair:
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
        case {"conversations": [None | {"value": None}, *_] | [_, None | {"value": None}, *_]}:
            return None
        case {"conversations": _}:
            raise UsageError(f'{name} has no text under "value" in its first two turns.\n{_SHAPE}')
        case dict():
            return None
    raise UsageError(f"{name} is not a JSON object.\n{_SHAPE}")
