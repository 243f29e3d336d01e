"""vLLM's command line as users paste it, rewritten into the options that a command declares."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from xrun.errors import UsageError


@dataclass(frozen=True)
class Known:
    """How to read one option."""

    name: str
    takes_value: bool
    ignored: bool = False


@dataclass
class Arguments:
    options: list[str] = field(default_factory=list)  # "--name" or "--name=value"
    positional: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


# A command that declares an option of this table gets it as usual.
_IGNORED = (
    *(
        Known(name, takes_value=False, ignored=True)
        for name in (
            "--trust-remote-code",
            "--disable-sliding-window",
            "--disable-log-requests",
            "--enable-auto-tool-choice",  # Calls are read whenever there are tools.
        )
    ),
    *(
        Known(name, takes_value=True, ignored=True)
        for name in (
            "--mm-processor-cache-gb",
            "--host",
            "--port",
            "--api-key",
            "--served-model-name",
            "--reasoning-parser",  # Reasoning is always split, by the tokenizer's own tags.
            "--tool-call-parser",
            "--generation-config",
            "--override-generation-config",
            "--default-chat-template-kwargs",
        )
    ),
)
# As in argparse, "-5" and "- a list item" are no options.
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def respell(words: Iterable[str], parameters: Iterable[Any]) -> Arguments:
    """Resolve underscores, capitals and prefixes against a typer command's parameters."""
    table = {known.name: known for known in _IGNORED} | dict(_declared(parameters))
    arguments = Arguments()
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            arguments.positional += remaining
        elif match := _OPTION.fullmatch(word):
            known, value = _find(match[1], table), match[2]
            if known.takes_value and value is None:
                value = next(remaining, None)
            _add(arguments, known, value)
        else:
            arguments.positional.append(word)
    return arguments


def ignore_key_without_server(arguments: Arguments) -> None:
    """Then it is part of a pasted command line of vLLM's."""
    given = [each.partition("=")[0] for each in arguments.options]
    if "--api-key" in given and not ("--server" in given or os.environ.get("XRUN_SERVER")):
        arguments.ignored.append("--api-key")


def _declared(parameters: Iterable[Any]) -> Iterator[tuple[str, Known]]:
    for parameter in parameters:
        if parameter.param_type_name == "option":
            for names in (parameter.opts, parameter.secondary_opts):
                for name in names:
                    yield name, Known(max(names, key=len), takes_value=not parameter.is_flag)


def _find(written: str, table: Mapping[str, Known]) -> Known:
    name = written.lower().replace("_", "-")
    if name in table:
        return table[name]
    longer = sorted(other for other in table if name.startswith("--") and other.startswith(name))
    if len({table[other] for other in longer}) == 1:
        return table[longer[0]]
    if longer:
        raise UsageError(f"{written} could be {' or '.join(longer)}. Write more of it.")
    close = get_close_matches(name, table, n=1, cutoff=0.75)
    advice = f"Did you mean {close[0]}?" if close else "See --help, or put -- before a prompt."
    raise UsageError(f"There is no option {written}. {advice}")


def _add(arguments: Arguments, known: Known, value: str | None) -> None:
    if known.takes_value != (value is not None):
        raise UsageError(f"{known.name} {'needs a' if known.takes_value else 'takes no'} value.")
    if known.ignored:
        arguments.ignored.append(known.name)  # Without its value, which may be a secret.
    elif known.name == "--backend" and (value or "").lower() == "vllm":
        arguments.ignored.append("--backend vllm")
    else:
        arguments.options.append(known.name if value is None else f"{known.name}={value}")
