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
    if wrong := {action} - {"list", "clear", *_PARTS} or {part} - {None, *_PARTS}:
        raise UsageError(
            f"xrun cache can list or clear kernels, weights or all, and knows no {wrong.pop()!r}.\n"
            "For downloads, use `xrun models` and `xrun models rm MODEL`."
        )
    if part and action not in ("list", "clear"):
        raise UsageError(f"Name one part, not {action} and {part}. `xrun cache` lists both.")
    chosen = part or ("all" if action in ("list", "clear") else action)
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
    lines = [str(cache_folder())]
    if action == "clear":
        remove_entries([*kernels, *weights])
        lines = [f"Removed {format_size(_total(kernels) + _total(weights))} from {cache_folder()}"]
    else:
        if chosen != WEIGHTS:
            about = f"kernels and tokenizers, in {len(kernels)} files"
            lines.append(f"{format_size(_total(kernels)):>10}  {about}")
        for each in weights:
            about = ", ".join(each.description().values())
            lines.append(f"{format_size(each.size):>10}  {about}, last used {_day(each)}")
    terminal.write_result(summary, "\n".join(lines) + "\n", as_json)


def _limit(terminal: Terminal) -> int | None:
    """Listing and clearing need no limit, so a bad one does not stop them."""
    try:
        return weights_limit()
    except UsageError as error:
        terminal.warn(str(error))
        return None


def _total(found: list[CacheEntry]) -> int:
    return sum(entry.size for entry in found)


def _day(entry: CacheEntry) -> str:
    return datetime.fromtimestamp(entry.used).date().isoformat()
