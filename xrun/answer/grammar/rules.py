"""Writes a grammar in llguidance's Lark, a rule at a time."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from xrun.answer.grammar.schema import json_rule

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(text: str) -> str:
    """A regular expression for just this text."""
    return re.sub(r"[][\\/.^$|?*+(){}]", r"\\\g<0>", text)


def without(text: str) -> str:
    return f"~/(?s:.*){pattern(text)}(?s:.*)/"


class Rules:
    """Each method gives the name of what it adds. `token_id` finds a tag's control token."""

    def __init__(self, token_id: Callable[[str], int | None]) -> None:
        self.token_id = token_id
        self._names: dict[tuple[str, str], str] = {}

    def tag(self, spelling: str) -> str:
        """llguidance never takes a control token for text."""
        if (token := self.token_id(spelling)) is not None:
            return f"<[{token}]>"
        return literal(spelling) if spelling else ""

    def either(self, options: Iterable[str]) -> str:
        return self._add("rule", " | ".join(options))

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._add("rule", json_rule(schema))

    def terminal(self, body: str) -> str:
        return self._add("TERMINAL", body)

    def up_to(self, text: str, before: str) -> str:
        """What the terminal `before` allows, to the end of the first `text` in it."""
        return self._add("lazy", f"{before} {literal(text)}")

    def grammar(self, start: str) -> str:
        rules = (
            f"{name}{'[lazy]' * (kind == 'lazy')}: {body}"
            for (kind, body), name in self._names.items()
        )
        return "\n".join([f"start: {start}", *rules])

    def _add(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")
