"""What the benchmarks' command lines share: options, the machine's facts, logs and output."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from xrun.errors import UsageError, XrunError
from xrun.io.files import check_writable, replacing
from xrun.progress import Progress, silent

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xrun-benchmarks"


def log(message: str) -> None:
    print(f"{datetime.now():%H:%M:%S} {message}", file=sys.stderr, flush=True)


class LogReporter(NamedTuple):
    """A `Reporter` for xrun.bench's benchmarks."""

    progress: Progress = silent
    note: Callable[[str], None] = log
    warn: Callable[[str], None] = log


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def add_comparison_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-llama", action="store_true", help="leave llama.cpp out")
    add("--repeats", type=positive, default=3, help="turns for each side (default: 3)")
    add("--threads", type=positive, help="CPUs that every side is held to (default: all)")
    add("--output", type=Path, metavar="FILE", help="JSON results (default: in the cache folder)")
    add("--cache", type=Path, default=CACHE, metavar="FOLDER", help=f"(default: {CACHE})")


def output_file(options: argparse.Namespace, prefix: str) -> Path:
    options.cache.mkdir(parents=True, exist_ok=True)
    path = options.output or options.cache / f"{prefix}-{datetime.now():%Y%m%d-%H%M%S}.json"
    check_writable(path)
    return path


def save_json(path: Path, value: object) -> None:
    with replacing(path.resolve(), mode=0o666) as file:
        file.write(f"{json.dumps(value, indent=2)}\n".encode())


def hold_to_cpus(threads: int | None) -> int:
    """Child processes inherit the affinity, which also sizes the SYCL device's thread pool."""
    cpus = sorted(os.sched_getaffinity(0))
    if threads and threads > len(cpus):
        raise UsageError(f"--threads is {threads}, but only {len(cpus)} CPUs are available.")
    os.sched_setaffinity(0, cpus[:threads])
    return threads or len(cpus)


def processor_name() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else "unknown processor"


def markdown_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[object]] = ()) -> str:
    return "\n".join(map(markdown_row, [header, ["---"] * len(header), *rows]))


def exit_code_of(work: Callable[[], object]) -> int:
    """Run a benchmark, and report its error as the `xrun` command would."""
    try:
        work()
    except XrunError as error:
        print(f"error: {error.render({})}", file=sys.stderr)
        return error.exit_code
    except (OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return UsageError.exit_code
    except KeyboardInterrupt:
        return 130
    return 0
