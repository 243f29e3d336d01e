"""Turns of a conversation: fitting them to the context, answering, and keeping them."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from xrun.answer.completion import Completion, Message
from xrun.cli.chat.answer import OutputStyle, print_answer
from xrun.cli.chat.session import Session, exchange_starts
from xrun.cli.terminal import Terminal
from xrun.engine.interrupts import deferring_interrupt
from xrun.errors import TooLongError
from xrun.prompt.chat_model import ChatModel
from xrun.prompt.history import leading_system
from xrun.settings import Settings


@dataclass
class Conversation:
    llm: ChatModel
    settings: Settings
    terminal: Terminal
    form: OutputStyle
    session: Session

    def __post_init__(self) -> None:
        self.completions: list[Completion] = []
        self._dropped = 0
        if self.settings.system is not None:
            self.session.set_system(self.settings.system)
            self.settings = replace(self.settings, system=None)

    def answer(
        self, new: list[Message], *, keep: int | None = None, settings: Settings | None = None
    ) -> None:
        """Answer `new`, after the first `keep` turns or all of them.

        An answer that is stopped is kept as far as it got, unless it would replace another.
        If none comes, nothing changes.
        """
        keep = len(self.session.turns) if keep is None else keep
        messages, dropped = self.fit([*self.session.turns[:keep], *new])
        prepared = self.llm.prepare(messages, settings or self.settings)
        if dropped > self._dropped:
            oldest = "exchange" if dropped == 1 else f"{dropped} exchanges"
            kept = f" {self.session.path} keeps everything." if self.session.path else ""
            context = self.llm.info.context
            self.terminal.warn(
                f"Dropped the oldest {oldest} to fit the context of {context} tokens.{kept}"
            )
        self._dropped = dropped
        stream = self.llm.start(prepared)
        try:
            print_answer(self.llm, stream, self.terminal, self.form)
        finally:
            if completion := stream.completion:
                self.completions.append(completion)
            answered = stream.text or (completion and completion.tool_calls)
            begun = stream.reasoning or (completion and not completion.error)
            # An old answer gives way only to a real one that came to its end.
            replaces = keep < len(self.session.turns)
            finished = completion and not completion.error
            if (answered and finished) if replaces else (answered or begun):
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

    def fit(self, turns: list[Message]) -> tuple[list[Message], int]:
        """The newest exchanges that leave the answer room, and how many are left out."""
        context = self.llm.info.context
        room = max(1, min(self.settings.token_limit or 2048, context // 4))
        # Every leading instruction stays, though only the first is the session's system message.
        leading = leading_system(turns[:-1])
        head, turns = [*self.session.head, *leading], turns[len(leading) :]
        starts = exchange_starts(turns)

        def fits(start: int) -> bool:
            try:
                return self.llm.count([*head, *turns[start:]], self.settings) + room <= context
            except TooLongError:
                return False

        # Search from the newest, so that the cost follows what is kept. The last always stays.
        dropped = len(starts) - 1
        while dropped:
            further = max(0, dropped - 7 * (len(starts) - dropped))
            if not fits(starts[further]):
                dropped = bisect_left(starts, True, further + 1, dropped, key=fits)
                break
            dropped = further
        return [*head, *turns[starts[dropped] :]], dropped
