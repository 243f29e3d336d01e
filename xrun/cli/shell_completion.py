"""`xrun completion`: Tab completes commands and options in the user's shell."""

from typing import Annotated, Any, Literal

from typer import Argument, Exit
from typer.completion import completion_init, get_completion_script, shell_complete  # type: ignore[attr-defined]

from xrun.cli.terminal import Terminal

# The shell's completion script sets this environment variable when it runs xrun for candidates.
VARIABLE = "_XRUN_COMPLETE"


def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish"],
        Argument(metavar="SHELL", case_sensitive=False, help="bash, zsh or fish."),
    ],
) -> None:
    """Print a shell's completion script.

    xrun completion bash >> ~/.bashrc
    """
    script = get_completion_script(prog_name="xrun", complete_var=VARIABLE, shell=shell)
    Terminal().write(script + "\n")


def complete(group: Any, instruction: str) -> None:
    completion_init()
    raise Exit(shell_complete(group, {}, "xrun", VARIABLE, instruction))
