"""`xrun ps` and `xrun stop`: this user's servers, in the model pool or in the foreground."""

import math
from time import time
from typing import Annotated, Any

from typer import Argument, Option

from xrun.cli.defaults import model_of
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.serve.registry import Record, ServerEntry, running_servers
from xrun.serve.staleness import full_name
from xrun.sizes import format_size


def ps(
    terminal: Terminal,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List your servers, and the models that are kept loaded.

    xrun ps --json
    """
    rows = [_row(entry, record) for entry, record in running_servers().items() if "pid" in record]
    if as_json:
        terminal.write_json({"models": rows})
    elif rows:
        header = ["PID", "MEMORY", "ENDS IN", "SERVES", "MODEL"]
        terminal.write(terminal.table(header, map(_cells, rows), "rrrll"))
    else:
        terminal.note("No model is loaded. `xrun chat --keep-alive 10m` keeps one.")


def stop(
    terminal: Terminal,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A model, a PID, or router. Default: all pooled models."),
    ] = None,
) -> None:
    """Unload the pool's models, or end the server that is named.

    xrun stop HuggingFaceTB/SmolLM2-360M-Instruct
    """
    servers = running_servers()
    chosen = [entry for entry, record in servers.items() if _is_meant(model, record)]
    if model is not None and servers and not chosen:
        raise UsageError(f"{model} is not loaded. `xrun ps` lists the models that are.")
    for entry in chosen:
        entry.stop()
        terminal.note(f"Stopped {servers[entry].get('model', 'the server')}.")
    if model is None and len(chosen) < len(servers):
        terminal.note("A server in the foreground ends only if you name it. See `xrun ps`.")
    elif not chosen:
        terminal.note("No model is loaded.")


def _is_meant(name: str | None, record: Record) -> bool:
    kind, full = record.get("kind", "pooled"), record.get("full_name")
    if name is None:
        return bool(kind == "pooled")
    if name == str(record.get("pid")) or name == kind == "router":
        return True
    if full is None:
        return False
    # Match a preset by its own name, since several presets may share one checkpoint.
    if model_of(name) != name:
        return name == record.get("preset")
    return full_name(name) == full or name in (record["model"], full.split("/")[-1])


def _row(entry: ServerEntry, record: Record) -> dict[str, Any]:
    kind, seconds = record.get("kind", "pooled"), record.get("keep_alive_s", math.inf)
    left = max(0.0, record.get("last_used", time()) + seconds - time())
    return {
        "model": record.get("full_name"),
        "preset": record.get("preset"),
        "pid": record["pid"],
        "kind": kind,
        "state": "ready" if record.get("ready") else "loading",
        "description": record.get("description"),
        "plan": record.get("plan"),
        "bytes": record.get("bytes"),
        "keep_alive_s": seconds if math.isfinite(seconds) else None,
        "ends_in_s": round(left, 1) if math.isfinite(left) else None,
        "socket": str(entry.socket) if kind == "pooled" else None,
        "url": record.get("url"),
        "router_pid": record.get("router"),
    }


def _cells(row: dict[str, Any]) -> list[str]:
    size = format_size(row["bytes"]) if row["bytes"] else "-"
    model = row["description"] or row["model"] or "router"
    return [
        str(row["pid"]),
        "loading" if row["state"] == "loading" else size,
        "never" if row["ends_in_s"] is None else _short_time(row["ends_in_s"]),
        row["url"] or (f"router {row['router_pid']}" if row["router_pid"] else "xrun chat"),
        f"{row['preset']} = {model}" if row["preset"] else model,
    ]


def _short_time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
