"""Turns declared settings into options. A command receives each group as one instance."""

import functools
import glob
import inspect
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import BadParameter, Option

from xrun.cli.spelling import Arguments
from xrun.errors import UsageError
from xrun.fields import Setting, declared
from xrun.io.json_input import read_json_file
from xrun.io.text import decode_text

Command = Callable[..., None]
_KEYWORD = inspect.Parameter.KEYWORD_ONLY

# A size, a version or a family after the slash, as in owner/Name-7B.
_MODEL_NAME = re.compile(
    r"/.*([-_]\d+(\.\d+)?[bm]\b|[a-z]-v?\d|-instruct|-chat|[-.]gguf\b|:i?q\d_"
    r"|qwen|llama|mi[sx]tral|hunyuan|smollm)",
    re.IGNORECASE,
)


def parse_tokens(value: str) -> int | None:
    """A count such as 4096, 64K or 1M. vLLM's `auto` and -1 leave it to the plan."""
    if value.lower() in ("auto", "-1"):
        return None
    match = re.fullmatch(r"(\d{1,12})|(\d{1,6}(?:\.\d+)?)([km])", value.strip().lower())
    if not match:
        raise BadParameter(f"{value!r} is not a number of tokens, such as 4096 or 64K.")
    if match[1]:
        return int(match[1])
    return int(float(match[2]) * (2**10 if match[3] == "k" else 2**20))


def parse_object(value: str) -> dict[str, Any]:
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"not JSON ({error}). Quote it like '{{\"key\": 1}}'.") from error
    if not isinstance(parsed, dict):
        raise BadParameter("it must be a JSON object, like '{\"key\": 1}'.")
    return parsed


def parse_text(value: str) -> str:
    """Decode an argument again if the locale could not."""
    if re.search("[\udc80-\udcff]", value):
        return decode_text(os.fsencode(value), "An argument")
    return value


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


def completions(words: str) -> dict[str, Any]:
    """An option's settings for Tab to complete these values."""
    return {
        "autocompletion": lambda incomplete: [x for x in words.split() if x.startswith(incomplete)]
    }


def tokens_option(help: str) -> Any:
    return Option(help=help, parser=parse_tokens, metavar="TOKENS")


def parse_file(path: str) -> object:
    if (content := read_json_file(Path(path), "The file")) is None:
        raise BadParameter(f"{path} holds only null.")  # It would pass for an absent option.
    return content


_PARSERS: dict[str | None, Callable[[str], object]] = {
    "TOKENS": parse_tokens,
    "TEXT": parse_text,
    "JSON": parse_object,
    "FILE.json": parse_file,
}


def parse_value(setting: Setting, text: str) -> Any:
    """As its option would. Text that cannot be read stays, for the setting's check to refuse."""
    with suppress(ValueError, BadParameter):
        return _PARSERS.get(setting.metavar, setting.kinds[0])(text)
    return text


def _parameter(setting: Setting) -> inspect.Parameter:
    kind: Any = setting.type
    if setting.metavar in ("JSON", "FILE.json"):
        kind = object
    elif setting.metavar == "CHOICE":  # Only Python and requests give an object.
        kind = str
    elif get_origin(setting.kinds[-1]) is Sequence:
        kind = (list[int] if setting.kinds == [Sequence[int]] else list[str]) | None
    values = "auto cpu xpu" if setting.name == "device" else " ".join(setting.choices)
    option = Option(
        *setting.flags.split(),
        help=setting.help + f" One of {', '.join(setting.choices)}." * bool(setting.choices),
        metavar=setting.metavar,
        parser=_PARSERS.get(setting.metavar),
        envvar=setting.envvar,
        **(completions(values) if values else {}),
    )
    return inspect.Parameter(
        setting.name, _KEYWORD, default=setting.default, annotation=Annotated[kind, option]
    )


def with_groups(command: Command) -> Command:
    """Shows typer the settings of each parameter that is a dataclass, in that parameter's place.

    `Annotated[kind, name, ...]` offers only those of its settings.
    """
    signature = inspect.signature(command, eval_str=True)
    own, shared, groups = [], list[inspect.Parameter](), {}
    for name, parameter in signature.parameters.items():
        kind, *only = get_args(parameter.annotation) or [parameter.annotation]
        if hasattr(kind, "__dataclass_fields__"):
            table = declared(kind)
            groups[name] = kind, only or table
            shared += (_parameter(table[each]) for each in only or table)
        else:
            own.append(parameter.replace(kind=_KEYWORD))

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, (kind, names) in groups.items():
            values[name] = kind(**{each: values.pop(each) for each in names})
        command(**values)

    vars(wrapper)["__signature__"] = signature.replace(parameters=own + shared)
    wrapper.__annotations__ = {each.name: each.annotation for each in own + shared}
    return wrapper
