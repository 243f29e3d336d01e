"""vLLM's command line as users paste it, rewritten into the options that a command declares."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from xrun.cli.recipes import IGNORED_FLAGS, IGNORED_VALUES, REFUSED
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
_PASTED = (
    *(Known(name, takes_value=False, ignored=True) for name in IGNORED_FLAGS.split()),
    *(Known(name, takes_value=True, ignored=True) for name in IGNORED_VALUES.split()),
    *(Known(name, bool(each.harmless), ignored=True) for name, each in REFUSED.items()),
)
# A prefix that meant one option must go on doing so when more are added, as --temp did before
# --template. So among several, one of these wins.
_FIRST_CLAIM = """
--against --also --api-key --append-result --asymmetric --backend --batch-size --bits --block-size
--card --dataset --dataset-name --dataset-path --debug --default-chat-template-kwargs --device
--disable-log-requests --disable-sliding-window --dry-run --dtype --enable-auto-tool-choice
--enable-expert-parallel --enable-prefix-caching --enforce-eager --fetch-images --frequency-penalty
--generation-config --gpu-memory-utilization --group-size --help --host --ignore-eos --image
--input-file --input-len --iterations --iters --json --kernels --kv-cache-dtype --logprobs
--markdown --max-concurrency --max-image-pixels --max-model-len --max-num-batched-tokens
--max-num-seqs --max-tokens --min-p --mm-processor-cache-gb --model --mtp --net-gain
--no-enable-expert-parallel --no-enable-prefix-caching --no-enforce-eager --no-markdown --no-stdin
--no-think --nsamples --num-prompts --output --output-file --output-len --override-generation-config
--overwrite --port --presence-penalty --profile --prompt --quantization --quiet --random-input-len
--random-output-len --raw --reasoning-effort --reasoning-parser --repetition-penalty --request-rate
--result-dir --result-filename --resume --revision --samples --save-detailed --save-result --schema
--seed --seqlen --sequence-length --served-model-name --session --shard --sharegpt-output-len
--speculative-config --step-timeout --stop --symmetric --system --temperature --tensor-parallel-size
--text --think --tool-call-parser --tool-choice --tool-result --tools --top-k --top-p
--trust-remote-code --tune --vision --window --xdrope-layout
"""
# What other programs mean by a letter.
_LETTERS = {"-t": "--temperature", "-c": "--max-model-len", "-p": "a prompt with no option"}
# As in argparse, "-5" and "- a list item" are no options.
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def respell(words: Iterable[str], parameters: Iterable[Any]) -> Arguments:
    """Resolve underscores, capitals and prefixes against a typer command's parameters."""
    table = {known.name: known for known in _PASTED} | dict(_declared(parameters))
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
        elif not (word.isdigit() and arguments.ignored[-1:] == ["--cudagraph-capture-sizes"]):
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
    for found in (longer, [other for other in longer if other in _FIRST_CLAIM.split()]):
        if len({table[other] for other in found}) == 1:
            return table[found[0]]
    if (whole := table.get(name.partition(".")[0])) and whole.ignored:
        return whole  # vLLM sets one key of a JSON option as --option.key.
    if longer:
        raise UsageError(f"{written} could be {' or '.join(longer)}. Write more of it.")
    close = get_close_matches(name, table, n=1, cutoff=0.75) if len(name) > 2 else []
    close = [_LETTERS[name]] if name in _LETTERS else close
    advice = f"Did you mean {close[0]}?" if close else "See --help, or put -- before a prompt."
    raise UsageError(f"There is no option {written}. {advice}")


def _add(arguments: Arguments, known: Known, value: str | None) -> None:
    if (refusal := REFUSED.get(known.name)) and value not in refusal.harmless:
        raise UsageError(f"{known.name} is not supported. {refusal.reason}")
    if known.takes_value != (value is not None):
        raise UsageError(f"{known.name} {'needs a' if known.takes_value else 'takes no'} value.")
    if known.ignored:
        arguments.ignored.append(known.name)  # Without its value, which may be a secret.
    elif known.name == "--backend" and (value or "").lower() == "vllm":
        arguments.ignored.append("--backend vllm")
    else:
        arguments.options.append(known.name if value is None else f"{known.name}={value}")
