"""`xrun cache`: list and clear compiled kernels and packed weights."""

from datetime import datetime
from typing import Annotated

from typer import Argument, Option

from xrun.cli.options import completions
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.io.cache import (
    KERNELS,
    WEIGHTS,
    CacheEntry,
    cache_folder,
    entries,
    remove_entries,
    weights_limit,
)
from xrun.sizes import format_size

_ACTIONS = ("list", "clear")
_PARTS = ("all", KERNELS, WEIGHTS)


def cache(
    terminal: Terminal,
    action: Annotated[
        str,
        Argument(
            metavar="ACTION",
            help="list or clear. A part alone lists it.",
            **completions("list clear"),
        ),
    ] = "list",
    part: Annotated[
        str | None,
        Argument(
            metavar="PART",
            help="kernels, weights or all. Default: all.",
            **completions(" ".join(_PARTS)),
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List or clear compiled kernels and packed weights.

    xrun cache
    xrun cache clear weights
    """
    action, part = action.lower(), part and part.lower()
    if action in _PARTS and not part:
        action, part = "list", action
    chosen = part or "all"
    if action not in _ACTIONS or chosen not in _PARTS:
        raise UsageError(
            f"xrun cache takes list or clear, and then kernels, weights or all, not "
            f"{chosen if action in _ACTIONS else action!r}.\n"
            "For downloads, use `xrun models` and `xrun models rm MODEL`."
        )
    kernels, weights = (
        entries(name) if chosen in (name, "all") else [] for name in (KERNELS, WEIGHTS)
    )
    summary = {
        "folder": str(cache_folder()),
        "kernels": {"files": len(kernels), "bytes": _total(kernels)},
        "weights": [
            each.description() | {"bytes": each.size, "used": _day(each)} for each in weights
        ],
        "weights_limit_bytes": _limit(terminal),
    }
    if action == "clear":
        remove_entries([*kernels, *weights])
        text = f"Removed {format_size(_total([*kernels, *weights]))} from {cache_folder()}\n"
    else:
        rows = []
        if chosen != WEIGHTS:
            about = f"kernels and tokenizers, in {len(kernels)} files"
            rows.append((format_size(_total(kernels)), about))
        for each in weights:
            about = ", ".join(each.description().values())
            rows.append((format_size(each.size), f"{about}, last used {_day(each)}"))
        text = f"{cache_folder()}\n{terminal.table((), rows, 'rl')}"
    terminal.write_result(summary, text, as_json)


def _limit(terminal: Terminal) -> int | None:
    """The size limit of the packed-weights cache, or None with a warning if XRUN_CACHE_GIB is bad.

    Listing and clearing do not need the limit, so a bad value is not an error here.
    """
    try:
        return weights_limit()
    except UsageError as error:
        terminal.warn(error.render({}))
        return None


def _total(found: list[CacheEntry]) -> int:
    return sum(entry.size for entry in found)


def _day(entry: CacheEntry) -> str:
    return datetime.fromtimestamp(entry.used).date().isoformat()
