"""What reaches a terminal, and what reaches a file."""

import io
import json

import pytest

from xrun.cli.terminal import Terminal

HOSTILE = "[/INST] [red]é\x1b]52;c;abc\x07\x9b2J\tend\n"


class Screen(io.TextIOWrapper):
    def __init__(self, is_terminal):
        super().__init__(io.BytesIO(), "ascii", "backslashreplace")
        self.isatty = lambda: is_terminal

    @property
    def text(self):
        return self.buffer.getvalue().decode()


def terminal_on(is_terminal, **options):
    terminal = Terminal(**options)
    terminal.stdout, terminal.stderr = Screen(is_terminal), Screen(is_terminal)
    return terminal


def test_a_file_gets_the_text_unchanged_as_utf_8_whatever_the_locale():
    terminal = terminal_on(False)
    terminal.write(HOSTILE)
    assert terminal.stdout.text == HOSTILE


def test_text_cannot_drive_a_terminal():
    terminal = terminal_on(True)
    terminal.write(HOSTILE)
    assert terminal.stdout.text == "[/INST] [red]é\\x1b]52;c;abc\\x07\\x9b2J\tend\n"


def test_json_stays_json_on_a_terminal():
    terminal = terminal_on(True)
    terminal.write_json(HOSTILE)
    assert json.loads(terminal.stdout.text) == HOSTILE
    assert terminal.stdout.text.strip().isprintable()


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("quiet", [True, False])
def test_colour_and_bars_need_a_terminal_and_quiet_leaves_problems(monkeypatch, is_terminal, quiet):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    terminal = terminal_on(is_terminal, quiet=quiet)
    terminal.note("a note")
    terminal.warn("a problem")
    with terminal.progress("Loading", 2, "B") as advance:
        advance(1)
    text = terminal.stderr.text
    assert "warning: a problem" in text
    assert ("a note" in text, "\x1b[" in text) == (not quiet, is_terminal)
    assert ("Loading" in text) == (is_terminal and not quiet)
