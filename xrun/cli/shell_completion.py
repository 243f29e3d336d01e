"""`xrun completion`: Tab completes commands and options in the user's shell."""

from typing import Annotated, Any

from typer import Argument, Exit
from typer.completion import completion_init, get_completion_script, shell_complete  # type: ignore[attr-defined]

from xrun.cli.options import completions
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError

# The script sets this when it calls xrun back for the candidates.
VARIABLE = "_XRUN_COMPLETE"


def completion(
    shell: Annotated[
        str, Argument(metavar="SHELL", help="bash, zsh or fish.", **completions("bash zsh fish"))
    ],
) -> None:
    """Print a shell's completion script.

    In ~/.bashrc: eval "$(xrun completion bash)"
    """
    if shell.lower() not in ("bash", "zsh", "fish"):
        raise UsageError(f"There is no completion for {shell}. Name bash, zsh or fish.")
    script = get_completion_script(prog_name="xrun", complete_var=VARIABLE, shell=shell.lower())
    Terminal().write(script + "\n")


def complete(group: Any, instruction: str) -> None:
    completion_init()
    raise Exit(shell_complete(group, {}, "xrun", VARIABLE, instruction))
