"""Takes tool calls out of an answer's text as it streams. What is no whole call stays text."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from xrun.answer.arguments import typed
from xrun.answer.tools import CallFormat, Tool

Call = dict[str, Any]

_OPENING, _CLOSING = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
# Values are not escaped, so a closing tag counts only before the next parameter or the end.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)


class CallReader:
    """Passes text on, but holds back what could still be a call, and the white space before it."""

    def __init__(self, form: CallFormat, tools: Sequence[Tool]) -> None:
        self.calls: list[Call] = []
        self._form = form
        functions = [tool["function"] for tool in tools]
        self._schemas = {each["name"]: each.get("parameters") or {} for each in functions}
        self._held = ""
        self._searched = 0  # No closing tag that starts before this place ends the held call.
        self._spoke = False

    def push(self, text: str) -> str:
        self._held += text
        return self._read(last=False)

    def flush(self) -> str:
        """Return what is left, once no text will follow."""
        return self._read(last=True)

    def _read(self, last: bool) -> str:
        return self._read_bare(last) if self._form == "llama3_json" else self._read_tagged(last)

    def _read_bare(self, last: bool) -> str:
        """Llama's calls have no tags: they are the whole answer."""
        if not self._spoke and self._held.lstrip()[:1] in ("", "{"):
            if not last:
                return ""
            if calls := self._json_calls(self._held):
                self.calls, self._held = calls, ""
        return self._give(len(self._held))

    def _read_tagged(self, last: bool) -> str:
        text = ""
        while _OPENING in self._held:
            text += self._give(len(self._held.partition(_OPENING)[0].rstrip()))
            start = self._held.index(_OPENING) + len(_OPENING)
            if not self._take_call(start):
                if not last:
                    return text
                text += self._give(start)
            self._searched = 0
        if last:
            return text + self._give(len(self._held) if self._held.strip() or not self.calls else 0)
        before, bracket, after = self._held.rpartition("<")
        certain = before if bracket and _OPENING.startswith(bracket + after) else self._held
        return text + self._give(len(certain.rstrip()))

    def _take_call(self, start: int) -> bool:
        """A value may hold the closing tag, so the call ends at the first that makes it whole."""
        while (end := self._held.find(_CLOSING, max(start, self._searched))) >= 0:
            self._searched = end + 1
            read = self._json_calls if self._form == "hermes" else self._xml_calls
            if calls := read(self._held[start:end]):
                self.calls += calls
                self._held = self._held[end + len(_CLOSING) :]
                return True
        return False

    def _give(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self.calls and not self._spoke:
            text = text.lstrip()
        self._spoke = self._spoke or bool(text)
        return text

    def _xml_calls(self, body: str) -> list[Call]:
        if not (function := _FUNCTION.fullmatch(body)):
            return []
        arguments, rest, at = {}, function[2].rstrip(), 0
        while at < len(rest):
            parameter = _PARAMETER.match(rest, at)
            # A parameter that was never closed would swallow the next one.
            if not parameter or re.search("^<parameter=", parameter[2], re.MULTILINE):
                return []
            arguments[parameter[1].strip()], at = parameter[2], parameter.end()
        call = self._call(function[1].strip(), arguments)
        return [call] if call else []

    def _json_calls(self, body: str) -> list[Call]:
        """All of the objects in `body`, or none if any part of it is not a call."""
        calls, rest = [], body.strip()
        decoder = json.JSONDecoder(strict=False)  # Models put real line breaks into strings.
        while rest:
            try:
                value, end = decoder.raw_decode(rest)
            except (ValueError, RecursionError):
                return []
            if not (call := self._json_call(value)):
                return []
            calls.append(call)
            rest = rest[end:].lstrip().removeprefix(";").lstrip()
        return calls

    def _json_call(self, value: object) -> Call | None:
        if not isinstance(value, dict):
            return None
        keys = value.keys() - {"name", "type"}
        # Without tags, {"name": "add"} may as well be an answer.
        if not (keys in ({"arguments"}, {"parameters"}) or (not keys and self._form == "hermes")):
            return None
        arguments = value[keys.pop()] if keys else {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                return None
        return self._call(value.get("name"), arguments)

    def _call(self, name: object, arguments: object) -> Call | None:
        if not (isinstance(name, str) and name in self._schemas and isinstance(arguments, dict)):
            return None
        try:
            values = typed(arguments, self._schemas[name], as_text=self._form == "qwen3_coder")
            text = json.dumps(values, ensure_ascii=False, allow_nan=False)
            text.encode()  # An escape may have spelt half a character.
        except (ValueError, RecursionError):
            return None
        function = {"name": name, "arguments": text}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
