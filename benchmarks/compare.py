"""The command behind `make bench`: xrun beside llama.cpp and OpenVINO, on this machine's CPU."""

import argparse
import json
import os
import re
import sys
import tempfile
from dataclasses import replace
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.bandwidth import build_reader
from benchmarks.comparison import Comparison
from benchmarks.perplexity import WINDOW, cut_windows
from benchmarks.results import Result, markdown_table
from benchmarks.rows import LARGE_MODEL, ROWS, Row
from xrun.bench.saving import check_writable, write_atomically
from xrun.errors import UsageError, XrunError
from xrun.io.text import decode_text

FORMAT_VERSION = 1
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xrun-benchmarks"


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", metavar="ROW", default=list(ROWS), help=f"of {', '.join(ROWS)}")
    add("--repeats", type=positive, default=3, help="turns for each engine (default: 3)")
    add("--threads", type=positive, help="CPUs that the engines are held to (default: all)")
    add("--model", default=LARGE_MODEL, help="a Llama or Granite MoE in place of the 1.7B")
    add("--no-openvino", action="store_true", help="compare with llama.cpp alone")
    add("--text", type=Path, metavar="FILE", help="add perplexity on this text")
    add("--windows", type=positive, default=4, help=f"of {WINDOW} tokens to score (default: 4)")
    add("--output", type=Path, metavar="FILE", help="JSON results (default: in the cache folder)")
    add("--cache", type=Path, default=CACHE, metavar="FOLDER", help=f"(default: {CACHE})")
    return parser.parse_args(arguments)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def choose_rows(names: list[str], model: str) -> list[Row]:
    names = ",".join(names).lower().split(",")
    if unknown := [name for name in names if name not in ROWS]:
        raise UsageError(f"There is no row '{unknown[0]}'. Choose from {', '.join(ROWS)}.")
    rows = [ROWS[name] for name in dict.fromkeys(names)]
    return [replace(row, model=model) if row.model == LARGE_MODEL else row for row in rows]


def hold_to_cpus(threads: int | None) -> int:
    """Workers inherit the affinity, which also sizes the SYCL device's thread pool."""
    cpus = sorted(os.sched_getaffinity(0))
    if threads and threads > len(cpus):
        raise UsageError(f"--threads is {threads}, but only {len(cpus)} CPUs are available.")
    os.sched_setaffinity(0, cpus[:threads])
    return threads or len(cpus)


def read_windows(path: Path, count: int, models: set[str]) -> dict[str, list[list[int]]]:
    from transformers import AutoTokenizer

    from xrun.checkpoint import open_checkpoint

    text = decode_text(path.read_bytes(), str(path), encoding=None)
    windows = {}
    for model in models:
        tokenizer = AutoTokenizer.from_pretrained(open_checkpoint(model).folder)
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        windows[model] = cut_windows(tokens, count)
    return windows


def processor_name() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else "unknown processor"


def log(message: str) -> None:
    print(f"{datetime.now():%H:%M:%S} {message}", file=sys.stderr, flush=True)


def compare(options: argparse.Namespace, scratch: Path) -> None:
    rows = choose_rows(options.rows, options.model)
    if options.no_openvino:
        rows = [replace(row, openvino=False) for row in rows]
    if any(row.openvino for row in rows) and find_spec("openvino_genai") is None:
        raise UsageError(
            "openvino-genai is not installed. `make bench` installs it, "
            "and --no-openvino leaves it out."
        )
    if missing := [name for name in ("llama_cpp", "gguf") if find_spec(name) is None]:
        raise UsageError(f"{missing[0]} is not installed. `make bench` installs it.")
    threads = hold_to_cpus(options.threads)
    options.cache.mkdir(parents=True, exist_ok=True)
    output = options.output or options.cache / f"compare-{datetime.now():%Y%m%d-%H%M%S}.json"
    check_writable(output)
    models = {row.model for row in rows}
    comparison = Comparison(
        repeats=options.repeats,
        threads=threads,
        cache=options.cache,
        reader=build_reader(scratch),
        windows=read_windows(options.text, options.windows, models) if options.text else {},
        log=log,
    )
    header = {
        "format_version": FORMAT_VERSION,
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "processor": processor_name(),
        "threads": threads,
        "text": options.text and {"name": options.text.name, "windows": options.windows},
    }
    comparison.prepare(rows)
    results: list[Result] = []
    try:
        for row in rows:
            results.append(comparison.measure(row))
            report = header | {"rows": [result.to_json() for result in results]}
            write_atomically(output, json.dumps(report, indent=2) + "\n")
    finally:  # finished rows are shown even when a later one fails
        if results:
            bandwidth = median(rate for result in results for rate in result.read_gb_per_s)
            print(markdown_table(results))
            print(f"\n{header['processor']}, {threads} threads, reading {bandwidth:.1f} GB/s.")
            print(f"Medians and ranges of {options.repeats} turns.")
            rivals = [side for result in results for side in (result.llama_cpp, result.openvino)]
            print(*dict.fromkeys(side.description for side in rivals if side), sep="\n")
            log(f"saved {output}")


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, Path(scratch))
    except (XrunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, XrunError) else UsageError.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
