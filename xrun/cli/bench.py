"""`xrun bench`: throughput and latency."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from xrun.bench.saving import ResultFile, default_filename
from xrun.bench.workload import BenchOptions
from xrun.cli.loading import report_adjustments
from xrun.cli.options import completions, with_engine_options, with_terminal
from xrun.cli.signals import unwinding_on_kill
from xrun.cli.terminal import Terminal
from xrun.errors import IncompleteError, RunError
from xrun.options import EngineOptions


@with_terminal
@with_engine_options
def bench(
    options: EngineOptions,
    terminal: Terminal,
    dataset: Annotated[
        str,
        Option(
            "--dataset",
            "--dataset-name",
            help="sharegpt or random.",
            **completions("sharegpt random"),
        ),
    ] = "sharegpt",
    dataset_path: Annotated[
        Path | None, Option(help="A ShareGPT file. Default: the real one, from the hub.")
    ] = None,
    num_prompts: Annotated[
        int | None, Option(help="Requests to send. Default: 8 on a CPU, 200 on a GPU.")
    ] = None,
    input_len: Annotated[
        int | None,
        Option(
            "--input-len", "--random-input-len", help="Tokens in a random prompt. Default: 1024."
        ),
    ] = None,
    output_len: Annotated[
        int | None,
        Option(
            *("--output-len", "--random-output-len", "--sharegpt-output-len"),
            help="Tokens to generate. Default: as many as ShareGPT's reply, or 128.",
        ),
    ] = None,
    request_rate: Annotated[
        float, Option(help="Requests a second, with exponential gaps; inf sends all at once.")
    ] = math.inf,
    seed: Annotated[int, Option(help="Chooses the prompts and their arrival times.")] = 0,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Go on past end-of-sequence tokens.")
    ] = False,
    net_gain: Annotated[
        bool, Option("--net-gain", help="Run the same load again without drafts, and compare.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    profile: Annotated[
        bool, Option("--profile", help="Add the time and GB/s of each kernel.")
    ] = False,
    save_result: Annotated[bool, Option("--save-result", help="Save the result as JSON.")] = False,
    save_detailed: Annotated[
        bool, Option("--save-detailed", help="Save each request's times and text too.")
    ] = False,
    append_result: Annotated[
        bool, Option("--append-result", help="Add the result to the file as one more line.")
    ] = False,
    result_filename: Annotated[Path | None, Option(help="The file to save to.")] = None,
    result_dir: Annotated[Path | None, Option(help="The folder to save in.")] = None,
) -> None:
    """Measure throughput and latency."""
    settings = BenchOptions(
        dataset=dataset.lower(),
        dataset_path=dataset_path,
        num_prompts=num_prompts,
        input_len=input_len,
        output_len=output_len,
        request_rate=request_rate,
        seed=seed,
        ignore_eos=ignore_eos,
        net_gain=net_gain,
        profile=profile,
    )
    file = None
    if save_result or save_detailed or append_result or result_filename or result_dir:
        name = result_filename or default_filename(options.model, request_rate, append_result)
        file = ResultFile((result_dir or Path()) / name, append_result)
        file.check()

    from xrun.bench.benchmark import Benchmark

    benchmark = Benchmark(settings, options, terminal.progress, terminal.note, terminal.warn)
    terminal.note(benchmark.llm.plan.describe())
    report_adjustments(benchmark.llm.plan, terminal)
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
        if as_json:
            terminal.write_json(result)
        else:
            terminal.write(table(result))
