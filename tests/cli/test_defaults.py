"""The command line wins, then a variable, then the config file."""

import json

import pytest

from xrun.cli.defaults import COMMAND_LINE, Chosen, read_saved
from xrun.cli.main import main
from xrun.errors import ModelError
from xrun.options import DEFAULT_MODEL, EngineOptions

CONFIG = '''\
system = """
dtype = is only text here
"""
dtype = "half"
max_model_len = "4K"
mtp = 2
port = 9000

[presets.coder]
model = "owner/coder"
max-model-len = 512
temperature = 0.5
enable-prefix-caching = false
'''
COMMON = {"dtype": "half", "max_model_len": 4096, "mtp": 2, "max_num_seqs": 1}
CODER = {"model": "owner/coder", "max_model_len": 512, "enable_prefix_caching": False}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv("XRUN_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (path := tmp_path / "xrun" / "config.toml").parent.mkdir()
    path.write_text(CONFIG)
    return path


@pytest.fixture
def opened(monkeypatch):
    """The options and settings with which a command would open its model."""
    seen = []

    def stop_there(options, settings, *_, **more):
        seen.append((options, settings))
        raise ModelError("Far enough.")

    def run(*words):
        assert main(words) == 3
        return seen.pop()

    monkeypatch.setattr("xrun.cli.chat.connection.open_to_generate", stop_there)
    monkeypatch.setattr("xrun.cli.serve.open_to_generate", stop_there)
    return run


@pytest.mark.parametrize(
    ("line", "variables", "expected"),
    [
        ("", {}, {"model": DEFAULT_MODEL}),
        ("-m coder", {}, CODER),
        ("-m ./coder", {}, {"model": "./coder"}),
        ("", {"MODEL": "coder"}, CODER),
        ("-m coder", {"MODEL": "a/b", "MAX_MODEL_LEN": "1K"}, CODER | {"max_model_len": 1024}),
        ("--max-model-len 99", {"MAX_MODEL_LEN": "1K"}, {"max_model_len": 99}),
        ("--max-model-len auto", {}, {"max_model_len": None}),
        ("-m coder", {"ENABLE_PREFIX_CACHING": "1"}, CODER | {"enable_prefix_caching": True}),
        ("", {"ENFORCE_EAGER": "0", "QUANTIZATION": "INT8", "DTYPE": ""}, {"quantization": "int8"}),
        ("--draft ngram", {}, {"draft": "ngram", "mtp": None}),
    ],
)
def test_who_wins(config, opened, monkeypatch, line, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"XRUN_{name}", value)
    assert opened("chat", "--no-stdin", "Hi", *line.split())[0] == EngineOptions(
        **COMMON | expected
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_preset_serves_with_its_sampling(config, opened, encoding):
    config.write_text(CONFIG, encoding, newline="\r\n")
    options, settings = opened("serve", "coder", "--port", "0")
    assert (options.model, settings.temperature) == ("owner/coder", 0.5)
    assert settings.system == "dtype = is only text here\n"


def test_a_saved_system_message_gives_way(config, opened, tmp_path):
    (session := tmp_path / "s.json").write_text(
        '{"messages": [{"role": "system", "content": "A"}]}'
    )
    for words in (["--raw"], ["--session", str(session)]):
        assert opened("chat", "--no-stdin", "Hi", *words)[1].system is None


def test_a_typed_preset_is_a_typed_model(config):
    found = read_saved().resolve({"model": Chosen("coder", COMMAND_LINE)})
    assert found["model"] == ("owner/coder", COMMAND_LINE)


def test_the_plan_says_where_a_value_came_from(config, xrun, monkeypatch):
    config.write_text(CONFIG.replace("mtp = 2", ""))
    monkeypatch.setenv("XRUN_QUANTIZATION", "int8")
    assert json.loads(xrun("plan", "--json")[1])["origins"] == {
        "model": "the command line",
        "backend": "the command line",
        "quantization": "$XRUN_QUANTIZATION",
        "dtype": f"{config}, line 4",
        "max_model_len": f"{config}, line 5",
    }
    lines = [" ".join(line.split()) for line in xrun("plan")[1].splitlines()]
    assert f"--dtype float16 from {config}, line 4" in lines


def test_an_error_about_a_saved_option_says_where_it_is(config, xrun):
    config.write_text('\nquantization = "awq"')
    code, _, err = xrun("plan")
    assert (code, err.splitlines()[-1]) == (3, f"--quantization is set by {config}, line 2.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# dtpye\n\ndtpye = 1", "line 3: there is no option 'dtpye'. Did you mean dtype?"),
        (f"{CONFIG}\n[presets.b]\nmodel = 'a/b'\ndtype = 3", "line 17: dtype must be one of"),
        ("top-p = 2", "line 1: top-p must be a number above 0 up to 1"),
        ("[coder]\nmodel = 'a/b'", "line 1: there is no option 'coder'. A preset begins with"),
        ("\n[presets.a]\ndtype = 'half'", "line 2: a preset needs a model"),
        ("presets = 1", "line 1: a preset needs a model"),
        ("schema = 's.json'", "none that names a file"),
        ("\nmax-model-len = 4K", "line 2"),
    ],
)
def test_a_faulty_file_names_its_line(config, capsys, text, message):
    config.write_text(text)
    assert main(["plan"]) == 2
    assert message in (err := capsys.readouterr().err)
    assert str(config) in err
    assert main(["plan", "--help"]) == main(["cache"]) == 0


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("XRUN_MAX_NUM_SEQS", "many", "$XRUN_MAX_NUM_SEQS must be"), ("XRUN_CONFIG", "no", "read")],
)
def test_a_faulty_variable_is_named(monkeypatch, capsys, name, value, message):
    monkeypatch.setenv(name, value)
    assert main(["plan"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["quantize -o out --text", "bench --dataset-path", "eval --text", "batch -i"]
)
def test_a_saved_encoding_reaches_each_command_that_reads_text(config, tiny, capsys, line):
    """0x98 is the one byte that cp1251 leaves undefined."""
    config.write_text(f'[presets.mine]\nmodel = "{tiny("llama")}"\nencoding = "cp1251"')
    (text := config.with_name("text")).write_bytes(b'\n{"prompt": "\xcf\x98"}')
    words = line.replace(" out ", f" {config.with_name('out')} ").split()
    backend = [] if words[0] == "quantize" else ["--backend", "torch"]
    assert main([*words, str(text), "-m", "mine", *backend]) == 2
    assert "not valid CP1251: line 2 has the byte 0x98" in capsys.readouterr().err
