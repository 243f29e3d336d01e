"""Writes `files/`. Copy tests/release into a checkout of e52e45f, and run there:

python -m tests.release.record
"""

import dataclasses
import inspect
import json
import re
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import typer
from PIL import Image

import xrun
import xrun.api
import xrun.errors
import xrun.options
from tests.release.commands import JOB, LOAD, OUTPUTS, run, schema_of, write_tools
from tests.release.scripted import FILES, TOOLS, write_scripted
from xrun.cli.main import app
from xrun.cli.spelling import _IGNORED

CONSTANTS = ["DEFAULT_MODEL", "DEFAULT_IMAGE_PIXELS", "XDROPE_LAYOUTS"]


def save(name, value):
    """With each innermost list on one line."""
    text = json.dumps(value, indent=1)
    text = re.sub(r"\[\n[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    (FILES / f"{name}.json").write_text(text + "\n")


def options():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        declared = [x for x in command.params if x.param_type_name == "option"]
        flags = [word for x in declared if x.is_flag for word in x.opts + x.secondary_opts]
        valued = [word for x in declared if not x.is_flag for word in x.opts]
        found[name] = {
            "flags": flags,
            "with a value": valued,
            "ignored": {x.name: x.takes_value for x in _IGNORED if x.name not in flags + valued},
            "variables": {x.envvar: x.opts[0] for x in declared if x.envvar},
        }
    return found


def signature(function):
    """Name, kind, and the default if there is one: None for what JSON cannot hold."""
    found = []
    for each in inspect.signature(function).parameters.values():
        default = each.default if isinstance(each.default, int | float | str) else None
        found.append([each.name, each.kind.name, *[default] * (each.default is not each.empty)])
    return found


def members(instance):
    found = {name: getattr(instance, name) for name in dir(instance) if name[0] != "_"}
    return {name: signature(x) if inspect.ismethod(x) else None for name, x in found.items()}


def api(model):
    def defined(module):
        own = (x for x, y in vars(module).items() if getattr(y, "__module__", 0) == module.__name__)
        return [name for name in own if name[0] != "_"]

    llm = xrun.load(model, backend="torch", speculative_config={"method": "ngram"})
    stream = llm.stream("Hi")
    done = stream.wait()
    errors = {x: getattr(xrun.errors, x) for x in defined(xrun.errors)}
    return {
        "names": {
            "xrun": [*xrun.__all__, "__version__"],
            "xrun.api": [*defined(xrun.api), "Model", "Completion", "Stream", "Plan"],
            "xrun.options": defined(xrun.options) + CONSTANTS,
            "xrun.errors": list(errors),
        },
        "constants": {name: getattr(xrun.options, name) for name in CONSTANTS},
        "functions": {
            "xrun.load": signature(xrun.load),
            "xrun.make_plan": signature(xrun.make_plan),
            "xrun.LLM": signature(xrun.LLM),
            "xrun.Piece": signature(xrun.Piece),
            "xrun.Completion": signature(xrun.Completion),
            "xrun.errors.lack_of_memory": signature(xrun.errors.lack_of_memory),
            "xrun.errors.first_line": signature(xrun.errors.first_line),
        },
        "members": {
            "llm": members(llm),
            "llm.plan": members(llm.plan),
            "llm.plan.memory": members(llm.plan.memory),
            "llm.plan.speculation": members(llm.plan.speculation),
            "stream": members(stream),
            "stream.completion": members(done),
            "stream.completion.usage": members(done.usage),
            "stream.completion.timings": members(done.timings),
            "stream.completion.speculation": members(done.speculation),
        },
        "options": dataclasses.asdict(xrun.options.EngineOptions()),
        "settings": dataclasses.asdict(xrun.api.Settings()),
        "errors": {
            name: {
                "bases": [base.__name__ for base in kind.__mro__[1:]],
                "exit_code": getattr(kind, "exit_code", None),
            }
            for name, kind in errors.items()
            if inspect.isclass(kind)
        },
    }


def stored(model):
    Image.new("RGB", (24, 16), "navy").save("sky.png")
    chat, tools = "chat --json --no-stdin --session session.json", write_tools()
    run(f"{chat} --system 'Be brief.' --image sky.png 'What colour is 这个?'", model)
    run(f"{chat} {tools} 'Is it raining?'", model)
    shutil.copy("session.json", FILES)
    run(f"{chat} {tools} --tool-result 'Rain, 9 °C'", model)
    shutil.copy("session.json", FILES / "session_continued.json")
    messages = json.loads(Path("session.json").read_text())["messages"][:-1]
    save("session_prompt", xrun.load(model, backend="torch").encode(messages, tools=TOOLS))

    shutil.copy(FILES / "batch_input.jsonl", "in.jsonl")
    run(f"batch -i in.jsonl -o out.jsonl --max-num-seqs 1 {JOB}", model, code=5)
    lines = Path("out.jsonl").read_text().splitlines(keepends=True)
    (FILES / "batch_torn.jsonl").write_text("".join(lines[:3]) + lines[3][:200])

    for seed in (0, 1):
        saving = "--append-result --result-filename bench.jsonl"
        run(f"bench {LOAD} --json --seed {seed} {saving}", model)
    shutil.copy("bench.jsonl", FILES)


if __name__ == "__main__":
    save("options", options())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        model = write_scripted(Path("scripted"))  # Relative, since results hold the path.
        save("api", api(model))
        stored(model)
        save("keys", {name: schema_of(make(model)) for name, make in OUTPUTS.items()})
