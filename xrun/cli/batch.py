"""`xrun batch`: many prompts or files with one load, resumable."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Annotated

from typer import Argument, Option

from xrun.batch.digests import model_digest, settings_digest, weights_digest
from xrun.batch.output import OutputFile, inspect_output, refuse_input_as_output
from xrun.batch.results import Job, Result, result_line
from xrun.batch.resume import ResumeState
from xrun.batch.rows import EXAMPLE, Row, RowShard, refusing_duplicates
from xrun.batch.runner import BatchRunner
from xrun.batch.source import FileSource, JsonSource, unreadable
from xrun.batch.survey import survey
from xrun.cli.batch_report import BatchReport
from xrun.cli.loading import open_to_generate
from xrun.cli.options import (
    parse_text,
    with_engine_options,
    with_generation_options,
    with_terminal,
)
from xrun.cli.stdin import read_pipe, stdin_is_terminal
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.images.parts import embed
from xrun.images.source import is_image
from xrun.options import EngineOptions
from xrun.settings import Settings

Source = JsonSource | FileSource


@with_terminal
@with_engine_options
@with_generation_options
def batch(
    options: EngineOptions,
    settings: Settings,
    terminal: Terminal,
    files: Annotated[
        list[str] | None,
        Argument(metavar="[FILE]...", help="Texts or images to ask --prompt about."),
    ] = None,
    input_name: Annotated[
        str | None,
        Option(
            "--input-file", "-i", metavar="FILE", help="JSON Lines or a JSON list; - is a pipe."
        ),
    ] = None,
    output_name: Annotated[
        str,
        Option("--output-file", "-o", metavar="FILE", help="JSON Lines; - is standard output."),
    ] = "-",
    prompt: Annotated[
        str | None, Option(parser=parse_text, metavar="TEXT", help="What to ask of each FILE.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Skip the rows that -o holds.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing -o.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the rows, without weights or output.")
    ] = False,
    shard: Annotated[
        str, Option(metavar="I/N", help="Take every Nth row, from row I. 0/N is N/N.")
    ] = "1/1",
) -> None:
    """Answer many prompts or files with one load."""
    part = RowShard.parse(shard)
    if resume and overwrite:
        raise UsageError("--resume keeps the output and --overwrite replaces it. Pass one.")
    if resume and output_name == "-":
        raise UsageError("--resume needs the file to continue. Name it with -o.")
    images = [embed(source, settings.fetch_images) for source in settings.images or ()]
    settings = replace(settings, images=images)
    with ExitStack() as stack:
        if prompt is None:
            source: Source = _json_source(input_name, files or [], terminal, stack)
        elif input_name is not None or not files:
            raise UsageError('--prompt takes files and no -i: xrun batch --prompt "Sum up" *.md')
        else:
            source = FileSource(files, prompt, settings.raw, lambda: read_pipe(terminal))
        path = None if output_name == "-" else Path(output_name)
        _refuse_overlap(path, source)
        earlier, output = ResumeState(), None
        if path and dry_run:
            earlier = inspect_output(path, resume, overwrite=True)
        elif path:
            output = stack.enter_context(closing(OutputFile(path, resume, overwrite)))
            earlier = output.earlier
        if earlier.digests and isinstance(source, JsonSource):
            source.keep(stack)
        job = Job(settings=settings_digest(settings, prompt), shard=str(part))
        work = _find_work(source, part, earlier, job)
        if images or (work.count and work.with_images == work.count):
            options = replace(options, vision=True)  # A text-only model would fail every row.
        report = BatchReport(terminal, earlier, path)
        if dry_run:
            _check(work, options, settings, report)
        else:
            _run(work, options, settings, report, output)
    report.raise_if_failed()


@dataclass(frozen=True)
class _Work:
    source: Source
    rows: Iterator[Row]  # those still to do
    count: int | None  # of them; not known for a pipe
    with_images: int  # of them, as far as they have been seen
    job: Job


def _json_source(
    name: str | None, files: list[str], terminal: Terminal, stack: ExitStack
) -> JsonSource:
    if files:
        raise UsageError(
            f"Pass rows with -i {files[0]}, or say what to ask of each file with --prompt TEXT."
        )
    if name is None or name == "-":
        if sys.stdin is None or (name is None and stdin_is_terminal()):
            raise UsageError("There is no input. Pass -i IN.jsonl, or --prompt TEXT and files.")
        return JsonSource(sys.stdin.fileno(), "Standard input", terminal.warn)
    try:
        file = stack.enter_context(Path(name).open("rb"))  # noqa: SIM115
    except OSError as error:
        raise unreadable(name, error) from error
    return JsonSource(file.fileno(), name, terminal.warn)


def _refuse_overlap(path: Path | None, source: Source) -> None:
    if path and is_image(str(path)):  # A row or --image may name it.
        raise UsageError(f"The output {path} is an image, and may be an input. Choose another.")
    with suppress(OSError):  # It does not exist yet, or is no file.
        if path:
            refuse_input_as_output(path.stat(), source.statuses)
        elif sys.stdout is not None:
            refuse_input_as_output(os.fstat(sys.stdout.fileno()), source.statuses)


def _find_work(source: Source, shard: RowShard, earlier: ResumeState, job: Job) -> _Work:
    """Everything here comes before the model is opened, so bad input is refused at once."""
    earlier.check(job)
    count = with_images = None
    if source.repeatable:
        found = survey(source.rows(), shard, earlier)
        earlier.check(job := replace(job, input=found.digest))
        count, with_images = found.remaining, found.with_images
    rows = refusing_duplicates(source.rows())
    start = []
    for row in rows:
        start.append(row)
        if row.value or not row.problem or source.repeatable:
            break
    if not start:
        raise UsageError(f"{source.name} has no rows. Write one on each line, like {EXAMPLE}.")
    remaining = (
        row
        for row in itertools.chain(start, rows)
        if shard.has(row) and row.number not in earlier.digests
    )
    if with_images is None:
        with_images = sum(row.has_images for row in start)
    return _Work(source, remaining, count, with_images, job)


def _check(work: _Work, options: EngineOptions, settings: Settings, report: BatchReport) -> None:
    llm = open_to_generate(options, settings, report.terminal, images=work.with_images > 0)
    report.earlier.check(Job(model=model_digest(llm)))
    report.most_shown = sys.maxsize
    with report.counting("Checking", work.count):
        tokens = BatchRunner(llm, settings, report.count, report.warn).check(work.rows)
    report.checked(tokens)


def _run(
    work: _Work,
    options: EngineOptions,
    settings: Settings,
    report: BatchReport,
    output: OutputFile | None,
) -> None:
    llm = open_to_generate(options, settings, report.terminal, images=work.with_images > 0)
    report.earlier.check(job := replace(work.job, model=model_digest(llm)))
    llm.checkpoint.fetch_weights(report.terminal.progress)
    report.earlier.check(job := replace(job, weights=weights_digest(llm)))
    write: Callable[[str], None] = output.write if output else report.write

    def deliver(result: Result) -> None:
        write(result_line(result, options.model, job))
        report.count(result)

    runner = BatchRunner(llm, settings, deliver, report.warn)
    report.resuming(work.count)
    if work.count != 0:
        llm.load_weights()
    started = perf_counter()
    try:
        with report.counting("Answering", work.count):
            runner.run(work.rows, piped=not work.source.repeatable)
    except BaseException:
        if output:
            report.stopped()
        raise
    if output:
        output.finish()
    report.finished(perf_counter() - started)
