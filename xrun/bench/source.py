"""Where ShareGPT conversations come from: a given file, the hub, or the built-in sample."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx2
import huggingface_hub

from xrun.bench.sharegpt import Pair, read_pairs
from xrun.errors import first_line

REPOSITORY = "anon8231489123/ShareGPT_Vicuna_unfiltered"
FILENAME = "ShareGPT_V3_unfiltered_cleaned_split.json"
PROBE_TIMEOUT_S = 5
BUILT_IN = Path(__file__).with_name("builtin_sample.json")
BUILT_IN_LABEL = "built-in sample (model-written, not ShareGPT)"


@dataclass(frozen=True)
class Conversations:
    label: str  # the result's `dataset`
    pairs: list[Pair]


def load_conversations(
    path: Path | None, note: Callable[[str], None], warn: Callable[[str], None]
) -> Conversations:
    if path is not None:
        label = "sharegpt" if path.name == FILENAME else f"sharegpt ({path.name})"
        return Conversations(label, read_pairs(path))
    try:
        return Conversations("sharegpt", read_pairs(_hub_file(note)))
    except (OSError, httpx2.HTTPError) as error:
        reason = first_line(error).removesuffix(": None.").rstrip(".")
        warn(
            f"ShareGPT cannot be fetched ({reason}), so this run uses a "
            "small model-written sample.\nIts figures do not compare with published ones; for "
            f"those, give --dataset-path {FILENAME}."
        )
        return Conversations(BUILT_IN_LABEL, read_pairs(BUILT_IN))


def _hub_file(note: Callable[[str], None]) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(REPOSITORY, FILENAME, repo_type="dataset")
    if isinstance(cached, str):
        return Path(cached)
    # A download retries, and lets HF_HUB_ETAG_TIMEOUT override its timeout. This does neither.
    url = huggingface_hub.hf_hub_url(REPOSITORY, FILENAME, repo_type="dataset")
    size = huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_S).size
    note(f"Downloading ShareGPT once ({(size or 0) / 1e6:,.0f} MB).")
    return Path(huggingface_hub.hf_hub_download(REPOSITORY, FILENAME, repo_type="dataset"))
