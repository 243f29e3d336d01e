"""The checkpoint's tokenizer and chat template, through transformers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any

from xrun.answer.completion import Message
from xrun.answer.tool_parsers import harmony
from xrun.checkpoint import Checkpoint
from xrun.errors import TooLongError, UsageError, XrunError
from xrun.prompt.escaping import Escaper, encoding
from xrun.prompt.messages import for_template
from xrun.prompt.probe import history_with_result
from xrun.prompt.template import ChatTemplate
from xrun.prompt.template_file import read_template
from xrun.prompt.tokenizer_files import load_tokenizer

# Variables of templates that hold the user's text.
_DATA = ("tools", "xml_tools", "python_tools", "documents")
_ANSWER = "An answer that no template holds"
_TURN_MARK = re.compile(r"<\|.+\|>|<end_of_turn>")
# Far more tokens than the text after a cut could merge away from the end of the text before it.
_CUT_MARGIN = 4096
_LEAST_CALL_TOKENS = 3  # its name, and a mark on each side

# Harmony's and Gemma 4's ends of a call, which some releases do not list.
_AWAITING_RESULTS = ("<|call|>", "<|tool_response>")
_HARMONY_TURN_END = "<|return|>"


class Tokenizer:
    """Encodes prompts and decodes answers. Code that comes with a checkpoint is never run.

    It remembers no prompt, so threads may share it.
    """

    def __init__(
        self,
        source: Path | Checkpoint,
        name: str,
        image_token_id: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        """`chat_template` is the file of a template that replaces all of the checkpoint's."""
        self.name, self._template_file = name, chat_template
        self.transformers: Any = load_tokenizer(source, name)
        if chat_template:
            self.transformers.chat_template = read_template(chat_template)
        self._backend = self.transformers.backend_tokenizer
        self._backend.no_truncation()  # Some tokenizer files would cut a long prompt silently.
        self._backend.no_padding()
        self._escaper = Escaper(self._backend, image_token_id)
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = frozenset(index for index, token in added.items() if token.special)
        self._strips_spaces = any(token.lstrip for token in added.values())

    def encode(self, text: str, context: int | None = None, framed: bool = True) -> list[int]:
        """Encode a raw prompt. Control tokens count as such, and BOS appears once if `framed`."""
        self._check(text, context, partial(encoding, self._backend))
        encoded = encoding(self._backend, text, framed)
        tokens: list[int] = encoded.ids
        twice = tokens[:2] == [self.transformers.bos_token_id] * 2
        return tokens[1:] if twice and encoded.special_tokens_mask[0] else tokens

    def encode_chat(
        self,
        messages: Sequence[Message],
        template_kwargs: Mapping[str, Any] | None = None,
        context: int | None = None,
        *,
        opening: bool = True,
        parser: str | None = None,
    ) -> list[int]:
        """Encode messages and the `opening` of the answer. Text in a message stays text.

        `parser` names the form of past calls, where the template has no place for them.
        """
        if context:
            self._check_before_rendering(messages, context)
        escaped = [self._escaper.escape(for_template(message)) for message in messages]
        variables = dict(template_kwargs or {})
        for name in variables.keys() & _DATA:
            variables[name] = self._escaper.escape_data(variables[name])
        text = self._chat.render(escaped, variables, opening, parser)
        self._check(text, context, self._escaper.encode)
        # The template writes BOS itself if the model wants one.
        return self._escaper.encode(text)

    def encode_result(self, content: object) -> list[int]:
        """A short history whose tool returns this content. Empty if the template refuses it."""
        try:
            return self.encode_chat(history_with_result(content), opening=False)
        except XrunError:
            return []

    def _check_before_rendering(self, messages: Sequence[Message], context: int) -> None:
        """An answer's text is not counted, since it may be reasoning that the template drops."""
        calls = sum(len(each.get("tool_calls") or ()) for each in messages)
        least = len(messages) + _LEAST_CALL_TOKENS * calls
        if least > context:
            raise _too_long(least - 1, context)
        contents = (each["content"] for each in messages if each["role"] != "assistant")
        texts = (content.strip() for content in contents if isinstance(content, str))
        self._check("".join(texts), context, partial(encoding, self._backend))

    def _check(self, text: str, context: int | None, encode: Callable[[str], Sized]) -> None:
        """Tokenizing takes 200 bytes a character, so a long text is tried by growing prefixes."""
        if not text.isascii() and (lone := re.search("[\ud800-\udfff]", text)):
            raise UsageError(
                f"The prompt holds a lone surrogate, {lone[0]!r}, which is not a character. "
                "Decode the text with its real encoding."
            )
        size = 6 * (context + _CUT_MARGIN) if context else len(text)
        while context and size < len(text):
            # Such a token swallows any number of spaces before it.
            prefix = text[:size].rstrip() if self._strips_spaces else text[:size]
            if (least := len(encode(prefix)) - _CUT_MARGIN) >= context:
                raise _too_long(least, context)
            size *= 2

    def boundary(
        self,
        prompt: Sequence[int],
        messages: Sequence[Message],
        template_kwargs: Mapping[str, Any],
        parser: str | None = None,
    ) -> int:
        """How many tokens of the encoded `messages` stand before the assistant's turn."""
        history = self.encode_chat(messages, template_kwargs, opening=False, parser=parser)
        # A token can span the join, and a template can end a closed conversation in its own way.
        pairs = enumerate(zip(history, prompt, strict=False))
        return next((at for at, (a, b) in pairs if a != b), min(len(history), len(prompt)))

    @property
    def template(self) -> str:
        """The source of the chat template, or of all of them where there are several."""
        return self._chat.source

    @property
    def _chat(self) -> ChatTemplate:
        loaded = self.transformers
        tokens = loaded.special_tokens_map
        return ChatTemplate(loaded.chat_template, tokens, self.name, self._template_file)

    def template_reads(self, variable: str) -> bool:
        return self._chat.reads(variable)

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._backend.token_to_id(spelling)
        return token

    def decode(self, tokens: Iterable[int]) -> str:
        """Decode without control tokens, or ids from the padding beyond the vocabulary."""
        text: str = self._backend.decode(list(tokens), skip_special_tokens=True)
        return text

    def spell(self, tokens: Iterable[int]) -> str:
        """Decode with the control tokens, as a raw prompt would have them."""
        text: str = self._backend.decode(list(tokens), skip_special_tokens=False)
        return text

    def piece(self, token: int) -> str | None:
        """The vocabulary's entry for a token, or None for a token that `decode` leaves out."""
        return None if token in self._special_ids else self._backend.id_to_token(token)

    def stop_ids(
        self, config: Mapping[str, Any], generation_config: Mapping[str, Any]
    ) -> frozenset[int]:
        """Every end-of-sequence id. Checkpoints spread them over four places that disagree."""
        found = [self.transformers.eos_token_id, self._turn_end()]
        found += map(self.token_id, _AWAITING_RESULTS)
        for source in (config, config.get("text_config") or {}, generation_config):
            value = source.get("eos_token_id")
            found += value if isinstance(value, list) else [value]
            found.append(source.get("eod_token_id"))  # the end of a document
        ids = frozenset(token for token in found if isinstance(token, int) and token >= 0)
        if None in map(self.token_id, (harmony.START, harmony.CHANNEL, harmony.MESSAGE)):
            return ids
        # In Harmony a turn has several messages, whatever a template or a config says of their end.
        turn_end = self.token_id(_HARMONY_TURN_END)
        return ids if turn_end is None else ids - {self.token_id(harmony.END)} | {turn_end}

    def _turn_end(self) -> int | None:
        """The control token that closes an answer in the template. Fine-tunes often list none."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER}]
        try:
            after = self._chat.render(turns, {}, opening=False).partition(_ANSWER)[2]
        except XrunError:  # A prompt that needs the template will report it.
            return None
        for token in self._escaper.encode(after.encode(errors="replace").decode()):
            # Not every tokenizer calls its control tokens special.
            if token in self._special_ids or _TURN_MARK.fullmatch(self.piece(token) or ""):
                return token
        return None


def _too_long(least: int, context: int) -> TooLongError:
    return TooLongError(
        f"The prompt has more than {least} tokens, and the context holds {context}, "
        "answer included.\n"
        "Shorten the prompt, or raise --max-model-len if the model allows it."
    )
