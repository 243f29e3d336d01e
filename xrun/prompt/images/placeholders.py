"""Extracts images before the chat template runs, then adds their placeholder tokens and patches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from xrun.answer.completion import Message
from xrun.checkpoint import Checkpoint
from xrun.engine.request import Image
from xrun.errors import UsageError, XrunError, too_long
from xrun.io.image_files import ImageFile
from xrun.plan import Plan
from xrun.prompt.images.parts import ContentPart, convert_images, load_image
from xrun.prompt.messages import joined_texts
from xrun.prompt.probe import sample_history
from xrun.prompt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from xrun.prompt.images.patches import ImageReader


class ImagePrompts:
    """Turns a prompt's images into tokens and patches, even if `plan` has no vision tower yet."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._plan, self._tokenizer = checkpoint, plan, tokenizer

    def require_support(self) -> None:
        if not self._plan.takes_images:
            raise UsageError(f"{self._plan.model} reads only text: {self._checkpoint.no_vision}")

    def read(self, source: object, fetch: bool) -> ImageFile:
        self.require_support()
        return load_image(source, fetch)

    def extract(
        self, messages: Sequence[Message], fetch: bool, context: int | None = None
    ) -> tuple[list[Message], list[ImageFile]]:
        """Return the messages with an empty image part for each page, and the files in order.

        Once the images exceed `context` tokens, the prompt is rejected without decoding the rest.
        """
        files: list[ImageFile] = []
        tokens = 0

        def pages(source: object, is_result: bool) -> list[ContentPart]:
            nonlocal tokens
            if is_result and not self._plan.takes_images:
                raise UsageError("This model reads only text.")
            if is_result and not self._template_shows_result_images:
                raise UsageError("The chat template shows no image in a tool's result.")
            file = self.read(source, fetch)
            lengths = self._lengths(file)
            if context and tokens >= context:
                raise too_long(tokens, context, len(files), is_prefix=True)
            tokens += sum(lengths)
            files.append(file)
            return [{"type": "image"}] * len(lengths)

        converted = convert_images(list(messages), pages)
        for at, message in enumerate(converted):
            # A text note that replaced an image may be next to another text part, so join them.
            if isinstance(message["content"], list):
                converted[at] = {**message, "content": joined_texts(message["content"])}
        return converted, files

    @cached_property
    def _template_shows_result_images(self) -> bool:
        question, call, result = sample_history("UCT")
        history = [question, call, {**result, "content": [{"type": "image"}]}]
        try:
            return self._plan.image_token_id in self._tokenizer.encode_chat(history, opening=False)
        except XrunError:
            return False

    def expand(
        self, tokens: list[int], files: Sequence[ImageFile], raw: bool
    ) -> tuple[list[int], list[int]]:
        """Repeat each image's placeholder once for each of its tokens.

        Also return the start indices.
        """
        if not files:
            return tokens, []
        lengths = [length for file in files for length in self._lengths(file)]
        placeholders = sum(token == self._plan.image_token_id for token in tokens)
        if len(lengths) != placeholders:
            counts = f"Images: {len(lengths)}. Image tokens in the prompt: {placeholders}."
            raise UsageError(
                f"{counts}\nA raw prompt needs the model's image token once for each image."
                if raw
                else f"{counts}\nPut images in the user's messages. If they are there, the chat "
                f"template of {self._plan.model} does not show images: fetch it again."
            )
        opening = self._token_id("vision_start_token_id", "image_start_token_id", "im_start_id")
        closing = self._token_id("vision_end_token_id", "image_end_token_id", "im_end_id")
        expanded: list[int] = []
        starts: list[int] = []
        for at, token in enumerate(tokens):
            if token != self._plan.image_token_id:
                expanded.append(token)
                continue
            # Some copies of HunyuanOCR's chat template omit the image start and end tokens.
            if opening is not None and expanded[-1:] != [opening]:
                expanded.append(opening)
            length = lengths[len(starts)]
            starts.append(len(expanded))
            expanded += [token] * length
            if closing is not None and tokens[at + 1 : at + 2] != [closing]:
                expanded.append(closing)
        return expanded, starts

    def images(self, files: Sequence[ImageFile], starts: Sequence[int]) -> tuple[Image, ...]:
        pages = [page for file in files for page in self._reader.read(file, cut=True)[1]]
        return tuple(replace(page, start=at) for page, at in zip(pages, starts, strict=True))

    def _lengths(self, file: ImageFile) -> list[int]:
        grids, _ = self._reader.read(file)
        return list(map(self._plan.image_tokens, grids))

    def _token_id(self, *keys: str) -> int | None:
        """Read an image delimiter's token id from config.json, as tokenizers may not name it."""
        config = self._checkpoint.config
        return next((config[key] for key in keys if isinstance(config.get(key), int)), None)

    @cached_property
    def _reader(self) -> "ImageReader":
        from xrun.prompt.images.patches import ImageReader, Patcher

        plan = self._plan
        assert plan.image_layout
        return ImageReader(Patcher(self._checkpoint, plan.image_layout, plan.max_image_pixels))
