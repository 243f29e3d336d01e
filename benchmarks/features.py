"""Times each feature beside the plain case: through Python, HTTP and the shell, small and large."""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import xrun
from benchmarks.common import exit_code_of, markdown_row, markdown_table, positive
from benchmarks.neighbours import TEMPLATE
from benchmarks.rows import DEFAULT_MODEL, EXPERTS_MODEL, SMALL_MODEL
from benchmarks.servers import xrun_server
from benchmarks.turns import ratio_with_range, seconds_of, take_turns
from xrun.client import Client
from xrun.errors import RunError
from xrun.models.families import open_model

Options = dict[str, Any]
Call = Callable[[], object]


class Size(NamedTuple):
    prompt_characters: int
    answer_tokens: int
    rows: int  # of a table
    model_to_quantize: str


FEATURES = ("schema", "tools", "logprobs", "prompt-logprobs", "drafts", "windows", "host-experts")
FEATURES += ("tables", "eval", "quantize")
INCOMPLETE = 5  # the exit code of an answer that ends before its schema does
SIZES = {"small": Size(150, 32, 4, SMALL_MODEL), "large": Size(3000, 128, 100, DEFAULT_MODEL)}
# No answer is long enough to close this list, so every side generates as many tokens.
ITEM = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
ITEMS = {"type": "array", "items": ITEM, "minItems": 200}
SCHEMA = {"type": "object", "properties": {"items": ITEMS}, "required": ["items"]}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA, "strict": True}}]
# A fast model, so that a feature's own cost shows.
ENGINE = {"model": SMALL_MODEL, "quantization": "int4", "group_size": 64, "max_model_len": 2048}


class Side(NamedTuple):
    engine: Options
    settings: Options


class Pair(NamedTuple):
    feature: str
    interface: str
    with_it: Call
    plain: Call


def request_features(scratch: Path) -> dict[str, tuple[Side, Side]]:
    """For each feature, a request with it and one without."""
    (template := scratch / "tools.jinja").write_text(TEMPLATE)
    engine = ENGINE | {"chat_template": str(template)}
    plain, experts = Side(engine, {}), ENGINE | {"model": EXPERTS_MODEL}
    return {
        "schema": (Side(engine, {"schema": SCHEMA}), plain),
        "tools": (
            Side(engine, {"tools": TOOLS, "tool_choice": "required"}),
            Side(
                engine,
                {
                    "tools": [
                        {"type": "function", "function": TOOLS[0]["function"] | {"strict": False}}
                    ]
                },
            ),
        ),
        "logprobs": (Side(engine, {"logprobs": 20}), plain),
        "prompt-logprobs": (Side(engine, {"prompt_logprobs": 5}), plain),
        "drafts": (Side(engine | {"draft": "ngram"}, {}), plain),
        "windows": (Side(engine | {"model": str(with_a_window(scratch))}, {}), plain),
        "host-experts": (Side(experts | {"n_cpu_moe": 24}, {}), Side(experts, {})),
    }


def with_a_window(scratch: Path) -> Path:
    """The small model's weights as a Mistral, whose layers attend to the last 256 tokens."""
    checkpoint, folder = open_model(SMALL_MODEL), scratch / "window"
    checkpoint.fetch_weights()
    shutil.copytree(checkpoint.folder, folder)
    window = {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": 256,
    }
    (folder / "config.json").write_text(json.dumps(checkpoint.config | window))
    return folder


def words(options: Options) -> Iterator[str]:
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


def shell(*arguments: object) -> None:
    command = [sys.executable, "-m", "xrun", str(arguments[0]), "--quiet", *map(str, arguments[1:])]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode not in (0, INCOMPLETE):
        raise RunError(f"xrun {arguments[0]} ended with {done.returncode}: {done.stderr}")


