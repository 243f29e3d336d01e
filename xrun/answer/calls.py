"""Takes tool calls out of an answer's text as it streams. What is no whole call stays text."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

from xrun.answer.arguments import as_held, typed
from xrun.answer.forms.form import NoCallError, UnfinishedError, Written
from xrun.answer.tools import FORMS, CallFormat, Tool

Call = dict[str, Any]


class CallReader:
    """Passes text on, but holds back what could still be a call, and the white space before it.

    A grammar has held the arguments of the tools in `held` to their schemas.
    """

    def __init__(self, form: CallFormat, tools: Sequence[Tool], held: Collection[str] = ()) -> None:
        self.calls: list[Call] = []
        self.form, self.tools = form, tools
        self._form, self._fitting = FORMS[form], held
        self.tags = (*self._form.openings, *self._form.inner_tags)
        self._opening = re.compile("|".join(map(re.escape, self._form.openings)))
        functions = [tool["function"] for tool in tools]
        self._schemas = {each["name"]: each.get("parameters") or {} for each in functions}
        self._held = ""
        self._spoke = False

    def push(self, text: str) -> str:
        self._held += text
        return self._read(last=False)

    def flush(self) -> str:
        """Return what is left, once no text will follow."""
        return self._read(last=True)

    def _read(self, last: bool) -> str:
        text = ""
        while span := self._next_opening():
            start, opening = span[0], self._held[slice(*span)]
            before = len(self._held[:start].rstrip())
            text += self._give(before)
            start -= before
            body = start + len(opening)
            try:
                written, length = self._form.read(self._held[body:], opening, last)
                self._take([self._call(each) for each in written], body + length)
            except NoCallError as error:
                if isinstance(error, UnfinishedError) and not last:
                    return text
                if opening and not self._form.shows_opening:
                    self._held = self._held[:start] + self._held[body:]
                    body = start
                text += self._give(body if opening else start + 1)
        if last:
            return text + self._give(len(self._held) if self._held.strip() or not self.calls else 0)
        return text + self._give(len(self._held[: self._partial_opening()].rstrip()))

    def _next_opening(self) -> tuple[int, int] | None:
        bare = self._form.bare
        if bare and not self._spoke and self._held.lstrip().startswith(bare):
            return (start := self._held.index(bare)), start
        found = self._opening.search(self._held)
        return found.span() if found else None

    def _partial_opening(self) -> int:
        held, openings = self._held, self._form.openings
        starts = range(max(0, len(held) - max(map(len, openings))), len(held))
        return next((x for x in starts if any(o.startswith(held[x:]) for o in openings)), len(held))

    def _take(self, calls: list[Call], length: int) -> None:
        if not calls:
            raise NoCallError
        self.calls += calls
        self._held = self._held[length:]

    def _give(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self.calls and not self._spoke:
            text = text.lstrip()
        self._spoke = self._spoke or bool(text)
        return text

    def _call(self, written: Written) -> Call:
        name, values = written["name"], written["arguments"]
        if not (isinstance(name, str) and name in self._schemas and isinstance(values, dict)):
            raise NoCallError
        read = as_held if name in self._fitting else typed
        try:
            values = read(values, self._schemas[name], self._form.values_are_text)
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
        self._spelling = ""  # of the calls
        self._spoke = True  # JSON without a tag is only a thought.

    def release(self) -> str:
        """The calls were only thought of. Return them as they were written."""
        text, self._spelling, self._held, self.calls = self._spelling + self._held, "", "", []
        return text

    def _take(self, calls: list[Call], length: int) -> None:
        spelling = self._held[:length]
        super()._take(calls, length)
        self._spelling += spelling

    def _give(self, count: int) -> str:
        if not (text := super()._give(count)):
            return ""
        text, self._spelling, self.calls = self._spelling + text, "", []
        return text
