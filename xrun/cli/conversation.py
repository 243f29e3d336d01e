"""A conversation on a terminal."""

import sys
from contextlib import suppress
from io import TextIOWrapper
from typing import TYPE_CHECKING

from xrun.cli.answer import print_answer
from xrun.cli.options import parse_text
from xrun.cli.terminal import OutputError, Terminal
from xrun.errors import IncompleteError, RunError, UsageError
from xrun.text.messages import Message
from xrun.text.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM

_PROMPT = "> "


class Conversation:
    def __init__(self, llm: "LLM", settings: Settings, terminal: Terminal, as_json: bool) -> None:
        self.llm = llm
        self.settings = settings
        self.terminal = terminal
        self.as_json = as_json
        self.messages: list[Message] = []  # Whole exchanges: a question, then its answer.

    def run(self) -> None:
        # A template that refuses these settings would refuse every turn, so find out now.
        self.llm.encode("Hello", **vars(self.settings))
        self.llm.load_weights()
        _prepare_input()
        self.terminal.note("Ctrl-C stops an answer. Ctrl-D leaves.")
        while True:
            try:
                if question := self._read().strip():
                    self.ask(question)
            except EOFError:
                self.terminal.show("\n")
                return
            except KeyboardInterrupt:
                self.terminal.show("\n")
            except OutputError:
                raise
            except (UsageError, RunError, IncompleteError) as error:
                self.terminal.report(error)

    def ask(self, question: str) -> None:
        """Answer one turn. An answer that is cut short stays in the history as far as it got."""
        messages = self._fit([*self.messages, {"role": "user", "content": question}])
        stream = self.llm.stream(messages, **vars(self.settings))
        if dropped := (len(self.messages) + 1 - len(messages)) // 2:
            oldest = "exchange" if dropped == 1 else f"{dropped} exchanges"
            self.terminal.warn(
                f"Dropped the oldest {oldest} to fit the context of "
                f"{self.llm.plan.max_model_len} tokens."
            )
        try:
            print_answer(self.llm, stream, self.terminal, self.as_json)
        finally:
            if (
                stream.text
                or stream.reasoning
                or (stream.completion and not stream.completion.error)
            ):
                self.messages = [*messages, stream.message]
        self.terminal.show("\n")

    def _fit(self, messages: list[Message]) -> list[Message]:
        """Drop the oldest exchanges until the answer has room."""
        context = self.llm.plan.max_model_len
        room = max(1, min(self.settings.token_limit or 2048, context // 4))
        while len(messages) > 1:
            if len(self.llm.encode(messages, **vars(self.settings))) + room <= context:
                break
            messages = messages[2:]
        return messages

    def _read(self) -> str:
        if sys.stdout is not None and sys.stdout.isatty():
            return parse_text(input(_PROMPT))
        self.terminal.show(_PROMPT)  # input() would write it among the answers.
        return parse_text(input())


def _prepare_input() -> None:
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # One stray byte must not end the talk.
    with suppress(ImportError):
        import readline

        # A pasted block then arrives as one message, and not as one for each line.
        readline.parse_and_bind("set enable-bracketed-paste on")
