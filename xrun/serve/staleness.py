"""Whether a kept model is still what a fresh process would load."""

import glob
import hashlib
import json
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from xrun.fields import declared
from xrun.options import EngineOptions

DIGITS = 24  # of a key or a stamp
_PACKAGE = Path(__file__).parents[1]
# Those of xrun, the drivers, the compiler, torch and the collectives.
_PREFIXES = (
    *("XRUN_", "LD_", "ONEAPI_", "SYCL_", "UR_", "OCL_", "IGC_", "CXX"),
    # Not ZE and NEO alone: terminals and editors set ZELLIJ_PANE_ID, ZED_TERM and NEOVIDE_*.
    *("ZE_", "ZEL_", "ZES_", "ZET_", "ZEX_", "NEO_", "NEOReadDebugKeys"),
    *("PYTORCH_", "OMP_", "MKL_", "CCL_"),
)
_OF_THE_CALLER = {
    f"XRUN_{name}"
    for name in ("KEEP_ALIVE", "SERVER", "API_KEY", "HISTORY", "RUNTIME_DIR", "CONFIG")
} | {
    f"XRUN_{name.upper()}"
    for name in declared(EngineOptions)  # The key covers these.
}
_FOLDERS = ("XRUN_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HOME")


def full_name(model: str) -> str:
    """A hub id as it is, and a path from the root, with its links resolved."""
    folder, colon, quant = model.partition(":")
    for place, rest in ((model, ""), (folder, colon + quant)):
        # Path's methods raise on an odd name.
        if os.path.exists(path := os.path.expanduser(place)):  # noqa: PTH110, PTH111
            return os.path.realpath(path) + rest
    return model


def _draft_model(options: EngineOptions) -> str | None:
    name = options.draft or (options.speculative_config or {}).get("model")
    return full_name(name) if isinstance(name, str) else None


def options_key(options: EngineOptions) -> str:
    """Without `vision`, since a model that has its tower also answers text."""
    speculation = {**(options.speculative_config or {}), "model": _draft_model(options)}
    resolved = {"model": full_name(options.model), "speculative_config": speculation}
    return _digest(vars(options) | resolved | {"vision": None, "draft": None})


def program_stamp() -> str:
    """It changes with xrun's source, the installed packages, and what steers the devices."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PREFIXES) and name not in _OF_THE_CALLER
    }
    variables |= {x: os.path.realpath(os.environ[x]) for x in _FOLDERS if os.environ.get(x)}
    files = _states([sysconfig.get_path("purelib"), *_sources()])
    return _digest([sys.prefix, variables, sorted(os.sched_getaffinity(0)), files])


def files_stamp(patterns: Iterable[str]) -> str:
    return _digest(_states(path for each in patterns for path in glob.glob(each)))  # noqa: PTH207


def _sources() -> Iterator[str]:
    for folder, folders, files in os.walk(_PACKAGE.resolve(), followlinks=True):
        folders[:] = set(folders) - {"__pycache__"}
        yield from (f"{folder}/{x}" for x in files if x.endswith((".py", ".cpp", ".hpp")))


def _states(paths: Iterable[str]) -> list[object]:
    """The time of the last change of any kind, since a copy can keep that of the content."""
    states: list[object] = []
    for path in sorted(paths):
        try:
            found = os.stat(path)  # noqa: PTH116  It is several times quicker.
        except OSError:
            continue
        states.append((path, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return states


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGITS]
