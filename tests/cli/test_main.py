"""Help, the version, and the exit code of each kind of failure."""

import errno
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from xrun.cli.main import main
from xrun.errors import IncompleteError, ModelError


def test_help_and_completion_import_neither_torch_nor_transformers():
    program = (
        "import os, sys; from xrun.cli.main import main\n"
        "lines = [[], ['--help'], ['chat', '-h'], ['bench', '--help'], ['plan', '--help']]\n"
        "assert not any(map(main, lines))\n"
        "os.environ.update(_XRUN_COMPLETE='complete_bash', COMP_WORDS='xrun ch', COMP_CWORD='1')\n"
        "assert not main([])\n"
        "assert not {'torch', 'transformers', 'numpy', 'prompt_toolkit'} & sys.modules.keys()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("--gpu-memory-utilization") == 3
    assert result.stdout.endswith("\nchat\n")


@pytest.mark.parametrize(
    ("words", "wanted"),
    [("--max-tokens 5 --sess", b"--session\n"), ("--json --dtype bf", b"bfloat16\n")],
)
def test_bash_completes_options_and_values(capsys, words, wanted):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out + (
        f"COMP_WORDS=(xrun chat \"'Two words'\" {words}); COMP_CWORD=5\n"
        '_xrun_completion xrun; echo "${COMPREPLY[@]}"'
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert output == wanted


@pytest.mark.parametrize(("shell", "code"), [("zsh", 0), ("FISH", 0), ("csh", 2)])
def test_other_shells(capsys, shell, code):
    assert main(["completion", shell]) == code
    assert (f"complete_{shell.lower()}" in capsys.readouterr().out) == (code == 0)


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"xrun {version('xrun')}\n"


def test_an_unknown_command_gets_a_suggestion(capsys):
    assert main(["chta"]) == 2
    assert "'chat'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (ModelError("Too large."), 3, "error: Too large.\n"),
        (IncompleteError("Cut."), 5, "error: Cut.\n"),
        (MemoryError(), 3, "--quantization int4"),
        (RuntimeError("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"), 3, "Out of memory"),
        (OSError(errno.EIO, "Input/output error", "shard"), 4, "Input/output error: shard"),
        (ValueError("first\nsecond\nthird"), 4, "--debug"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_traceback_appears_only_with_debug(monkeypatch, capsys, error, exit_code, message):
    def fail(*_):
        raise error

    monkeypatch.setattr("xrun.cli.loading.open_llm", fail)
    assert main(["chat", "--no-stdin", "Hello", "--quiet"]) == exit_code
    out, err = capsys.readouterr()
    assert (out, message in err, len(err.splitlines()) <= 2) == ("", True, True)
    assert main(["chat", "--no-stdin", "Hello", "--debug"]) == exit_code
    assert ("Traceback" in capsys.readouterr().err) == (exit_code != 130)
