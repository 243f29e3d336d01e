"""Finds what a chat template can show, by rendering histories whose every part is a sentinel."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from xrun.answer.completion import Message
from xrun.answer.tools import CallFormat
from xrun.prompt.history import CLOSE_THOUGHT, OPEN_THOUGHT, Rewrites, leading_system, rewrite
from xrun.prompt.messages import REASONING_KEYS

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
CALL = "a tool call"
_PARTS = {
    "system": "a system message",
    "user": "a message of the user",
    "assistant": "the text of an earlier answer",
    "tool": "a tool result",
}
_SENTINEL = re.compile(r"Zq(\d+)qZ")
_THOUGHT = "ZqThoughtqZ"
# The letters that spell a history.
_ROLES = {"S": "system", "U": "user", "T": "tool"}
# An assistant's message, by whether it has text and how many calls it makes.
_ANSWERS = {"A": (True, 0), "C": (False, 1), "P": (False, 2), "B": (True, 1)}


class Probe:
    """One template under one set of variables."""

    def __init__(self, render: Render, has_tools: bool, call_format: CallFormat | None) -> None:
        self._render, self._has_tools, self._call_format = render, has_tools, call_format

    @cached_property
    def rewrites(self) -> Rewrites:
        """Each choice builds on those before it, and is the least that shows every part."""
        how = Rewrites(call_format=self._call_format)
        how = self._choose(how, ["UAU"], {"content_as_parts": True})
        how = self._choose(how, ["UU", "UAAU"], {"join_same_roles": True})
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
        how = self._choose(how, ["UPTTAU"], {"one_call_a_message": True})
        places = [{"text_beside_calls": place} for place in ("apart", "in_content")]
        how = self._choose(how, ["UBTBTAU"], *places)
        how = self._choose(how, ["UCTU"], {"answer_after_results": True})
        shapes = ["SU", "SUAU", *(["SUCT"] if self._has_tools and self._shows(how, "UCT") else [])]
        how = self._choose(how, shapes, {"system_in_first_question": True})
        how = self._choose(how, ["SSU"], {"join_leading_system": True}, unlike="SUU")
        return self._choose(how, ["SUASSU", "UAUS"], {"late_system_as_user": True}, in_place=True)

    @cached_property
    def decides_on_reasoning(self) -> bool:
        """Whether the template shows past reasoning anywhere, or takes it out of the content."""
        for shape in ("UAU", "UA", "UCT"):
            history = [
                {**each, **dict.fromkeys(REASONING_KEYS, _THOUGHT)} for each in _history(shape)
            ]
            if _THOUGHT in self._text(rewrite(history, self.rewrites), preserve_thinking=True):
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
    def efforts(self) -> list[str]:
        """The levels that the template tells from one that does not exist."""
        if self._call_format == "harmony":  # Its template passes on any word.
            return ["low", "medium", "high"]
        unknown, *texts = (self._plain(reasoning_effort=each) for each in ("unknown", *EFFORTS))
        known = [
            each for each, text in zip(EFFORTS, texts, strict=True) if text not in ("", unknown)
        ]
        # Where any word is let pass, the default looks like an unknown level.
        return [*known, "medium"] if known and unknown else known

    def left_out(self, messages: Sequence[Message]) -> list[str]:
        """The kinds of part that the prompt of these messages lacks."""
        history, kinds = _sentinels(messages)
        text = self._text(rewrite(history, self.rewrites))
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

    def message(given: Message) -> Message:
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
