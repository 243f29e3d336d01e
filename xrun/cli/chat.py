"""`xrun chat`: one answer for a prompt or a pipe, otherwise a conversation."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from xrun.cli.answer import print_answer
from xrun.cli.conversation import Conversation
from xrun.cli.loading import open_llm
from xrun.cli.options import (
    parse_text,
    with_engine_options,
    with_generation_options,
    with_terminal,
)
from xrun.cli.stdin import read_pipe, stdin_is_terminal
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.options import EngineOptions
from xrun.text.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM


@with_terminal
@with_engine_options
@with_generation_options
def chat(
    options: EngineOptions,
    settings: Settings,
    terminal: Terminal,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="What to ask. It follows any piped text.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print one JSON object, with token ids and timings.")
    ] = False,
    no_stdin: Annotated[bool, Option("--no-stdin", help="Do not read a pipe.")] = False,
) -> None:
    """Answer a prompt or a pipe, or hold a conversation."""
    if options.max_num_seqs is None:
        options = replace(options, max_num_seqs=1)
    if prompt is None and stdin_is_terminal():
        if settings.raw:
            raise UsageError(
                "A conversation needs the chat template. Give --raw a prompt or a pipe."
            )
        Conversation(_open(options, settings, terminal), settings, terminal, as_json).run()
        return
    piped = "" if no_stdin else read_pipe(terminal)
    text = _join(piped, parse_text(prompt or ""), settings.raw)
    llm = _open(options, settings, terminal)
    print_answer(llm, llm.stream(text, **vars(settings)), terminal, as_json)


def _open(options: EngineOptions, settings: Settings, terminal: Terminal) -> "LLM":
    llm = open_llm(options, terminal)
    for option, variable, value in (
        ("--think" if settings.think else "--no-think", "enable_thinking", settings.think),
        ("--reasoning-effort", "reasoning_effort", settings.reasoning_effort),
    ):
        if value is not None and not llm.tokenizer.template_reads(variable):
            terminal.warn(f"{option} has no effect: this chat template does not read {variable}.")
    return llm


def _join(piped: str, prompt: str, raw: bool) -> str:
    # `echo hi | xrun chat` asks what `xrun chat hi` asks. In raw text the last newline matters.
    if prompt or not raw:
        piped = piped.rstrip("\n")
    text = "\n\n".join(part for part in (piped, prompt) if part)
    if not (text if raw else text.strip()):
        raise UsageError(
            'There is no prompt. Pass one, as in `xrun chat "Hello"`, or pipe in some text.'
        )
    return text