def post(url: str, prompt: str, settings: Options) -> None:
    body = settings | {"messages": [{"role": "user", "content": prompt}]}
    if "schema" in body:
        wanted = {"name": "items", "schema": body.pop("schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    Client(url).ask("/v1/chat/completions", body)


class Engines(ExitStack):
    """A loaded model and a server for each set of engine options that is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[str, tuple[xrun.LLM, str]] = {}

    def calls(self, side: Side, prompt: str, tokens: int) -> dict[str, Call]:
        key = json.dumps(side.engine)
        if key not in self._open:
            llm = xrun.load(**side.engine, enable_prefix_caching=False)
            self.callback(llm.unload_weights)
            server = xrun_server(*words(side.engine), "--no-enable-prefix-caching")
            self._open[key] = llm, self.enter_context(server).url
        llm, url = self._open[key]
        settings = side.settings | {"max_tokens": tokens, "temperature": 0}
        if not settings.keys() & {"schema", "tool_choice"}:
            settings["ignore_eos"] = True
        chat = "chat", "--server", url, "--json", *words(settings), "--", prompt
        return {
            "Python": partial(llm.generate, prompt, **settings),
            "HTTP": partial(post, url, prompt, settings),
            "shell": partial(shell, *chat),
        }


def command_pairs(scratch: Path, text: str, size: Size) -> Iterator[Pair]:
    """The features that only the shell has."""
    table, lines, book = scratch / "in.csv", scratch / "in.jsonl", scratch / "text.txt"
    cells = [text[80 * row : 80 * row + 80] for row in range(size.rows)]
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([cell] for cell in cells)])
    lines.write_text("".join(json.dumps({"prompt": f"Topic? {x}"}) + "\n" for x in cells))
    batch = partial(
        shell, "batch", *words(ENGINE), "--ignore-eos", "--overwrite", "-o", scratch / "out.jsonl"
    )
    as_table = "--template", "Topic? {text}", "--table", scratch / "out.csv"
    yield Pair(
        "tables",
        "shell",
        partial(batch, "-n", 8, "-i", table, *as_table),
        partial(batch, "-n", 8, "-i", lines),
    )

    # Beside the prefill of the same text, in as many pieces.
    book.write_text(text[: 4 * size.prompt_characters])
    starts = range(0, 4 * size.prompt_characters, 2000)
    pieces = scratch / "pieces.jsonl"
    pieces.write_text(
        "".join(json.dumps({"prompt": book.read_text()[x : x + 2000]}) + "\n" for x in starts)
    )
    scoring = {name: value for name, value in ENGINE.items() if name != "max_model_len"}
    yield Pair(
        "eval",
        "shell",
        partial(shell, "eval", *words(scoring), "--text", book),
        partial(batch, "-n", 1, "-i", pieces),
    )

    # Beside a call that loads the same model.
    def quantize() -> None:
        shutil.rmtree(scratch / "quantized", ignore_errors=True)
        shell(
            "quantize",
            "-m",
            size.model_to_quantize,
            "-o",
            scratch / "quantized",
            "--group-size",
            64,
        )

    yield Pair(
        "quantize",
        "shell",
        quantize,
        partial(shell, "chat", "-m", size.model_to_quantize, "-n", 1, "Hi"),
    )


def measure(options: argparse.Namespace, scratch: Path) -> None:
    sample = json.loads(files("xrun.bench").joinpath("builtin_sample.json").read_text())
    text = " ".join(turn["value"] for each in sample for turn in each["conversations"])
    text = options.text.read_text() if options.text else text
    print(markdown_table(["Feature", "Through", "Input", "Seconds", "Over the plain case"]))

    def report(pair: Pair, label: str) -> None:
        sides = {
            "with": partial(seconds_of, pair.with_it),
            "plain": partial(seconds_of, pair.plain),
        }
        times = take_turns(sides, options.repeats, warm_ups=label == "small")
        ratio = ratio_with_range(times["with"], times["plain"])
        print(
            markdown_row(
                [pair.feature, pair.interface, label, f"{median(times['with']):.2f}", ratio]
            ),
            flush=True,
        )

    with Engines() as engines:
        for feature, sides in request_features(scratch).items():
            for label, size in SIZES.items() if feature in options.features else ():
                prompt = f"List the subjects of this text.\n{text[: size.prompt_characters]}"
                ours, plain = (engines.calls(side, prompt, size.answer_tokens) for side in sides)
                for interface in ours:
                    report(Pair(feature, interface, ours[interface], plain[interface]), label)
    for label, size in SIZES.items():
        for pair in command_pairs(scratch, text, size):
            if pair.feature in options.features:
                report(pair, label)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=FEATURES)
    parser.add_argument("--repeats", type=positive, default=3, help="turns (default: 3)")
    parser.add_argument("--text", type=Path, help="16,000 characters or more, for the prompts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return exit_code_of(lambda: measure(options, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
