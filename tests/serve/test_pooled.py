"""`xrun chat --keep-alive`, `xrun ps` and `xrun stop`, with real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.serve.served import PATIENCE_S, wait_for
from tests.serve.test_client import comparable
from tests.support.pictures import noise
from xrun.cli.chat.connection import ConnectionOptions
from xrun.cli.chat.pooled_model import PooledModel
from xrun.cli.main import main
from xrun.cli.serve import _RecordingTerminal
from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.options import EngineOptions
from xrun.serve import staleness
from xrun.serve.registry import Registration, ServerEntry
from xrun.serve.staleness import options_key, program_stamp
from xrun.settings import Settings

HEAVY = {"torch", "transformers", "numpy", "llguidance", "rich", "starlette", "uvicorn", "httpx2"}


def servers(folder):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if str(folder) in " ".join(each.info["cmdline"] or ())]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A runtime folder whose path is too long for a socket's address."""
    folder = tmp_path / ("long" * 30)
    monkeypatch.setenv("XRUN_RUNTIME_DIR", str(folder))
    yield folder
    for each in servers(folder):
        with suppress(psutil.NoSuchProcess):
            each.kill()


@pytest.fixture
def ps(capsys):
    def listed():
        capsys.readouterr()
        assert main(["ps", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["models"]

    return listed


def start(model, *words, python=(), **variables):
    command = ["chat", "-m", model, "--backend", "torch", "--max-tokens", 8, *words]
    return subprocess.Popen(
        [sys.executable, *python, "-m", "xrun", *map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
    )


def finish(process):
    """This returns only if the pooled server holds neither of the call's pipes."""
    out, err = process.communicate(timeout=PATIENCE_S)
    return process.returncode, out, err


def is_clean(folder):
    return not (servers(folder) or list(folder.iterdir()))


def test_calls_at_once_load_one_model_that_later_calls_use(
    folder, tiny, xrun, expect, ps, capsys, monkeypatch
):
    model, prompts = tiny("llama"), ("Hello", "Why?")
    calls = [start(model, each, "--keep-alive", "10m", "--json") for each in prompts]
    for call, prompt in zip(calls, prompts, strict=True):
        code, out, err = finish(call)
        assert code == 0, err
        assert json.loads(out)["token_ids"] == expect(prompt).tokens
    (row,), (server,) = ps(), servers(folder)
    assert (row["model"], row["pid"], row["keep_alive_s"]) == (str(model), server.pid, 600)
    assert (folder.stat().st_mode & 0o777, os.getsid(server.pid)) == (0o700, server.pid)
    assert Path(row["socket"]).stat().st_mode & 0o777 == 0o600

    # A later call needs no option, and imports nothing heavy.
    code, out, err = finish(start(model, "Hello", "--temperature", 0, python=["-X", "importtime"]))
    assert (code, out.rstrip("\n")) == (0, expect("Hello").text.rstrip("\n"))
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert imported & {*HEAVY, "http.client"} == {"http.client"}

    code, _, err = finish(start(model, "Hello", "--stop", "a" * 257))
    assert (code, "--keep-alive 0" in err) == (2, True)

    # Under another spelling of its path, it prints what a local call does.
    elsewhere = f"{model}/../{model.name}"
    lines = (["Hello", "--think", "--thinking-budget", 1], ["Hello", "--json"])
    # These come first, since a load in this process sets the drivers' variables.
    warm_calls = [finish(start(elsewhere, *words)) for words in lines]
    for words, warm in zip(lines, warm_calls, strict=True):
        assert comparable(warm) == comparable(
            xrun("chat", *words, "--max-tokens", 8, "--keep-alive", 0, model=elsewhere)
        )
    assert [each["pid"] for each in ps()] == [server.pid]

    for command in ("chat", "bench"):
        code, _, err = xrun(
            command, *["Hi"] * (command == "chat"), "--gpu-memory-utilization", 1e-9
        )
        assert (code, f"{model} (" in err, "`xrun stop`" in err) == (3, True, True)

    # No prompt has reached the disk.
    assert not [x for x in folder.glob("*.json") if "Hello" in x.read_text()]
    assert main(["stop", "another"]) == 2
    assert main(["stop", elsewhere]) == 0
    assert is_clean(folder)
    assert (ps(), main(["stop"])) == ([], 0)


@pytest.mark.full
def test_ps_and_stop_know_the_preset_of_a_kept_model(folder, tiny, ps, tmp_path, monkeypatch):
    text = "".join(f'[presets.{name}]\nmodel = "{tiny("llama")}"\n' for name in ("kept", "unused"))
    (config := tmp_path / "config.toml").write_text(text)
    monkeypatch.setenv("XRUN_CONFIG", str(config))
    assert finish(start("kept", "Hello", "--keep-alive", "10m"))[0] == 0
    assert [row["preset"] for row in ps()] == ["kept"]
    assert (main(["stop", "unused"]), main(["stop", "kept"]), ps()) == (2, 0, [])


@pytest.mark.full
def test_new_weights_replace_it_and_idleness_ends_it(folder, tiny, xrun, ps, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")

    def ask(*words):
        code, out, err = xrun("chat", "Hello", "--max-tokens", 8, "--json", *words, model=model)
        assert code == 0, err
        return json.loads(out)["token_ids"], err

    wanted = ask("--keep-alive", 0)[0]
    assert ask("--keep-alive", "forever")[0] == wanted
    (old,) = ps()
    assert old["ends_in_s"] is None
    shutil.copytree(tiny("qwen3"), model, dirs_exist_ok=True)
    tokens, err = ask()
    assert wanted != tokens == ask("--keep-alive", 0)[0]
    assert "its files have changed" in err
    assert [each.pid for each in servers(folder)] == [ps()[0]["pid"]] != [old["pid"]]
    assert ask("--keep-alive", "0.5s")[0] == tokens
    wait_for(lambda: is_clean(folder))


@pytest.mark.full
def test_a_new_drafter_replaces_it(folder, tiny, xrun, tmp_path):
    drafter = shutil.copytree(tiny("llama"), tmp_path / "drafter")
    words = "chat", "Hello", "--max-tokens", 2, "--draft", drafter, "--keep-alive", "1m"
    assert xrun(*words, model=tiny("llama"))[0] == 0
    shutil.copytree(tiny("qwen3"), drafter, dirs_exist_ok=True)
    assert "its files have changed" in xrun(*words, model=tiny("llama"))[2]


@pytest.mark.full
def test_a_model_answers_the_call_that_loaded_it_before_it_is_replaced(folder, tiny, expect, ps):
    first = start(tiny("llama"), "Hello", "--keep-alive", "10m", "--json")
    wait_for(ps)
    first.send_signal(signal.SIGSTOP)  # so that the other call always sees the model first
    try:
        second = start(tiny("llama"), "Why?", "--json", MKL_ANYTHING="1")
        next(line for line in second.stderr if "environment has changed" in line)
    finally:
        first.send_signal(signal.SIGCONT)
    for call, prompt in ((first, "Hello"), (second, "Why?")):
        code, out, err = finish(call)
        assert (code, "Waiting" in err) == (0, False), err
        assert json.loads(out)["token_ids"] == expect(prompt).tokens
    assert len(ps()) == 1


@pytest.mark.full
def test_a_process_that_hangs_is_replaced(folder, tiny, xrun, ps, monkeypatch):
    words = ("chat", "Hello", "--max-tokens", 8, "--keep-alive", "10m")
    wanted, (old,) = xrun(*words)[:2], ps()
    os.kill(old["pid"], signal.SIGSTOP)
    monkeypatch.setattr("xrun.cli.chat.pooled_model._HUNG_S", 0)
    monkeypatch.setattr("xrun.cli.chat.remote_model._GREETING_S", 3)
    assert xrun(*words)[:2] == wanted
    assert [each.pid for each in servers(folder)] == [ps()[0]["pid"]] != [old["pid"]]


@pytest.mark.full
def test_a_conversation_outlives_its_process_and_gains_the_tower(
    folder, scripted, xrun, ps, tmp_path, monkeypatch
):
    noise(32, 32).save(image := tmp_path / "a.png")

    def lines():
        yield "Sky?"
        (server,) = servers(folder)
        server.kill()
        yield "Sea?"
        yield f"/image {image}"
        yield "And this?"
        raise EOFError

    monkeypatch.setattr("xrun.cli.chat.command.stdin_is_terminal", lambda: True)
    monkeypatch.setattr("builtins.input", lines().__next__)
    code, out, err = xrun("chat", "--keep-alive", "10m", model=scripted)
    assert (code, out) == (0, "It is blue.\n" * 3), err
    assert "Read an image of" in err
    (row,) = ps()
    assert "vision tower" in row["description"]
    psutil.Process(row["pid"]).kill()
    wait_for(lambda: not ps())
    assert is_clean(folder)


def test_a_failed_load_is_a_local_ones_and_leaves_nothing(folder, tiny, xrun):
    words = ("chat", "Hello", "--max-model-len", "1M")
    local = xrun(*words)
    assert local[0] in (2, 3)
    assert xrun(*words, "--keep-alive", "10m") == local
    assert is_clean(folder)


@pytest.mark.parametrize(
    ("end", "code"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, -signal.SIGTERM, marks=pytest.mark.full),
        pytest.param("stop", 4, marks=pytest.mark.full),
    ],
)
def test_an_interrupted_load_leaves_nothing(folder, tiny, ps, end, code):
    call = start(tiny("llama"), "Hello", "--keep-alive", "10m")
    wait_for(ps)
    if end == "stop":
        assert main(["stop"]) == 0
    else:
        call.send_signal(end)
    assert finish(call)[:2] == (code, "")
    assert is_clean(folder)


def test_a_call_shows_the_notes_and_bars_of_its_servers_load(folder, monkeypatch, capsys):
    own, records, drawn = Registration(None, messages=[]), [], []

    @contextmanager
    def progress(*job):
        drawn.append(job)
        yield drawn.append
        drawn.append("end")

    monkeypatch.setattr("xrun.cli.serve.POLL_S", -1)
    monkeypatch.setattr(own, "publish", lambda **facts: records.append(records[-1] | facts))
    records.append({"model": "a", "messages": [["note", "a: the plan"]]})
    with _RecordingTerminal(own, Terminal()).progress("Loading", 9, "B") as advance:
        advance(4)
        advance(5)
    own.publish(ready=True)
    monkeypatch.setattr(terminal := Terminal(), "progress", progress)
    model = PooledModel(ServerEntry(folder / "a.lock"), EngineOptions(model="./a"), 1, terminal)
    model._follow(SimpleNamespace(poll=lambda: (records.pop(0), None)))
    assert drawn == [("Loading", 9, "B"), 0, 4, 5, "end"]
    assert capsys.readouterr().err == "./a: the plan\n"


@pytest.mark.full
def test_stop_ends_every_rank(folder, tiny, xrun):
    assert xrun("chat", "Hello", "--max-tokens", 2, "-tp", 2, "--keep-alive", "10m")[0] == 0
    (server,) = servers(folder)
    assert (ranks := server.children(recursive=True))
    assert main(["stop"]) == 0
    assert is_clean(folder)
    assert not [each for each in ranks if each.is_running()]


@pytest.mark.parametrize("flaw", ["open", "link", "another's"])
def test_a_folder_that_is_not_private_is_never_used(folder, xrun, tmp_path, monkeypatch, flaw):
    if flaw == "link":
        (tmp_path / "real").mkdir(0o700)
        folder.symlink_to(tmp_path / "real")
    else:
        folder.mkdir()
        folder.chmod(0o755 if flaw == "open" else 0o700)
    if flaw == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    code, _, err = xrun("chat", "Hello", "--keep-alive", "1m")
    assert (code, "mode 700" in err) == (2, True)
    assert xrun("chat", "Hello", "--max-tokens", 1)[0] == 0
    assert is_clean(folder)


def test_a_folder_that_is_no_longer_private_is_sent_nothing(folder, tiny):
    folder.mkdir(0o700)
    entry = ServerEntry(folder / "a.lock")
    model = PooledModel(entry, EngineOptions(model=tiny("llama")), 60, Terminal())
    with entry.address() as address, socket.create_server(address, family=socket.AF_UNIX) as other:
        folder.chmod(0o777)
        other.setblocking(False)
        with pytest.raises(UsageError, match="mode 700"):
            model.count("Secret", Settings())
        with pytest.raises(BlockingIOError):
            other.accept()


def test_other_files_in_the_folder_are_left_alone(folder, ps):
    folder.mkdir(0o700)
    names = {"composer.lock", "composer.json", "composer.sock"}
    for name in names:
        (folder / name).touch()
    assert (ps(), main(["stop"])) == ([], 0)
    assert {each.name for each in folder.iterdir()} == names


def test_what_makes_another_model(tmp_path, monkeypatch):
    options, keys = EngineOptions(model="model"), []
    for place in ("a", "b"):
        (tmp_path / place / "model").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / place)
        keys.append(options_key(options))
    assert len({*keys, options_key(replace(options, dtype="fp16"))}) == 3
    assert options_key(replace(options, model=str(tmp_path / "b/model"), vision=True)) == keys[1]


def test_what_makes_a_process_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(staleness, "_PACKAGE", tmp_path)
    monkeypatch.setenv("HF_HOME", "relative")
    stamps = [program_stamp()]
    monkeypatch.setenv("XRUN_KEEP_ALIVE", "1m")
    for name in ("TERM", "ZELLIJ_PANE_ID", "ZED_TERM", "NEOVIDE_FRAME"):
        monkeypatch.setenv(name, "other")
    assert program_stamp() == stamps[0]
    for change in (
        lambda: monkeypatch.setenv("ZE_AFFINITY_MASK", "7"),
        lambda: monkeypatch.setenv("NEOReadDebugKeys", "7"),
        lambda: monkeypatch.setenv("XRUN_COLLECTIVES", "other"),
        lambda: monkeypatch.chdir(tmp_path),
        lambda: Path("kernel.cpp").write_text("a"),
        lambda: Path("kernel.cpp").write_text("ab"),
    ):
        change()
        stamps.append(program_stamp())
    assert len(set(stamps)) == len(stamps)


def test_times():
    wanted = {"90": 90, "1.5m": 90, "1H30m": 5400, "2d": 172800, "0": 0, "-1": float("inf")}
    assert {text: ConnectionOptions(keep_alive=text).seconds for text in wanted} == wanted
    for text in ("", "m", "-5m", "10 minutes", "nan", "1m30", "1e9"):
        with pytest.raises(UsageError, match="such as 90s"):
            ConnectionOptions(keep_alive=text)
