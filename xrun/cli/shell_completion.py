"""`xrun completion`: Tab completes commands and options in the user's shell."""

from typing import Annotated, Any, Literal

from typer import Argument, Exit
from typer.completion import completion_init, get_completion_script, shell_complete  # type: ignore[attr-defined]

from xrun.cli.terminal import Terminal

# The script sets this when it calls xrun back for the candidates.
VARIABLE = "_XRUN_COMPLETE"


def completion(
    shell: Annotated[Literal["bash", "zsh", "fish"], Argument(case_sensitive=False)],
) -> None:
    """Print a shell's completion script.

    In ~/.bashrc: eval "$(xrun completion bash)"
    """
    script = get_completion_script(prog_name="xrun", complete_var=VARIABLE, shell=shell)
    Terminal().write(script + "\n")


def complete(group: Any, instruction: str) -> None:
    completion_init()
    raise Exit(shell_complete(group, {}, "xrun", VARIABLE, instruction))
