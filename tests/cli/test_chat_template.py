"""--chat-template replaces the model's template, wherever a model is opened."""

import json

import pytest

from tests.serve.test_pooled import folder  # noqa: F401
from tests.support.tiny import CHAT_TEMPLATE
from xrun.api import LLM, load
from xrun.batch.results import model_digest
from xrun.options import EngineOptions

MENDED = "Mended: {% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "mended.jinja").write_text(MENDED)
    return path


def prompt_tokens(xrun, *words, **more):
    code, out, err = xrun("chat", "Hi", "--no-stdin", "--json", "--max-tokens", 1, *words, **more)
    assert code == 0, err
    return json.loads(out)["usage"]["prompt_tokens"]


@pytest.mark.parametrize("form", [MENDED, [{"name": "default", "template": MENDED}], None])
def test_python_takes_jinja_or_a_tokenizers_settings(tiny, file, form):
    if form:
        (file := file.with_suffix(".json")).write_text(json.dumps({"chat_template": form}))
    llm = load(tiny("llama"), backend="torch", chat_template=file)
    assert llm.tokenizer.spell(llm.encode("Hi")) == "Mended: Hi"


def test_a_preset_names_a_file_beside_the_config(xrun, tiny, expect, file, monkeypatch):
    config = file.with_name("config.toml")
    config.write_text(f'[presets.p]\nmodel = "{tiny("llama")}"\nchat-template = "{file.name}"\n')
    monkeypatch.setenv("XRUN_CONFIG", str(config))
    assert prompt_tokens(xrun, model="p") == len(expect("Mended: Hi", raw=True).prompt)
    assert prompt_tokens(xrun, "--chat-template", "", model="p") == len(expect("Hi").prompt)


def test_a_batchs_digest_follows_the_text(tiny, file):
    def digest(**more):
        return model_digest(LLM(EngineOptions(model=tiny("llama"), backend="torch", **more)))

    assert digest(chat_template=file) != digest()
    file.write_text(CHAT_TEMPLATE)
    assert digest(chat_template=file) == digest()


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("absent.jinja", None, "cannot be read"),
        ("empty.jinja", "", "holds no Jinja"),
        ("go.tmpl", "\n{{ range .Messages }}{{ .Content }}{{ end }}", "not valid Jinja at line 2"),
        ("config.json", "{}", 'is not JSON with a "chat_template"'),
    ],
)
def test_a_bad_file_is_named(xrun, tmp_path, name, text, problem):
    if text is not None:
        (tmp_path / name).write_text(text)
    code, _, err = xrun("chat", "Hi", "--no-stdin", "--chat-template", tmp_path / name)
    assert (code, name in err, problem in err) == (2, True, True), err


@pytest.mark.full
def test_a_kept_model_follows_the_file(folder, xrun, expect, file):  # noqa: F811
    words = "--keep-alive", "1m", "--chat-template", file
    assert prompt_tokens(xrun, *words) == len(expect("Mended: Hi", raw=True).prompt)
    file.write_text(CHAT_TEMPLATE)
    assert prompt_tokens(xrun, *words) == len(expect("Hi").prompt)
