"""What would otherwise give wrong text and no error."""

import json
import shutil

import pytest

from tests.support.tiny import edit_config
from tests.support.tiny_configs import TURN_END
from xrun.cli.main import main
from xrun.engine.sequence import Sequence
from xrun.errors import ModelError


@pytest.fixture
def command(tiny, tmp_path, monkeypatch, capsys):
    """Runs up to where a model would be opened, which gives exit code 3."""

    def stop_there(*_):
        raise ModelError("Far enough.")

    (tmp_path / "wanted").symlink_to(tiny("llama"))
    (tmp_path / "notes").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xrun.cli.loading.open_llm", stop_there)
    return lambda *words: (main(words), capsys.readouterr().err)


@pytest.mark.parametrize(
    "line",
    [
        "chat ./wanted",
        "chat wanted",
        "chat OWNER/MODEL --port 8000",
        "chat --trust-remote-code /models/gone",
        "chat Qwen/Qwen3-Coder-30B-A3B-Instruct -tp 4",
        "chat tencent/HunyuanOCR",
        "chat someone/tuned_7b",
        "bench someone/Tuned-v2",
        "plan wanted",
    ],
)
def test_a_model_is_never_the_prompt(command, monkeypatch, line):
    monkeypatch.setenv("XRUN_MODEL", "another")
    code, err = command(*line.split())
    assert (code, "so write --model" in err) == (2, True)


@pytest.mark.parametrize(
    "words",
    [
        ["TCP/IP"],
        ["1/2"],
        ["IPv4/IPv6"],
        ["notes"],
        ["*"],
        ["What is Qwen/Qwen3-8B?", "--port", "8000"],
        ["Qwen/Qwen3-8B", "-m", "wanted"],
        ["a/b " * 9000],
    ],
)
def test_a_prompt_with_a_slash_stays_a_prompt(command, words):
    assert command("chat", "--no-stdin", *words)[0] == 3


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors", "notes.txt"])
def test_an_adapter_beside_the_weights_gets_one_warning(xrun, expect, tiny, tmp_path, file):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / file).write_text("{}")
    code, out, err = xrun("chat", "Hi", "--max-tokens", 8, "--json", "--quiet", model=folder)
    assert (code, json.loads(out)["token_ids"]) == (0, expect("Hi").tokens)
    assert err.count("LoRA adapter") == file.startswith("adapter")


def test_a_fine_tune_stops_where_its_template_closes_the_turn(xrun, tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "generation_config.json").unlink(missing_ok=True)
    edit_config(folder, eos_token_id=0)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<|endoftext|>"}))
    script, extend = iter([100, TURN_END, 101, 0]), Sequence.extend
    monkeypatch.setattr(Sequence, "extend", lambda self, _: extend(self, [next(script)]))
    _, out, _ = xrun("chat", "Hi", "--json", model=folder)
    assert json.loads(out)["token_ids"] == [100, TURN_END]
