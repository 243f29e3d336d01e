"""`xrun cache`: list and clear compiled kernels and packed weights."""

from datetime import datetime
from typing import Annotated, Literal

from typer import Argument, Option

from xrun.cli.terminal import Terminal
from xrun.errors import RunError, UsageError
from xrun.io.cache import KERNELS, WEIGHTS, CacheEntry, cache_folder, entries, weights_limit
from xrun.sizes import format_size

Section = Literal["all", "kernels", "weights"]
Action = Literal["list", "clear", Section]


def cache(
    terminal: Terminal,
    action: Annotated[
        Action, Argument(case_sensitive=False, help="list or clear. A part alone lists it.")
    ] = "list",
    part: Annotated[Section | None, Argument(case_sensitive=False, help="Default: all.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List or clear compiled kernels and packed weights."""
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
        _remove([*kernels, *weights])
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


def _remove(found: list[CacheEntry]) -> None:
    for entry in found:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise RunError(
                f"Cannot remove {entry.path}: {error.strerror}.\nCheck the folder's permissions."
            ) from error


def _total(found: list[CacheEntry]) -> int:
    return sum(entry.size for entry in found)


def _day(entry: CacheEntry) -> str:
    return datetime.fromtimestamp(entry.used).date().isoformat()
