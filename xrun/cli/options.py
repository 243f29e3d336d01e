"""Turns declared settings into options. A command receives each group as one instance."""

import functools
import glob
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import Context, Option

from xrun.cli.defaults import COMMAND_LINE, SAVED_KINDS, Chosen, Origins, read_saved
from xrun.cli.spelling import Arguments
from xrun.cli.values import PARSERS, parse_tokens
from xrun.errors import UsageError, XrunError
from xrun.fields import Setting, declared

Command = Callable[..., None]
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_METAVARS = {int: "N", float: "X", str: "NAME", Path: "PATH"}

# A size, a version or a family after the slash, as in owner/Name-7B.
_MODEL_NAME = re.compile(
    r"/.*([-_]\d+(\.\d+)?[bm]\b|[a-z]-v?\d|-instruct|-chat|[-.]gguf\b|:i?q\d_"
    r"|qwen|llama|mi[sx]tral|hunyuan|smollm)",
    re.IGNORECASE,
)


def refuse_model_as_argument(arguments: Arguments) -> None:
    """`vllm serve` takes the model where chat takes a prompt, which may be "TCP/IP" or "1/2"."""
    if not arguments.positional or any(x.startswith("--model=") for x in arguments.options):
        return
    word = arguments.positional[0]
    folder = os.path.expanduser(word)  # noqa: PTH111  Path's methods raise on a long prompt.
    patterns = (f"{glob.escape(folder)}/*.{suffix}" for suffix in ("safetensors", "gguf"))
    has_weights = word and "\0" not in word and any(map(glob.glob, patterns))
    is_gguf = word.lower().endswith(".gguf") and os.path.isfile(folder)  # noqa: PTH113
    is_path = re.fullmatch(r"[\w.~-]*(/[\w.-]*)+(:[\w.-]+)?", word, re.ASCII)
    if has_weights or is_gguf or (is_path and (arguments.ignored or _MODEL_NAME.search(word))):
        raise UsageError(
            f"{word} looks like a model, so write --model {word}.\n"
            "If it is the prompt, name the model to ask with --model."
        )


def take_model_from_argument(arguments: Arguments) -> None:
    """As `vllm serve` does."""
    if len(arguments.positional) == 1:
        (name,) = arguments.positional
        named = {x.partition("=")[2] for x in arguments.options if x.startswith("--model=")}
        if other := named - {name}:
            raise UsageError(f"Both {name} and --model {other.pop()} name the model. Drop one.")
        arguments.options.append(f"--model={name}")


def completions(words: str) -> dict[str, Any]:
    """An option's settings for Tab to complete these values."""
    return {
        "autocompletion": lambda incomplete: [x for x in words.split() if x.startswith(incomplete)]
    }


def tokens_option(help: str) -> Any:
    return Option(help=help, parser=parse_tokens, metavar="TOKENS")


def _parameter(setting: Setting, heading: str | None) -> inspect.Parameter:
    kind: Any = setting.type
    if setting.metavar in ("JSON", "FILE|JSON"):
        kind = object
    elif setting.metavar == "CHOICE":  # Only Python and requests give an object.
        kind = str
    elif get_origin(setting.kinds[-1]) is Sequence:
        kind = (list[int] if setting.kinds == [Sequence[int]] else list[str]) | None
    values = "auto cpu xpu" if setting.name == "device" else " ".join(setting.choices)
    metavar = setting.metavar or _METAVARS.get(setting.kinds[0])
    option = Option(
        *setting.flags.split(),
        help=setting.help + f" One of {', '.join(setting.choices)}." * bool(setting.choices),
        metavar=metavar,
        rich_help_panel=heading,
        parser=PARSERS.get(metavar),
        envvar=setting.envvar,
        **(completions(values) if values else {}),
    )
    return inspect.Parameter(
        setting.name, _KEYWORD, default=setting.default, annotation=Annotated[kind, option]
    )


def _parameters(kind: type, names: Iterable[str]) -> Iterator[inspect.Parameter]:
    heading = None
    for name, setting in declared(kind).items():
        heading = setting.heading or heading
        if name in names:
            yield _parameter(setting, heading)


def with_groups(command: Command) -> Command:
    """Shows typer the settings of each parameter that is a dataclass, in that parameter's place.

    `Annotated[kind, name, ...]` offers only those of its settings. Saved defaults apply to the
    settings of `SAVED_KINDS`, and a parameter `origins` learns which did.
    """
    signature = inspect.signature(command, eval_str=True)
    own, shared, groups = [], list[inspect.Parameter](), {}
    for name, parameter in signature.parameters.items():
        kind, *only = get_args(parameter.annotation) or [parameter.annotation]
        if hasattr(kind, "__dataclass_fields__"):
            groups[name] = kind, only or list(declared(kind))
            shared += _parameters(*groups[name])
        elif kind is not Origins:
            own.append(parameter.replace(kind=_KEYWORD))
    own.append(inspect.Parameter("context", _KEYWORD, annotation=Context))
    settings = {x: declared(kind)[x] for kind, names in groups.values() for x in names}
    # A benchmark's --seed is not an answer's.
    savable = {x for kind, names in groups.values() for x in names if _is_savable(kind, x)}

    @functools.wraps(command)
    def wrapper(context: Context, **values: Any) -> None:
        given = dict(_given(context, values, settings))
        if savable:
            # quantize has a --model of its own, which may name a preset too.
            model = {} if "model" in settings else {"model": Chosen(values.get("model"), "")}
            saved = read_saved().resolve(given | model)
            given |= {x: saved[x] for x in saved.keys() & savable}
        values |= {name: each.value for name, each in given.items()}
        origins = Origins({name: each.origin for name, each in given.items()})
        if "origins" in signature.parameters:
            values["origins"] = origins
        with _naming_origins(origins, settings):
            for name, (kind, names) in groups.items():
                values[name] = kind(**{each: values.pop(each) for each in names})
            command(**values)

    vars(wrapper)["__signature__"] = signature.replace(parameters=own + shared)
    wrapper.__annotations__ = {each.name: each.annotation for each in own + shared}
    return wrapper


def _is_savable(kind: type, name: str) -> bool:
    return any(each.__name__ in SAVED_KINDS and name in declared(each) for each in kind.__mro__)


def _given(
    context: Context, values: Mapping[str, Any], settings: Mapping[str, Setting]
) -> Iterator[tuple[str, Chosen]]:
    for name, setting in settings.items():
        origins = {"COMMANDLINE": COMMAND_LINE, "ENVIRONMENT": f"${setting.envvar}"}
        if (source := context.get_parameter_source(name)) and source.name in origins:
            yield name, Chosen(values[name], origins[source.name])


@contextmanager
def _naming_origins(origins: Origins, settings: Mapping[str, Setting]) -> Iterator[None]:
    """An error about an option that the user did not type says where to find it."""
    try:
        yield
    except XrunError as error:
        words = set(re.findall(r"--[\w-]+", error.args[0]))
        for name, origin in origins.items():
            if (flag := settings[name].flag) in words and origin != COMMAND_LINE:
                error.args = (f"{error.args[0]}\n{flag} is set by {origin}.",)
        raise
