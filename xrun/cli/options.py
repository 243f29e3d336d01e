"""The options that commands share, each declared once.

A group of options mirrors a class. Each argument of the class has one entry in the group's table,
and takes its default from the class. The command receives one instance of the class.
"""

import functools
import glob
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from xrun.cli.spelling import Arguments
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.io.json_input import read_json_file
from xrun.io.text import decode_text
from xrun.options import EngineOptions
from xrun.settings import Settings

Command = Callable[..., None]

# A size, a version or a family after the slash, as in owner/Name-7B.
_MODEL_NAME = re.compile(
    r"/.*([-_]\d+(\.\d+)?[bm]\b|[a-z]-v?\d|-instruct|-chat|qwen|llama|mi[sx]tral|hunyuan|smollm)",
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
    has_weights = word and "\0" not in word and glob.glob(f"{glob.escape(folder)}/*.safetensors")  # noqa: PTH207
    is_path = re.fullmatch(r"[\w.~-]*(/[\w.-]*)+", word, re.ASCII)
    if has_weights or (is_path and (arguments.ignored or _MODEL_NAME.search(word))):
        raise UsageError(
            f"{word} looks like a model, so write --model {word}.\n"
            "If it is the prompt, name the model to ask with --model."
        )


def completions(words: str) -> dict[str, Any]:
    """An option's settings for Tab to complete these values."""
    return {
        "autocompletion": lambda incomplete: [x for x in words.split() if x.startswith(incomplete)]
    }


def _option(kind: object, *names: str, help: str, **details: Any) -> object:
    return Annotated[kind, Option(*names, help=help, **details)]


def tokens_option(help: str) -> Any:
    return Option(help=help, parser=parse_tokens, metavar="TOKENS")


def _tokens(help: str) -> object:
    return Annotated[int | None, tokens_option(help)]


def _json(*names: str, help: str) -> object:
    return _option(object, *names, help=help, parser=parse_object, metavar="JSON")


def _json_file(what: str, help: str) -> object:
    def read(path: str) -> object:
        content = read_json_file(Path(path), what)
        if content is None:  # It would pass for an option that was not given.
            raise BadParameter(f"{path} holds only null.")
        return content

    return _option(object, help=help, parser=read, metavar="FILE")


_ENGINE = {
    "model": _option(str, "--model", "-m", envvar="XRUN_MODEL", help="A folder or a hub id."),
    "revision": _option(str | None, help="A branch, tag or commit of a hub model."),
    "device": _option(str, help="auto, cpu, xpu, xpu:N or xpu:N,M.", **completions("auto cpu xpu")),
    "backend": _option(
        str, help="sycl, or torch where SYCL cannot run.", **completions("sycl torch")
    ),
    "dtype": _option(
        str,
        help="auto (the checkpoint's), bfloat16, float16 or float32.",
        **completions("auto bfloat16 float16 float32"),
    ),
    "quantization": _option(
        str,
        "--quantization",
        "-q",
        help="auto (the checkpoint's), or fp8, int8 or int4 at load.",
        **completions("auto fp8 int8 int4 auto_round gptq awq"),
    ),
    "group_size": _option(int | None, help="Weights that share a scale. Default: 128."),
    "kv_cache_dtype": _option(
        str, help="The type of the KV cache.", **completions("auto fp8 fp8_e4m3 fp8_e5m2")
    ),
    "max_model_len": _tokens("Context, as 4096 or 64K. Default: the model's, or what fits."),
    "max_num_seqs": _option(
        int | None,
        *("--max-num-seqs", "--batch-size", "--max-concurrency"),
        help="Slots in the batch. Default: 1 in chat, up to 16 elsewhere.",
    ),
    "max_num_batched_tokens": _tokens("Prompt tokens that one step reads."),
    "block_size": _option(int, help="Tokens in a page of the KV cache."),
    "gpu_memory_utilization": _option(float, help="The share of device memory to use."),
    "enable_prefix_caching": _option(
        bool | None, help="Reuse what earlier prompts had in common. Default: on, but not in bench."
    ),
    "mtp": _option(
        int | None, metavar="K", help="Drafts a step; 0 for none. Default: 3 with an MTP head."
    ),
    "speculative_config": _json(help="Drafting: method (mtp or ngram), num_speculative_tokens."),
    "tensor_parallel_size": _option(
        int | None, "--tensor-parallel-size", "-tp", help="Devices to split the model over."
    ),
    "enable_expert_parallel": _option(bool, help="Give each device whole experts."),
    "step_timeout": _option(
        float, metavar="SECONDS", help="End the run when a step stalls this long; 0 never does."
    ),
    "enforce_eager": _option(bool, help="Launch each kernel anew, with no recorded steps."),
    "vision": _option(bool, "--vision", help="Load the vision tower now, not at the first image."),
    "max_image_pixels": _option(
        int | None, metavar="N", help="Scale larger images down to this. Default: 4194304."
    ),
    "xdrope_layout": _option(
        str,
        help="HunyuanOCR's image positions: tencent or transformers.",
        **completions("transformers tencent"),
    ),
}

_GENERATION = {
    "system": _option(str | None, parser=parse_text, metavar="TEXT", help="The system message."),
    "max_tokens": _tokens("The longest answer. Default: until the context ends; 2048 in batch."),
    "temperature": _option(float | None, help="0 is greedy. Default: the checkpoint's."),
    "top_p": _option(float | None, help="Keep the likeliest tokens, up to this probability."),
    "top_k": _option(int | None, help="Keep this many of the likeliest tokens; 0 keeps all."),
    "min_p": _option(float | None, help="Drop tokens below this share of the top probability."),
    "presence_penalty": _option(float | None, help="Lower every token already generated."),
    "frequency_penalty": _option(
        float | None, help="Lower a token for each time it was generated."
    ),
    "repetition_penalty": _option(float | None, help="Above 1, lower every token seen so far."),
    "seed": _option(int | None, help="Make sampling repeatable."),
    "stop": _option(
        list[str] | None,
        parser=parse_text,
        metavar="TEXT",
        help="End the answer before this text. Repeatable.",
    ),
    "ignore_eos": _option(bool, "--ignore-eos", help="Go on past end-of-sequence tokens."),
    "logprobs": _option(
        int | None, metavar="N", help="Report log-probabilities, with the N likeliest tokens."
    ),
    "schema": _json_file("--schema", help="A JSON Schema that the answer must match."),
    "tools": _json_file("--tools", help="OpenAI's list of tools. xrun runs none of them."),
    "tool_choice": _option(
        str, help="auto, or none to offer no tools in this turn.", **completions("auto none")
    ),
    "tool_call_parser": _option(
        str | None,
        metavar="NAME",
        help="qwen3_coder, hermes or llama3_json. Default: the chat template's form.",
        **completions("qwen3_coder hermes llama3_json"),
    ),
    "images": _option(
        list[str] | None,
        "--image",
        metavar="FILE",
        help="A PNG, JPEG, WebP or TIFF to put before the prompt. Repeatable.",
    ),
    "fetch_images": _option(bool, "--fetch-images", help="Download images with http(s) URLs."),
    "raw": _option(bool, "--raw", help="Use no chat template, and read control tokens as such."),
    "think": _option(bool | None, help="Reason before answering. Default: the chat template's."),
    "reasoning_effort": _option(
        str | None, metavar="LEVEL", help="How long to reason, as the chat template names it."
    ),
    "chat_template_kwargs": _json(
        "--default-chat-template-kwargs", help="Variables for the chat template."
    ),
    "generation_config": _option(
        str,
        help="Sampling defaults: auto (the checkpoint's) or vllm (neutral).",
        **completions("auto vllm"),
    ),
    "override_generation_config": _json(help="Changes to the sampling defaults."),
}

_TERMINAL = {
    "quiet": _option(bool, "--quiet", help="Print only problems to standard error."),
    "debug": _option(bool, "--debug", help="Show tracebacks and the warnings of libraries."),
}


def _group(
    argument: str, build: Callable[..., object], table: Mapping[str, object]
) -> Callable[[Command], Command]:
    """A decorator that shows typer the table's options in place of the command's `argument`."""
    shared = [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=table[name])
        for name, parameter in inspect.signature(build).parameters.items()
    ]

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        own = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, parameter in signature.parameters.items()
            if name != argument
        ]

        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            built = build(**{name: values.pop(name) for name in table})
            command(**values, **{argument: built})

        vars(wrapper)["__signature__"] = signature.replace(parameters=own + shared)
        wrapper.__annotations__ = {each.name: each.annotation for each in own + shared}
        return wrapper

    return decorate


with_engine_options = _group("options", EngineOptions, _ENGINE)
with_generation_options = _group("settings", Settings, _GENERATION)
with_terminal = _group("terminal", Terminal, _TERMINAL)
