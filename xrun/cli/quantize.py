"""`xrun quantize`: write a quantized checkpoint with auto-round."""

from pathlib import Path
from typing import Annotated

from typer import Option

from xrun.cli.options import with_terminal
from xrun.cli.signals import kill_as_interrupt
from xrun.cli.terminal import Terminal
from xrun.quantize.recipe import BATCH_SIZE, ITERATIONS, SAMPLES, SEQUENCE_LENGTH, Recipe


@with_terminal
def quantize(
    terminal: Terminal,
    model: Annotated[
        str, Option("--model", "-m", envvar="XRUN_MODEL", help="A folder or a hub id.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder to create.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")] = None,
    bits: Annotated[int, Option(help="4 or 8.")] = Recipe.bits,
    group_size: Annotated[
        int, Option(help="Weights that share a scale: a multiple of 32, or -1 for a whole row.")
    ] = Recipe.group_size,
    symmetric: Annotated[
        bool, Option("--symmetric/--asymmetric", help="Asymmetric groups store a zero point.")
    ] = Recipe.symmetric,
    text: Annotated[
        Path | None, Option(help="A text file to calibrate on. Default: round to nearest.")
    ] = None,
    iterations: Annotated[
        int | None,
        Option("--iterations", "--iters", help=f"Tuning steps a layer. Default: {ITERATIONS}."),
    ] = None,
    samples: Annotated[
        int | None,
        Option("--samples", "--nsamples", help=f"Pieces of the text. Default: up to {SAMPLES}."),
    ] = None,
    sequence_length: Annotated[
        int | None,
        Option(
            "--sequence-length", "--seqlen", help=f"Tokens a sample. Default: {SEQUENCE_LENGTH}."
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(help=f"Samples a tuning step. Default: {BATCH_SIZE}.")
    ] = None,
    seed: Annotated[int, Option(help="Chooses the samples and their order.")] = Recipe.seed,
    device: Annotated[str, Option(help="auto, cpu, xpu or xpu:N.")] = Recipe.device,
) -> None:
    """Write a quantized checkpoint with auto-round."""
    recipe = Recipe(
        bits=bits,
        group_size=group_size,
        symmetric=symmetric,
        text=text,
        iterations=iterations,
        samples=samples,
        sequence_length=sequence_length,
        batch_size=batch_size,
        seed=seed,
        device=device.lower(),
    )

    from xrun.quantize import export

    output = output.expanduser()
    log = terminal.show if terminal.debug else lambda line: None
    with kill_as_interrupt():
        export.quantize(model, output, recipe, revision, terminal.progress, terminal.note, log)
    size = sum(path.stat().st_size for path in output.glob("*.safetensors"))
    terminal.note(f"Wrote {output} ({size / 2**20:,.1f} MiB of weights).")
