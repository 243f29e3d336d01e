"""The conversation: its history in this process, and its keys through a pseudo-terminal."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

from xrun.engine.loop import Engine


@pytest.fixture
def converse(xrun, monkeypatch):
    def run(lines, *arguments):
        typed = iter(lines)

        def type_a_line():
            line = next(typed, EOFError())
            if isinstance(line, BaseException):
                raise line
            return line

        monkeypatch.setattr("xrun.cli.chat.stdin_is_terminal", lambda: True)
        monkeypatch.setattr("builtins.input", type_a_line)
        code, out, err = xrun("chat", "--json", "--max-tokens", 8, *arguments)
        assert code == 0
        return [json.loads(line)["token_ids"] for line in out.split("\n")[:-1]], err

    return run


def test_each_turn_reads_the_ones_before(converse, expect):
    answers, _ = converse(["Hello", "", KeyboardInterrupt(), "Why?"], "--system", "Be brief.")
    first = expect("Hello", system="Be brief.")
    assert answers == [first.tokens, expect("Hello", first.text, "Why?", system="Be brief.").tokens]


def test_old_turns_are_dropped_with_a_word(converse, expect):
    context = len(expect("Hello").prompt) + 20
    answers, err = converse(["Hello", "Why?"], "--max-model-len", context, "--quiet")
    assert answers == [expect("Hello").tokens, expect("Why?").tokens]
    assert err.count("Dropped the oldest exchange") == 1


def test_a_message_that_is_too_long_costs_no_history(converse, expect):
    answers, err = converse(["Hello", "sky " * 300, "Why?"], "--max-model-len", 128)
    assert answers[1:] == [expect("Hello", expect("Hello").text, "Why?").tokens]
    assert "the context holds 128" in err
    assert "Dropped" not in err


def test_an_interrupted_answer_is_kept_as_far_as_it_got(converse, expect, monkeypatch):
    step, tokens = Engine.step, []

    def interrupt_the_fifth_token(engine):
        updates = step(engine)
        tokens.extend(token for update in updates for token in update.tokens)
        if len(tokens) == 5:
            raise KeyboardInterrupt
        return updates

    monkeypatch.setattr(Engine, "step", interrupt_the_fifth_token)
    answers, _ = converse(["Hello", "Why?"])
    # A last character that was not yet whole was never shown.
    shown = expect("Hello", count=4).text.removesuffix("\ufffd")
    assert answers == [expect("Hello", shown, "Why?").tokens]


def read_until(screen, ending):
    seen = b""
    while ending not in seen:
        assert select.select([screen], [], [], 120)[0], f"no {ending} in {seen}"
        seen += os.read(screen, 1)
    return seen.decode(errors="replace")


def test_pasting_and_control_keys_on_a_terminal(tiny, expect):
    pasted = expect("One, two,\nthree", count=12)
    program = "import os, sys, xrun.cli.main as cli; os.login_tty(0); sys.exit(cli.main())"
    # The first answer ends at this stop string, and the later ones run on.
    arguments = ["chat", "-m", tiny("llama"), "--ignore-eos", "--stop", pasted.text[1:]]
    screen, device = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        stdin=device,
        env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
    )
    os.close(device)
    ready = b"\x1b[?2004h> "  # The prompt, with bracketed paste switched on.
    try:
        read_until(screen, ready)
        os.write(screen, b"\x1b[200~One, two,\rthree\x1b[201~\r")
        assert f"{len(pasted.prompt)} tokens in" in read_until(screen, ready)
        for question in (b"Go on", b"caf\xe9 again"):
            os.write(screen, question + b"\r")
            read_until(screen, b"\n")
            read_until(screen, b"e")
            os.write(screen, b"\x03")
            rest = read_until(screen, ready)
            assert "tokens in" not in rest
            assert "error:" not in rest
        os.write(screen, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
        os.close(screen)
