"""Coding agents complete a turn with a tool call. Only `make test-clients` collects this file.

Agents call their makers' hosts whatever the base URL is. So they and the server run in a network
namespace that has only loopback, with a home folder that holds nothing of the user's.
"""

import json
import os
import re
import secrets
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.clients.running import CLIENTS, OFFLINE, run, serving
from tests.support.real_files import real_file
from tests.support.tiny import write_tiny

MODULES = CLIENTS / "agents" / "node_modules"
CONTEXT = 65536
TASK = "Copy note.txt to copy.txt, and tell me what it says."
COMMAND = "tee copy.txt < note.txt"


def opencode(url, home):
    model = {"limit": {"context": CONTEXT, "output": 8192}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": model},
    }
    config = {"model": "xrun/local", "provider": {"xrun": provider}}
    (folder := home / ".config" / "opencode").mkdir(parents=True)
    (folder / "opencode.json").write_text(json.dumps(config))
    call = {"name": "bash", "arguments": {"command": COMMAND, "description": "Copy the note"}}
    return [MODULES / "opencode-linux-x64/bin/opencode", "run", TASK], {}, call


def codex(url, home):
    (folder := home / ".codex").mkdir()
    (folder / "config.toml").write_text(
        f'model = "local"\nmodel_provider = "xrun"\nmodel_context_window = {CONTEXT}\n'
        f'[model_providers.xrun]\nname = "xrun"\nbase_url = "{url}/v1"\n'
    )
    words = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    call = {"name": "exec_command", "arguments": {"cmd": COMMAND}}
    return [MODULES / ".bin/codex", *words], {}, call


def claude(url, home):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
    }
    words = ["--print", TASK, "--allowedTools", "Bash"]
    call = {"name": "Bash", "arguments": {"command": COMMAND}}
    return [MODULES / "@anthropic-ai/claude-code-linux-x64/claude", *words], variables, call


def hermes(call):
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def qwen3_coder(call):
    given = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in call["arguments"].items())
    return f"<tool_call>\n<function={call['name']}>\n{given}</function>\n</tool_call>"


@pytest.fixture(scope="module", params=["SmolLM3", "Qwen3.8"])
def server(request, tmp_path_factory):
    """Tiny random weights, behind SmolLM3's tokenizer and a real chat template."""
    tokenizer, spell = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B"), hermes
    if request.param == "Qwen3.8":
        tokenizer.chat_template = real_file("qwen3.8-27b/chat_template.jinja").read_text()
        spell = qwen3_coder
    folder = tmp_path_factory.mktemp("server")
    model = write_tiny(
        folder / "model",
        "llama",
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=CONTEXT,
    )
    tokenizer.save_pretrained(model)
    command = (sys.executable, "-m", "tests.clients.scripted_server", folder, "serve", model)
    with serving(folder, *OFFLINE, *command, "--backend", "torch") as started:
        started.folder, started.spell = folder, spell
        yield started


def beside(server):
    """The words that run a command in the server's network, and end all that it leaves behind."""
    pid = server.process.pid
    devices = re.findall(r"(\S+):", Path(f"/proc/{pid}/net/dev").read_text())
    assert devices == ["lo"]
    enter = ("nsenter", "--target", pid, "--user", "--net", "--preserve-credentials")
    return (*enter, "unshare", "--pid", "--mount-proc", "--kill-child")


@pytest.mark.parametrize("agent", [opencode, codex, claude])
def test_a_turn_with_a_tool_call(server, tmp_path, agent):
    home, work, password = tmp_path / "home", tmp_path / "work", f"password-{secrets.token_hex(6)}"
    home.mkdir()
    work.mkdir()
    (work / "note.txt").write_text(password)
    command, variables, call = agent(server.url, home)
    (server.folder / "call").write_text(server.spell(call))
    (prompts := server.folder / "prompts.jsonl").write_text("")
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(tmp_path)} | variables
    since = len(server.log)

    said = run(work, *beside(server), *command, env=env)

    print(server.log[since:])
    server.assert_refused_nothing(since)
    assert (work / "copy.txt").read_text() == password
    assert f"The note says {password}." in said
    assert not re.search("</?think>|</?tool_call>", said)
    *_, last = (x for x in map(json.loads, prompts.read_text().splitlines()) if password in x)
    order = ("<tools>", call["name"], "</tools>", TASK, "<tool_call>", COMMAND, password)
    assert re.search(".*".join(map(re.escape, order)), last, re.DOTALL)
    counts = re.findall(r"(\d+) tokens in \((\d+) cached\)", server.log[since:])
    read, cached = max((int(a), int(b)) for a, b in counts)
    assert read > 2000  # The agent's own instructions and tools
    assert cached > 0.9 * read
