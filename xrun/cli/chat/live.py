"""An answer drawn as Markdown while it arrives. Only the lines that change are written again."""

import re
from time import monotonic

from xrun.cli.chat.markdown import Renderer, letters
from xrun.cli.terminal import Terminal, escape_controls

_STYLE = re.compile(r"\x1b\[[\d;]*m")
# A last line that holds only a marker so far, such as `2.` or `##`, would flicker.
_BARE_MARKER = re.compile(r"^[ \t]*(\d{1,9}[.)]?|[-*+#=`~_>|]+)[ \t*_`]*\Z", re.MULTILINE)
_FRAME_S = 0.04


class LiveMarkdown:
    """Takes text as `Terminal` does. rich's own Live cannot scroll beyond the screen's height."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._renderer = Renderer()
        self._open = ""  # The text of the blocks that may still change.
        self._shown: list[str] = []  # Their lines, which stand just above the cursor.
        self._first = True
        self._next_frame = 0.0

    def write(self, text: str) -> None:
        self._open += escape_controls(text)
        if (started := monotonic()) >= self._next_frame:
            self._draw(_BARE_MARKER.sub("", self._open))
            # A long block is drawn less often, so that the model keeps the processor.
            self._next_frame = started + max(_FRAME_S, min(1.0, 20 * (monotonic() - started)))

    def end_line(self) -> None:
        self._draw(self._open)

    def _draw(self, text: str) -> None:
        columns, rows = self._terminal.size()
        blocks = self._renderer.blocks(text)
        # The last column stays free, since terminals disagree about some characters' widths.
        drawn = [self._renderer.lines(block, max(columns - 1, 8)) for block in blocks]
        for block in drawn[self._first :]:
            block.insert(0, "")
        lines = [line for block in drawn for line in block]
        codes = self._changes(lines, reach=rows - 1)
        # The last block can still turn out to belong to the one before it.
        self._open = self._open[sum(map(len, blocks[:-2])) :]
        self._shown = [line for block in drawn[-2:] for line in block]
        self._first = self._first and len(blocks) <= 2
        self._terminal.draw(codes)

    def _changes(self, lines: list[str], reach: int) -> str:
        gone = max(0, len(self._shown) - reach)  # These have scrolled off the screen.
        same = 0
        for old, new in zip(self._shown, lines, strict=False):
            # Lines that are gone are repeated only if their words moved.
            if old != new and (same >= gone or _words(old) != _words(new)):
                break
            same += 1
        up = len(self._shown) - max(same, gone)
        erase = f"\r\x1b[{up}A" + "\x1b[2K\x1b[B" * up + f"\x1b[{up}A" if up else ""
        return erase + "".join(f"\r{line}\n" for line in lines[same:])


def _words(line: str) -> str:
    return letters(_STYLE.sub("", line))
