"""Takes tool calls out of an answer's text as it streams. What is no whole call stays text."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

from xrun.answer.arguments import as_held, typed
from xrun.answer.tool_parsers.base import Written, offered_name
from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Reading
from xrun.answer.tools import FORMS, CallFormat, Tool

Call = dict[str, Any]


class CallReader:
    """Passes text on, but holds back what could still be a call, and the white space before it.

    A grammar has held the arguments of the tools in `held` to their schemas. With `or_json` it has
    made the answer either calls or JSON, whose strings may then spell a call and not be one.
    """

    def __init__(
        self,
        form: CallFormat,
        tools: Sequence[Tool],
        held: Collection[str] = (),
        or_json: bool = False,
    ) -> None:
        self.calls: list[Call] = []
        self.form, self.tools = form, tools
        self._form, self._fitting, self._or_json = FORMS[form], held, or_json
        self.tags, self.closing = (*self._form.openings, *self._form.inner_tags), self._form.closing
        # One character, and then all that can neither start an opening nor be the space before it.
        firsts = re.escape("".join(opening[0] for opening in self._form.openings))
        self._plain = re.compile(rf".(?:[^{firsts}]*[^{firsts}\s])?", re.DOTALL)
        functions = [tool["function"] for tool in tools]
        self.schemas = {each["name"]: each.get("parameters") or {} for each in functions}
        self._parts: list[str | Call] = []
        self._spoke = False
        self._cursor, self._reading = Cursor(), self._read()

    def in_value(self) -> bool:
        """Whether the text so far ends within the text of an argument."""
        return self._cursor.in_value

    def read(self, text: str) -> list[str | Call]:
        """The text and the calls that are now certain, in their order."""
        self._cursor.feed(text)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def read_rest(self, finished: bool = False) -> list[str | Call]:
        """What is left, once no text will follow. `finished` says that nothing was cut off."""
        self._cursor.closed, self._cursor.finished = True, finished
        return self.read("")

    def push(self, text: str) -> str:
        """The text of `read`. The calls gather in `calls`."""
        return _text_of(self.read(text))

    def flush(self, finished: bool = False) -> str:
        return _text_of(self.read_rest(finished))

    def _read(self) -> Reading[None]:
        cursor, form = self._cursor, self._form
        untagged = [start for start in (form.bare, form.untagged) if start]
        while True:
            start = cursor.position
            space = yield from cursor.space()
            if not (yield from cursor.peek()):
                self._give("" if self.calls else space)
                return
            is_json = self._or_json and self._spoke
            opening = "" if is_json else (yield from cursor.skip(*form.openings))
            if opening or (not self._spoke and (yield from cursor.at(*untagged))):
                yield from self._read_call(start, space, opening)
            else:
                self._give(space + cursor.match(self._plain))

    def _read_call(self, start: int, space: str, opening: str) -> Reading[None]:
        cursor, form, body = self._cursor, self._form, self._cursor.position
        # A grammar sees a call without an opening only if it starts as the form writes it.
        is_seen = opening or (form.bare and (yield from cursor.at('{"name"')))
        guarded = self.schemas if self._or_json else self._fitting
        refused = () if is_seen else guarded
        try:
            written = yield from form.read(cursor, opening)
            calls = [self._call(each, refused) for each in written]
        except NoCallError:
            cursor.rewind(body)  # What this one swallowed may hold a good call.
            if not opening:
                cursor.match(self._plain)
            self._give(space + (opening if form.shows_opening else "") + cursor.since(body))
        else:
            self._take(calls, cursor.since(start))

    def _take(self, calls: list[Call], spelling: str) -> None:
        self.calls += calls
        self._parts += calls

    def _give(self, text: str) -> None:
        if self.calls and not self._spoke:
            text = text.lstrip()
        if text:
            self._spoke = True
            self._parts.append(text)

    def _call(self, written: Written, refused: Collection[str]) -> Call:
        name, values = offered_name(written["name"], self.schemas), written["arguments"]
        if name is None or name in refused or not isinstance(values, dict):
            raise NoCallError
        read = as_held if name in self._fitting else typed
        try:
            values = read(values, self.schemas[name], written.get("as_text", False))
            text = json.dumps(values, ensure_ascii=False, allow_nan=False)
            text.encode()  # An escape may have spelt half a character.
        except (ValueError, RecursionError) as error:
            raise NoCallError from error
        function = {"name": name, "arguments": text}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class ThoughtReader(CallReader):
    """For reasoning, where calls count only if nothing follows them. Till then it holds them."""

    def __init__(self, answer: CallReader) -> None:
        super().__init__(answer.form, answer.tools)
        self._spellings: list[str] = []  # of the calls
        self._spoke = True  # JSON without a tag is only a thought.

    def release(self) -> str:
        """The calls were only thought of. Return them as they were written."""
        text, self._spellings, self.calls = "".join(self._spellings), [], []
        return text

    def _take(self, calls: list[Call], spelling: str) -> None:
        self.calls += calls
        self._spellings.append(spelling)

    def _give(self, text: str) -> None:
        if text:
            self._parts.append(self.release() + text)


def _text_of(parts: list[str | Call]) -> str:
    return "".join(part for part in parts if isinstance(part, str))
