"""Finds what a chat template can show, by rendering histories whose every part is a sentinel."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from xrun.answer.completion import Message
from xrun.answer.tool_parsers import CallFormat
from xrun.prompt.history import (
    CLOSE_THOUGHT,
    OPEN_THOUGHT,
    Rewrites,
    answer_kind,
    leading_system,
    rewrite,
)
from xrun.prompt.messages import REASONING_KEYS, THOUGHT_KEYS
from xrun.prompt.tool_schemas import ToolProbe
from xrun.prompt.turns import FINAL, as_the_model_writes

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
OFF = "off"  # Qwen4's word for the effort none
CALL = "a tool call"
_PARTS = {
    "system": "a system message",
    "user": "a message of the user",
    "assistant": "the text of an earlier answer",
    "tool": "a tool result",
}
_SENTINEL = re.compile(r"Zq(\d+)qZ")
TOOL_NAME = "probe_tool"
_THOUGHT = "ZqThoughtqZ"
# The letters that spell a history.
_ROLES = {"S": "system", "U": "user", "T": "tool"}
# An assistant's message, by whether it has text and how many calls it makes.
_ANSWERS = {"A": (True, 0), "C": (False, 1), "P": (False, 2), "B": (True, 1), "E": (False, 0)}


class Probe:
    """One template under one set of variables."""

    def __init__(
        self, render: Render, source: str, has_tools: bool, call_format: CallFormat | None
    ) -> None:
        self._render, self._has_tools, self._call_format = render, has_tools, call_format
        self._source = source

    @cached_property
    def tools(self) -> ToolProbe:
        def with_tool(function: Mapping[str, Any]) -> str:
            messages = rewrite(_history("U"), self.rewrites)
            return self._text(messages, tools=[{"type": "function", "function": function}])

        return ToolProbe(with_tool, self._source)

    @cached_property
    def rewrites(self) -> Rewrites:
        """Each choice builds on those before it, and is the least that shows every part."""
        how = Rewrites(call_format=self._call_format)
        how = self._choose(how, ["UAU"], {"content_as_parts": True})
        how = self._choose(how, ["UU", "UAAU"], {"join_same_roles": True})
        how = self._choose(how, ["UEU"], {"no_empty_answers": True})
        how = self._choose(how, ["AU"], {"user_first": True}, unlike="UU")
        names = ("null_beside_calls", "short_ids", "arguments_as_json")
        native = [dict(zip(names, on, strict=True)) for on in product((False, True), repeat=3)]
        changes = [
            {**change, "results_as_user": as_user}
            for ways in (native, [{"calls_in_content": True}])
            for as_user in (False, True)
            for change in ways
        ]
        how = self._choose(how, ["UCTAU"], *changes)
        if not self._shows(how, "UCTAU"):  # Results can still be shown where calls cannot.
            how = self._choose(how, ["UAT"], {"results_as_user": True})
        # A template with a place for results beside their calls may print any role as it is.
        if self._shows(with_calls := replace(how, results_with_calls=True), "UCTAU"):
            how = replace(with_calls, strays_as_user=True)
        how = self._choose(how, ["UT", "UAT"], {"strays_as_user": True})
        if self._call_format == "qwen3_coder":  # Its values have no quotes, so JSON text can pass.
            how = replace(how, collections_as_json=self._prints_python(how))
        how = self._choose(how, ["UPTTAU"], {"one_call_a_message": True})
        places = [{"text_beside_calls": place} for place in ("apart", "in_content")]
        how = self._choose(how, ["UBTBTAU"], *places)
        # Text that is shown after the results of its calls would read as the answer to them.
        if how.results_with_calls:
            how = self._choose(how, ["UBTBTAU"], places[0], in_place=True)
        if how.text_beside_calls == "apart" and not self._shows_thought(how, "UBT"):
            moved = replace(how, thought_with_calls=True)
            how = moved if self._shows_thought(moved, "UBT") else how
        how = self._choose(how, ["UCTU"], {"answer_after_results": True})
        shapes = ["SU", "SUAU", *(["SUCT"] if self._has_tools and self._shows(how, "UCT") else [])]
        how = self._choose(how, shapes, {"system_in_first_question": True})
        how = self._choose(how, ["SSU"], {"join_leading_system": True}, unlike="SUU")
        how = self._choose(how, ["SUASSU", "UAUS"], {"late_system_as_user": True}, in_place=True)
        # Some templates write the tools into a message of the user.
        shows_tools = [TOOL_NAME in self._spelt(how, shape)[0] for shape in ("S", "SU")]
        if shows_tools == [False, True]:
            return replace(how, user_if_none=True)
        return self._choose(how, ["S", "SA"], {"user_if_none": True})

    @cached_property
    def reasoning_rewrites(self) -> Rewrites:
        """For a history with reasoning, which may add itself to the prompt and do nothing else."""
        withheld = set()
        for shape, key in product(("UAU", "UCT", "UBT"), THOUGHT_KEYS):
            history, _ = _sentinels(_history(shape))
            plain = rewrite(history, self.rewrites)
            if self._spoils(plain, key):
                withheld.add((key, answer_kind(plain[1])))
        return replace(self.rewrites, withheld=frozenset(withheld))

    def _spoils(self, plain: list[Message], key: str) -> bool:
        """Whether reasoning under this key changes how the second message is shown."""
        if key in plain[1]:  # The text beside a call has been put there.
            return False
        before = self._text(plain)
        after = self._text([plain[0], {**plain[1], key: _THOUGHT}, *plain[2:]])
        if _THOUGHT not in after:
            return after != before
        loses_a_part = set(_SENTINEL.findall(before)) - set(_SENTINEL.findall(after))
        return bool(loses_a_part) or after.count(FINAL) < before.count(FINAL)

    @cached_property
    def misplaces_answers(self) -> bool:
        """Whether Harmony's past answers stand anywhere but on its final channel."""
        text = as_the_model_writes(self._spelt(self.rewrites, "UAU")[0], self._call_format)
        return self._call_format == "harmony" and "Zq1qZ" in text and FINAL not in text

    @cached_property
    def decides_on_reasoning(self) -> bool:
        """Whether the template shows past reasoning anywhere, or takes it out of the content."""
        for shape in ("UAU", "UA", "UCT"):
            if self._shows_thought(self.reasoning_rewrites, shape, preserve_thinking=True):
                return True
        history = [{**each, REASONING_KEYS[0]: _THOUGHT} for each in _history("UAU")]
        text = self._text(rewrite(history, replace(self.rewrites, reasoning_in_content=True)))
        return _THOUGHT not in text

    @cached_property
    def thinks(self) -> bool:
        """Some models have the tags in their vocabulary, but were never taught to use them."""
        return any(OPEN_THOUGHT in self._plain(enable_thinking=think) for think in (False, True))

    def closes_thoughts(self, messages: Sequence[Message]) -> bool:
        """Whether past answers get an empty thought. A system message can switch that on."""
        history, _ = _sentinels(_history("UAU"))
        between = _SENTINEL.split(
            self._text(rewrite([*leading_system(messages), *history], self.rewrites))
        )[2:3]
        return CLOSE_THOUGHT in "".join(between)

    @cached_property
    def switches_thinking(self) -> bool:
        return self._plain(enable_thinking=True) != self._plain(enable_thinking=False)

    @cached_property
    def thinks_only_if_asked(self) -> bool:
        return self.switches_thinking and self._plain() == self._plain(enable_thinking=False)

    @cached_property
    def efforts(self) -> dict[str, str]:
        """The levels that the template tells from a made-up one, and its word for each."""
        if self._call_format == "harmony":  # Its template passes on any word.
            return {level: level for level in ("low", "medium", "high")}
        unknown = self._plain(reasoning_effort="unknown")
        known = {
            "none" if word == OFF else word: word
            for word in (OFF, *EFFORTS)
            if self._plain(reasoning_effort=word) not in ("", unknown)
        }
        # Where any word is let pass, the default looks like an unknown level.
        return known | {"medium": "medium"} if known and unknown else known

    def left_out(self, messages: Sequence[Message], how: Rewrites) -> list[str]:
        """The kinds of part that the prompt of these messages lacks."""
        history, kinds = _sentinels(messages)
        text = self._text(rewrite(history, how))
        found = set(map(int, _SENTINEL.findall(text)))
        lost = (kind for number, kind in enumerate(kinds) if number not in found)
        return list(dict.fromkeys(lost)) if text else []

    def _choose(
        self,
        how: Rewrites,
        shapes: Sequence[str],
        *changes: Mapping[str, Any],
        unlike: str | None = None,
        in_place: bool = False,
    ) -> Rewrites:
        """`unlike` has the same texts in other roles, and must give another prompt."""
        confused = unlike and self._spelt(how, shapes[0])[0] == self._spelt(how, unlike)[0]
        for change in changes if confused else ({}, *changes):
            changed = replace(how, **change)
            if all(self._shows(changed, shape, in_place) for shape in shapes):
                return changed
        return how

    def _shows(self, how: Rewrites, shape: str, in_place: bool = False) -> bool:
        text, count = self._spelt(how, shape)
        found = list(dict.fromkeys(map(int, _SENTINEL.findall(text))))
        if in_place:  # Some templates move the first system message, whatever follows it.
            return len(found) == count and list(filter(None, found)) == list(range(1, count))
        return len(found) == count

    def _prints_python(self, how: Rewrites) -> bool:
        """Whether a list among a call's arguments comes out as Python's, and not as JSON."""
        history = _history("UCT")
        history[1]["tool_calls"][0]["function"]["arguments"] = {"text": ["Zq0qZ"]}
        return "['Zq0qZ']" in self._text(rewrite(history, how))

    def _shows_thought(self, how: Rewrites, shape: str, **variables: object) -> bool:
        thought = dict.fromkeys(REASONING_KEYS, _THOUGHT)
        history = [{**x, **thought} if x["role"] == "assistant" else x for x in _history(shape)]
        return _THOUGHT in self._text(rewrite(history, how), **variables)

    def _spelt(self, how: Rewrites, shape: str) -> tuple[str, int]:
        history, kinds = _sentinels(_history(shape))
        return self._text(rewrite(history, how)), len(kinds)

    def _plain(self, **variables: object) -> str:
        return self._text(_history("U"), **variables)

    def _text(self, messages: Sequence[Message], **variables: object) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(messages, variables)
        except Exception:  # A template is a program, and can raise anything.
            return ""


