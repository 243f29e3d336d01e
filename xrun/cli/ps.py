"""`xrun ps` and `xrun stop`: the models that `xrun chat --keep-alive` has left loaded."""

import math
from time import time
from typing import Annotated, Any

from typer import Argument, Option

from xrun.cli.defaults import model_of
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.serve.kept import Kept, kept_models
from xrun.serve.staleness import full_name
from xrun.sizes import format_size


def ps(
    terminal: Terminal,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the models that are kept loaded.

    xrun ps --json
    """
    rows = [_row(kept, record) for kept in kept_models() if (record := kept.record())]
    lines = [f"{'PID':>7}  {'MEMORY':>9}  {'ENDS IN':>8}  MODEL", *map(_line, rows)] if rows else []
    terminal.write_result({"models": rows}, "".join(f"{line}\n" for line in lines), as_json)
    if not (rows or as_json):
        terminal.note("No model is kept loaded. `xrun chat --keep-alive 10m` keeps one.")


def stop(
    terminal: Terminal,
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="As `xrun ps` shows it. Default: all.")
    ] = None,
) -> None:
    """Unload a kept model, or all of them.

    xrun stop HuggingFaceTB/SmolLM2-360M-Instruct
    """
    model = model and model_of(model)
    records = {kept: kept.record() for kept in kept_models()}
    chosen = [kept for kept, record in records.items() if model is None or _is(model, record)]
    if records and not chosen:
        raise UsageError(f"{model} is not kept loaded. `xrun ps` lists the models that are.")
    for kept in chosen:
        kept.stop()
        terminal.note(f"Stopped {records[kept].get('model', 'a model')}.")
    if not chosen:
        terminal.note("No model is kept loaded.")


def _is(model: str, record: dict[str, Any]) -> bool:
    name = record.get("full_name", "")
    return full_name(model) == name or model in (record.get("model"), name.rpartition("/")[2])


def _row(kept: Kept, record: dict[str, Any]) -> dict[str, Any]:
    (used, seconds), is_ready = kept.lease(), record.get("ready")
    left = max(0.0, used + seconds - time()) if is_ready else seconds
    return {
        "model": record["full_name"],
        "pid": record["pid"],
        "state": "ready" if is_ready else "loading",
        "description": record.get("description"),
        "plan": record.get("plan"),
        "bytes": record.get("bytes"),
        "keep_alive_s": seconds if math.isfinite(seconds) else None,
        "ends_in_s": round(left, 1) if math.isfinite(left) else None,
        "socket": str(kept.socket),
    }


def _line(row: dict[str, Any]) -> str:
    size = "loading" if row["state"] == "loading" else format_size(row["bytes"])
    left = "never" if row["ends_in_s"] is None else _short_time(row["ends_in_s"])
    return f"{row['pid']:>7}  {size:>9}  {left:>8}  {row['description'] or row['model']}"


def _short_time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
