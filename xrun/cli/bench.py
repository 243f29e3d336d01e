"""`xrun bench`: throughput and latency."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from xrun.bench.saving import ResultFile, default_filename
from xrun.bench.workload import BenchOptions
from xrun.cli.defaults import Origins
from xrun.cli.loading import report_adjustments
from xrun.cli.terminal import Terminal
from xrun.errors import IncompleteError, RunError
from xrun.fields import declared
from xrun.io.signals import unwinding_on_kill
from xrun.options import EngineOptions

if TYPE_CHECKING:
    from xrun.bench.base import BaseBenchmark
    from xrun.bench.remote import RemoteBenchmark

_FOR_SERVERS_TOO = ("model", "max_num_seqs", "enable_prefix_caching")


def bench(
    origins: Origins,
    settings: BenchOptions,
    options: EngineOptions,
    terminal: Terminal,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    save_result: Annotated[bool, Option("--save-result", help="Save the result as JSON.")] = False,
    save_detailed: Annotated[
        bool, Option("--save-detailed", help="Save each request's times and text too.")
    ] = False,
    append_result: Annotated[
        bool, Option("--append-result", help="Add the result to the file as one more line.")
    ] = False,
    result_filename: Annotated[
        Path | None, Option(metavar="FILE", help="The file to save to.")
    ] = None,
    result_dir: Annotated[Path | None, Option(metavar="DIR", help="The folder to save in.")] = None,
) -> None:
    """Measure throughput and latency.

    xrun bench --dataset sharegpt
    xrun bench --dataset random --input-len 256 --output-len 64 -q int4
    xrun bench --base-url http://127.0.0.1:8000
    """
    remote, file = None, None
    if settings.base_url is None:
        _note_ignored(origins, BenchOptions, ["api_key", "tokenizer"], "without", terminal)
    else:
        unused = [name for name in declared(EngineOptions) if name not in _FOR_SERVERS_TOO]
        _note_ignored(origins, EngineOptions, unused, "with", terminal)
        remote = _open_remote(settings, options, "model" in origins.typed, terminal)
    if save_result or save_detailed or append_result or result_filename or result_dir:
        model = remote.model if remote else options.model
        default = default_filename(model, settings.request_rate, append_result)
        file = ResultFile((result_dir or Path()) / (result_filename or default), append_result)
        file.check()
    benchmark = remote or _open_local(settings, options, terminal)
    with unwinding_on_kill():
        try:
            benchmark.measure()
        except BaseException as error:
            if benchmark.run.completed:
                status = "failed" if isinstance(error, Exception) else "interrupted"
                _report(benchmark.result(status, save_detailed), file, as_json, terminal)
            raise
    _report(benchmark.result("finished", save_detailed), file, as_json, terminal)
    if errors := [trace.error for trace in benchmark.run.traces if trace.error]:
        kind = IncompleteError if benchmark.run.completed else RunError
        raise kind(f"{len(errors)} of {len(benchmark.run.traces)} requests failed. {errors[0]}")


def _open_local(
    settings: BenchOptions, options: EngineOptions, terminal: Terminal
) -> "BaseBenchmark":
    from xrun.bench.benchmark import Benchmark

    benchmark = Benchmark(settings, options, terminal.progress, terminal.note, terminal.warn)
    terminal.note(benchmark.llm.plan.describe())
    report_adjustments(benchmark.llm.plan, terminal)
    return benchmark


def _open_remote(
    settings: BenchOptions, options: EngineOptions, is_named: bool, terminal: Terminal
) -> "RemoteBenchmark":
    from xrun.bench.client import BenchClient
    from xrun.bench.remote import RemoteBenchmark

    benchmark = RemoteBenchmark(
        settings,
        BenchClient(settings.base_url or "", settings.api_key),
        terminal.progress,
        terminal.note,
        terminal.warn,
        model=options.model if is_named else None,
        slots=options.max_num_seqs,
        reuse=bool(options.enable_prefix_caching),
    )
    terminal.note(benchmark.describe())
    return benchmark


def _note_ignored(
    origins: Origins, kind: type, names: list[str], relation: str, terminal: Terminal
) -> None:
    if flags := [declared(kind)[name].flag for name in names if name in origins.typed]:
        terminal.note(f"Ignoring {', '.join(flags)}: no effect {relation} --base-url.")


def _report(
    result: dict[str, Any], file: ResultFile | None, as_json: bool, terminal: Terminal
) -> None:
    """Saves and prints, each even if the other fails."""
    from xrun.bench.metrics import table

    try:
        if file is not None:
            file.save(result)
            terminal.note(f"Saved {file.path}")
    finally:
        terminal.write_result(result, table(result), as_json)
