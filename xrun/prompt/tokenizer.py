"""The checkpoint's tokenizer and chat template, through transformers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from xrun.answer.completion import Message
from xrun.errors import ModelError, TooLongError, UsageError, XrunError, first_line
from xrun.prompt.escaping import Escaper
from xrun.prompt.messages import for_template
from xrun.prompt.tokenizer_files import load_tokenizer

# Arguments of apply_chat_template itself, which would never reach the template as variables.
_RESERVED = frozenset(
    {"conversation", "messages", "chat_template", "tokenize", "add_generation_prompt"}
)
_ANSWER = "An answer that no template holds"
_TURN_MARK = re.compile(r"<\|.+\|>|<end_of_turn>")
# Far more tokens than the text after a cut could merge away from the end of the text before it.
_CUT_MARGIN = 4096


class Tokenizer:
    """Encodes prompts and decodes answers. Code that comes with a checkpoint is never run."""

    def __init__(self, folder: Path, name: str, image_token_id: int | None = None) -> None:
        self.name = name
        self.transformers: Any = load_tokenizer(folder, name)
        self._backend = self.transformers.backend_tokenizer
        self._backend.no_truncation()  # Some tokenizer files would cut a long prompt silently.
        self._backend.no_padding()
        self._escaper = Escaper(self._backend, image_token_id)
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = frozenset(index for index, token in added.items() if token.special)
        self._strips_spaces = any(token.lstrip for token in added.values())

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """Encode a raw prompt. Control tokens in it count as such, and BOS appears once."""
        self._check(text, context, self._backend.encode)
        encoding = self._backend.encode(text)
        tokens: list[int] = encoding.ids
        twice = tokens[:2] == [self.transformers.bos_token_id] * 2
        return tokens[1:] if twice and encoding.special_tokens_mask[0] else tokens

    def encode_chat(
        self,
        messages: Sequence[Message],
        template_kwargs: Mapping[str, Any] | None = None,
        context: int | None = None,
        *,
        opening: bool = True,
    ) -> list[int]:
        """Encode messages and the `opening` of the answer. Text in a message stays text."""
        escaped = [self._escaper.escape(for_template(message)) for message in messages]
        variables = dict(template_kwargs or {})
        if "tools" in variables:
            variables["tools"] = self._escaper.escape_data(variables["tools"])
        text = self._render(escaped, variables, opening)
        self._check(text, context, self._escaper.encode)
        # The template writes BOS itself if the model wants one.
        return self._escaper.encode(text)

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
                raise TooLongError(
                    f"The prompt has more than {least} tokens, and the context holds {context}, "
                    "answer included.\n"
                    "Shorten the prompt, or raise --max-model-len if the model allows it."
                )
            size *= 2

    def boundary(
        self, prompt: Sequence[int], messages: Sequence[Message], template_kwargs: Mapping[str, Any]
    ) -> int:
        """How many tokens of the encoded `messages` stand before the assistant's turn."""
        history = self.encode_chat(messages, template_kwargs, opening=False)
        # A token can span the join, and a template can end a closed conversation in its own way.
        pairs = enumerate(zip(history, prompt, strict=False))
        return next((at for at, (a, b) in pairs if a != b), min(len(history), len(prompt)))

    @property
    def template(self) -> str:
        """The source of the chat template, or of all of them where there are several."""
        source = self.transformers.chat_template or ""
        return "\n".join(source.values()) if isinstance(source, dict) else str(source)

    def template_reads(self, variable: str) -> bool:
        return variable in self.template

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._backend.token_to_id(spelling)
        return token

    def decode(self, tokens: Iterable[int]) -> str:
        """Decode without control tokens, or ids from the padding beyond the vocabulary."""
        text: str = self._backend.decode(list(tokens), skip_special_tokens=True)
        return text

    def piece(self, token: int) -> str | None:
        """The vocabulary's entry for a token, or None for a token that `decode` leaves out."""
        return None if token in self._special_ids else self._backend.id_to_token(token)

    def stop_ids(
        self, config: Mapping[str, Any], generation_config: Mapping[str, Any]
    ) -> frozenset[int]:
        """Every end-of-sequence id. Checkpoints spread them over four places that disagree."""
        found = [self.transformers.eos_token_id, self._turn_end()]
        for source in (config, config.get("text_config") or {}, generation_config):
            value = source.get("eos_token_id")
            found += value if isinstance(value, list) else [value]
            found.append(source.get("eod_token_id"))  # the end of a document
        return frozenset(token for token in found if isinstance(token, int) and token >= 0)

    def _turn_end(self) -> int | None:
        """The control token that closes an answer in the template. Fine-tunes often list none."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER}]
        try:
            after = self._render(turns, {}, opening=False).partition(_ANSWER)[2]
        except XrunError:  # A prompt that needs the template will report it.
            return None
        for token in self._escaper.encode(after.encode(errors="replace").decode()):
            # Not every tokenizer calls its control tokens special.
            if token in self._special_ids or _TURN_MARK.fullmatch(self.piece(token) or ""):
                return token
        return None

    def _render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], opening: bool
    ) -> str:
        from jinja2 import TemplateSyntaxError

        if not self.transformers.chat_template:
            raise UsageError(
                f"{self.name} has no chat template, so it is probably a base model.\n"
                "Use --raw to continue plain text, or choose an instruction-tuned model."
            )
        if any("tool_calls" in each for each in messages) and not self.template_reads("tool_calls"):
            raise UsageError(
                f"The chat template of {self.name} would leave out the tool calls in the messages."
                "\nChoose a model that calls tools, or write the calls as text."
            )
        if reserved := sorted(_RESERVED & variables.keys()):
            raise UsageError(f"The chat template's arguments cannot set {', '.join(reserved)}.")
        try:
            text: str = self.transformers.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opening, **variables
            )
        except TemplateSyntaxError as error:
            raise ModelError(
                f"The chat template of {self.name} is damaged at line {error.lineno}: "
                f"{error.message}\nFetch the model again, or use --raw."
            ) from error
        except Exception as error:  # A template is a program, and can raise anything.
            fix = "Change the messages, --system or --default-chat-template-kwargs."
            if any(isinstance(message.get("content"), list) for message in messages):
                fix += " Images need a user's message, and a template that shows them."
            if "reasoning_effort" in variables and "effort" in str(error).lower():
                fix = "Give --reasoning-effort a level that the template knows, or leave it out."
            raise UsageError(
                f"The chat template of {self.name} refused the request: {first_line(error)}\n{fix}"
            ) from error
        return text
