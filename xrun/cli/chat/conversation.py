"""Turns of a conversation: fitting them to the context, answering, and keeping them."""

from bisect import bisect_left
from dataclasses import replace
from typing import TYPE_CHECKING

from xrun.answer.completion import Message
from xrun.cli.chat.answer import OutputStyle, print_answer
from xrun.cli.chat.session import Session, exchange_starts
from xrun.cli.terminal import Terminal
from xrun.engine.interrupts import deferring_interrupt
from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.answer.completion import Completion
    from xrun.api import LLM


class Conversation:
    def __init__(
        self,
        llm: "LLM",
        settings: Settings,
        terminal: Terminal,
        form: OutputStyle,
        session: Session,
    ) -> None:
        self.llm = llm
        self.settings = replace(settings, system=None)
        self.terminal = terminal
        self.form = form
        self.session = session
        self.completions: list[Completion] = []
        self._dropped = 0
        if settings.system is not None:
            session.set_system(settings.system)

    def answer(
        self, new: list[Message], *, keep: int | None = None, settings: Settings | None = None
    ) -> None:
        """Answer `new`, after the first `keep` turns or all of them.

        An answer that is cut short is kept as far as it got. If none comes, nothing changes.
        """
        keep = len(self.session.turns) if keep is None else keep
        messages = self._fit([*self.session.turns[:keep], *new])
        stream = self.llm.stream(messages, **vars(settings or self.settings))
        try:
            print_answer(self.llm, stream, self.terminal, self.form)
        finally:
            if completion := stream.completion:
                self.completions.append(completion)
            answered = stream.text or (completion and completion.tool_calls)
            begun = stream.reasoning or (completion and not completion.error)
            # An old answer gives way only to a real one.
            if answered or (begun and keep == len(self.session.turns)):
                self.session.truncate(keep)
                self.session.extend([*new, completion.message if completion else stream.message])
                self.save()

    def save(self) -> None:
        # Stopped between the write and its record, a session would add the same turn twice.
        with deferring_interrupt():
            raced = self.session.save()
        if raced:
            self.terminal.warn(
                f"Another run changed {self.session.path}. It now holds the turns of both."
            )

    def _fit(self, turns: list[Message]) -> list[Message]:
        """Leave out the oldest exchanges until the answer has room. The session keeps them."""
        context = self.llm.plan.max_model_len
        room = max(1, min(self.settings.token_limit or 2048, context // 4))
        head, starts = self.session.head, exchange_starts(turns)

        def length(start: int) -> int:
            return len(self.llm.encode([*head, *turns[start:]], **vars(self.settings)))

        dropped = 0
        if len(starts) > 1 and length(0) + room > context:
            if (least := length(starts[-1])) >= context:
                raise self.llm.plan.too_long(least)
            dropped = bisect_left(starts[:-1], True, key=lambda at: length(at) + room <= context)
        if dropped > self._dropped:
            oldest = "exchange" if dropped == 1 else f"{dropped} exchanges"
            kept = f" {self.session.path} keeps everything." if self.session.path else ""
            self.terminal.warn(
                f"Dropped the oldest {oldest} to fit the context of {context} tokens.{kept}"
            )
        self._dropped = dropped
        return [*head, *turns[starts[dropped] :]]
