"""`xrun quantize`: write a quantized checkpoint with auto-round."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Option

from xrun.cli.defaults import model_of
from xrun.cli.terminal import Terminal
from xrun.io.signals import handling_kill
from xrun.quantize.recipe import Recipe


def quantize(
    recipe: Recipe,
    terminal: Terminal,
    model: Annotated[
        str,
        Option(
            "--model",
            "-m",
            metavar="MODEL",
            envvar="XRUN_MODEL",
            help="A folder or a hub id.",
            rich_help_panel="Model",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to create.")],
    revision: Annotated[
        str | None, Option(metavar="NAME", help="A branch, tag or commit of a hub model.")
    ] = None,
) -> None:
    """Write a quantized checkpoint with auto-round.

    xrun quantize -m HuggingFaceTB/SmolLM2-135M-Instruct -o smol-int4 --group-size 64
    """
    from xrun.quantize import export

    model, output = model_of(model), output.expanduser()
    log = terminal.show if terminal.debug else lambda line: None
    with handling_kill(signal.default_int_handler):  # SIGTERM must clean up as Ctrl-C does.
        export.quantize(model, output, recipe, revision, terminal.progress, terminal.note, log)
    size = sum(path.stat().st_size for path in output.glob("*.safetensors"))
    terminal.note(f"Wrote {output} ({size / 2**20:,.1f} MiB of weights).")
