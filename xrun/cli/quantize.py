"""`xrun quantize`: write a quantized checkpoint with auto-round."""

from pathlib import Path
from typing import Annotated

from typer import Option

from xrun.cli.options import with_group, with_terminal
from xrun.cli.signals import kill_as_interrupt
from xrun.cli.terminal import Terminal
from xrun.quantize.recipe import Recipe


@with_terminal
@with_group("recipe", Recipe)
def quantize(
    recipe: Recipe,
    terminal: Terminal,
    model: Annotated[
        str, Option("--model", "-m", envvar="XRUN_MODEL", help="A folder or a hub id.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder to create.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")] = None,
) -> None:
    """Write a quantized checkpoint with auto-round."""
    from xrun.quantize import export

    output = output.expanduser()
    log = terminal.show if terminal.debug else lambda line: None
    with kill_as_interrupt():
        export.quantize(model, output, recipe, revision, terminal.progress, terminal.note, log)
    size = sum(path.stat().st_size for path in output.glob("*.safetensors"))
    terminal.note(f"Wrote {output} ({size / 2**20:,.1f} MiB of weights).")