def history_with_result(content: object) -> list[Message]:
    *start, result = _history("UCT")
    return [*start, {**result, "content": content}]


def _history(shape: str) -> list[Message]:
    def messages() -> Iterator[Message]:
        waiting: list[str] = []
        for at, letter in enumerate(shape):
            if letter in _ROLES:
                answers = {"tool_call_id": waiting.pop(0)} if waiting else {}
                yield {"role": _ROLES[letter], "content": "Text", **answers}
                continue
            has_text, count = _ANSWERS[letter]
            waiting = [f"call_{at:012}{number}" for number in range(count)]
            function = {"name": "probe", "arguments": {"text": "Text"}}
            calls = [{"id": each, "type": "function", "function": function} for each in waiting]
            said = {"role": "assistant", "content": "Text" if has_text else ""}
            yield {**said, "tool_calls": calls} if calls else said

    return list(messages())


def _sentinels(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """The messages with a numbered sentinel for each text and call, and what each stands for."""
    kinds: list[str] = []

    def sentinel(kind: str) -> str:
        kinds.append(kind)
        return f"Zq{len(kinds) - 1}qZ"

    def call(given: Message) -> Message:
        function = {"name": sentinel(CALL), "arguments": {"text": sentinel(CALL)}}
        return {**given, "function": function}

    # A name tells the model something only where one role has several.
    names = {(x["role"], str(x["name"])) for x in messages if "name" in x and x["role"] != "tool"}
    speakers = Counter(role for role, _ in names)

    def message(given: Message) -> Message:
        if "name" in given and speakers[given["role"]] > 1:
            given = {**given, "name": sentinel("the speakers' names")}
        content, kind = given["content"], _PARTS[given["role"]]
        if isinstance(content, list):
            content = [{**x, "text": sentinel(kind)} if "text" in x else x for x in content]
        elif content.strip():
            content = sentinel(kind)
        calls = (
            {"tool_calls": list(map(call, given["tool_calls"]))} if "tool_calls" in given else {}
        )
        return {**given, "content": content, **calls}

    return list(map(message, messages)), kinds
