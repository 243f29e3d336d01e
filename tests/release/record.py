"""Records what a release stores, prints and documents, by running that release's own code.

    python -m tests.release.record CHECKOUT NAME

Its stored files go to files/NAME/. Its JSON keys and examples replace the last release's.
"""

import importlib
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import chdir
from itertools import takewhile
from pathlib import Path

from PIL import Image

from tests.release.scripted import FILES, TOOLS, write_scripted


def use_xrun_of(checkout):
    """Only `xrun` comes from the checkout. Its `tests` package must not hide this one."""
    os.environ.update(PYTHONPATH=str(checkout), XRUN_CONFIG=os.devnull)
    sys.path.insert(0, str(checkout))
    package = importlib.import_module("xrun")
    sys.path.pop(0)
    assert Path(package.__file__).is_relative_to(checkout)


def save(path, value):
    """Write JSON with each innermost list on one line."""
    text = json.dumps(value, indent=1)
    text = re.sub(r"\[\n[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    path.write_text(text + "\n")


def examples(checkout):
    """Each `xrun` command in the docs' shell blocks, without its pipes and redirections."""
    for page in (checkout / "README.md", *sorted(checkout.glob("docs/*.md"))):
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            block = block.replace("\\\n", " ")
            for start in re.finditer(r"(?:^|\| ) *(?=xrun )", block, re.MULTILINE):
                lexer = shlex.shlex(block[start.end() :], posix=True, punctuation_chars="\n|<>;")
                lexer.whitespace, lexer.whitespace_split, lexer.commenters = " ", True, ""
                words = takewhile(lambda word: word[0] not in "\n|<>;#", lexer)
                yield shlex.join(" ".join(word.split()) for word in words)


def record_stored_files(model, folder):
    import xrun
    from tests.release.commands import JOB, LOAD, run, with_the_config_file, write_tools

    Image.new("RGB", (24, 16), "navy").save("sky.png")
    chat, tools = "chat --json --no-stdin --session session.json", write_tools()
    run(f"{chat} --system 'Be brief.' --image sky.png 'What colour is 这个?'", model)
    run(f"{chat} {tools} 'Is it raining?'", model)
    shutil.copy("session.json", folder)
    run(f"{chat} {tools} --tool-result 'Rain, 9 °C'", model)
    shutil.copy("session.json", folder / "session_continued.json")
    messages = json.loads(Path("session.json").read_text())["messages"][:-1]
    prompt = xrun.load(model, backend="torch").encode(messages, tools=TOOLS)
    save(folder / "session_prompt.json", prompt)

    shutil.copy(FILES / "batch_input.jsonl", "in.jsonl")
    run(f"batch -i in.jsonl -o out.jsonl --max-num-seqs 1 {JOB}", model, code=5)
    lines = Path("out.jsonl").read_text().splitlines(keepends=True)
    (folder / "batch_torn.jsonl").write_text("".join(lines[:3]) + lines[3][:200])

    for seed in (0, 1):
        saving = "--append-result --result-filename bench.jsonl"
        run(f"bench {LOAD} --json --seed {seed} {saving}", model)
    shutil.copy("bench.jsonl", folder)

    save(folder / "config_effect.json", with_the_config_file(model))


def main(checkout, name):
    use_xrun_of(checkout)
    from tests.release.commands import OUTPUTS, schema_of

    (FILES / name).mkdir(exist_ok=True)
    lines = dict.fromkeys(examples(checkout))
    (FILES / "examples.txt").write_text("".join(f"{line}\n" for line in lines))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        model = write_scripted(Path("scripted"))  # A relative path, since results hold it.
        record_stored_files(model, FILES / name)
        save(FILES / "keys.json", {key: schema_of(make(model)) for key, make in OUTPUTS.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
