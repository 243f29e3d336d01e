"""Markdown as it arrives, on a screen that knows only the codes that xrun should write."""

import itertools
import re
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xrun.cli.chat.live import LiveMarkdown
from xrun.cli.chat.markdown import Renderer

ANSWER = """# Sky

It is **blue**, as `light` scatters on the molecules of the air.
Next line

1. One

2. Two
   - deep

```python
def f():

    return 1
```

| Hour | Colour |
|---|---|
| noon | blue |
| evening | red |

Done."""


class Screen:
    def __init__(self, columns, rows):
        self.columns, self.rows = columns, rows
        self.lines, self.row, self.codes = [""], 0, ""

    def size(self):
        return self.columns, self.rows

    def draw(self, codes):
        self.codes += codes
        for part in re.split(
            r"(\x1b\[\d*[AB]|\x1b\[2K|\n)", re.sub(r"\x1b\[[\d;]*m|\r", "", codes)
        ):
            if part in ("\n", "\x1b[B"):
                self.row += 1
                self.lines += [""] * (self.row == len(self.lines))
            elif part == "\x1b[2K":
                self.lines[self.row] = ""
            elif up := re.fullmatch(r"\x1b\[(\d+)A", part):
                self.row -= int(up[1])
                assert self.row >= max(0, len(self.lines) - self.rows), "above the screen"
            else:
                assert not re.search(r"[\x00-\x1f\x7f-\x9f]", part)
                self.lines[self.row] += part
                assert len(self.lines[self.row]) < self.columns

    @property
    def text(self):
        return "\n".join(self.lines).rstrip("\n")


def show(pieces, columns=40, rows=50):
    screen = Screen(columns, rows)
    live = LiveMarkdown(screen)
    # With this clock every piece is drawn.
    clock = (time for start in itertools.count(step=10) for time in (start, start))
    with patch("xrun.cli.chat.live.monotonic", clock.__next__):
        for piece in pieces:
            live.write(piece)
    live.end_line()
    return screen


def test_how_an_answer_looks():
    screen = show([ANSWER])
    assert screen.text.startswith(
        "Sky\n\nIt is blue, as light scatters on the\nmolecules of the air.\nNext line\n\n"
    )
    assert "\n\ndef f():\n\n    return 1\n\n" in screen.text
    assert re.search(r"1 One\n.*2 Two\n +• deep\n.*evening +red\n\nDone.$", screen.text, re.DOTALL)
    assert "\x1b[1mblue\x1b[0m" in screen.codes


@settings(max_examples=15)
@given(st.sets(st.integers(0, len(ANSWER)), max_size=20))
def test_any_split_ends_with_the_same_screen(cuts):
    edges = itertools.pairwise([0, *sorted(cuts), len(ANSWER)])
    assert show(ANSWER[start:end] for start, end in edges).text == show([ANSWER]).text


@pytest.mark.parametrize(
    "text",
    [
        "[/INST] [red]x[/red] :smile:",
        "<div>List<T></div> </think> &amp; &#27;",
        "[1]: source",
        "42.",
        "5. a\n5. b\n5. c",
        "|a|\n|-|\n|b|lost|",
        "1\n2\n3",
    ],
)
def test_text_that_looks_like_markup_is_shown(text):
    assert show(text).text == text


def test_escape_sequences_never_reach_the_screen():
    screen = show("a\x1b]52;c;abc\x07\x9b2J\x1b[31m\n\n```\n\x1b[2J\n```\n<x-y:%1b%5b2J> [a](x:y)")
    assert screen.text.startswith("a\\x1b]52;c;abc\\x07\\x9b2J\\x1b[31m\n\n\\x1b[2J\n")
    assert "\x1b[31m" not in screen.codes


def test_a_list_taller_than_the_screen_has_each_line_once():
    screen = show((f"{number}. item\n" for number in range(1, 15)), rows=5)
    assert screen.text.split() == [
        word for number in range(1, 15) for word in (str(number), "item")
    ]


LONG = {
    "code": ("```python\n", "def f{0}():\n    return w{0}\n\n\n", "```"),
    "code in a list": ("1. Run:\n\n    ```\n", "    echo w{0}\n", "    ```"),
    "table": ("| Name | Note |\n|---|---|\n", "| w{0} | some words that fill the row |\n", ""),
    "list": ("", "- an item\n  - of the name w{0}\n", ""),
    "one line": ("", "and then w{0} ", ""),
}


def long_block(kind, length):
    opening, line, closing = LONG[kind]
    count = length // len(line)
    text = opening + "".join(map(line.format, range(count))) + closing + "\n\n**Done**"
    return [text[at : at + 701] for at in range(0, len(text), 701)], count


@pytest.mark.parametrize("kind", LONG)
def test_a_long_block_is_shown_once_and_no_frame_draws_it_whole(kind):
    pieces, count = long_block(kind, 12_000)
    with patch.object(Renderer, "lines", autospec=True, side_effect=Renderer.lines) as lines:
        screen = show(pieces, columns=80, rows=24)
    assert max(len(call.args[1]) for call in lines.call_args_list) <= 5200
    assert re.findall(r"w(\d+)", screen.text) == list(map(str, range(count)))
    assert screen.text.endswith("\n\nDone")
    assert not re.search(r"[`|]", screen.text)
    assert screen.text.count("Run:") <= 1


def test_long_code_is_shown_as_written():
    pieces, _ = long_block("code", 7000)
    code = "".join(pieces).removeprefix("```python\n").partition("```")[0]
    assert show(pieces).text == show(["".join(pieces)]).text == code.rstrip() + "\n\nDone"
