"""A prompt's images: taken out for the chat template, and put back as tokens and patches."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from xrun.answer.completion import Message
from xrun.checkpoint import Checkpoint
from xrun.engine.request import Image
from xrun.errors import TooLongError, UsageError
from xrun.io.image_files import ImageFile, read_image
from xrun.plan import Plan
from xrun.prompt.images.parts import ContentPart, convert_images
from xrun.prompt.messages import joined_texts
from xrun.prompt.tokenizer import Tokenizer
from xrun.sizes import counted

if TYPE_CHECKING:
    from xrun.prompt.images.patches import ImageReader

_FEWER_IMAGES = "Give fewer pages, lower --max-image-pixels, or raise --max-model-len."


class ImagePrompts:
    """Needs no tower: `plan` is asked only what holds with one and without."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, tokenizer: Tokenizer | None = None
    ) -> None:
        self._checkpoint, self._plan, self._tokenizer = checkpoint, plan, tokenizer

    def require_support(self) -> None:
        if not self._plan.takes_images:
            raise UsageError(f"{self._plan.model} reads only text: {self._checkpoint.no_vision}")

    def read(self, source: object, fetch: bool) -> ImageFile:
        self.require_support()
        return read_image(source, fetch=fetch)

    def extract(
        self, messages: Sequence[Message], fetch: bool, context: int | None = None
    ) -> tuple[list[Message], list[ImageFile]]:
        """Return the messages with an empty image part for each page, and the files in order.

        Images that overfill a `context` are refused before the rest of them are decoded.
        """
        files: list[ImageFile] = []
        tokens = 0

        def pages(source: object, is_result: bool) -> list[ContentPart]:
            nonlocal tokens
            if is_result and not self._plan.takes_images:
                raise UsageError("This model reads only text.")
            if is_result and not self._shows_results:
                raise UsageError("The chat template shows no image in a tool's result.")
            file = self.read(source, fetch)
            lengths = self._lengths([file])
            if context and tokens >= context:
                raise TooLongError(
                    f"With {counted(len(files), 'image')} the prompt has more than {tokens} "
                    f"tokens, and the context holds {context}, answer included.\n{_FEWER_IMAGES}",
                    code="context_length_exceeded",
                )
            tokens += sum(lengths)
            files.append(file)
            return [{"type": "image"}] * len(lengths)

        return list(map(_with_texts_joined, convert_images(list(messages), pages))), files

    @cached_property
    def _shows_results(self) -> bool:
        """Whether the template writes the image token for an image in a tool's result."""
        if not self._tokenizer:
            return True
        return self._plan.image_token_id in self._tokenizer.encode_result([{"type": "image"}])

    def expand(
        self, tokens: list[int], files: Sequence[ImageFile], raw: bool
    ) -> tuple[list[int], list[int]]:
        """Return the tokens with every image at its full length, and where each starts."""
        if not files:
            return tokens, []
        pages = len(self._lengths(files))
        places = sum(token == self._plan.image_token_id for token in tokens)
        if pages != places:
            counts = f"Images: {pages}. Image tokens in the prompt: {places}."
            raise UsageError(
                f"{counts}\nA raw prompt needs the model's image token once for each image."
                if raw
                else f"{counts}\nPut images in the user's messages. If they are there, the chat "
                f"template of {self._plan.model} does not show images: fetch it again."
            )
        return self._repeat_placeholders(tokens, files)

    def expanded_length(self, beginning: list[int], files: Sequence[ImageFile]) -> int:
        """The length that the beginning of a prompt has once expanded."""
        return len(self._repeat_placeholders(beginning, files)[0] if files else beginning)

    def images(self, files: Sequence[ImageFile], starts: Sequence[int]) -> tuple[Image, ...]:
        pages = [page for file in files for page in self._reader.read(file, cut=True)[1]]
        return tuple(
            Image(start, page.pixels, page.grid, page.key)
            for start, page in zip(starts, pages, strict=True)
        )

    def _lengths(self, files: Sequence[ImageFile]) -> list[int]:
        return [
            self._plan.image_tokens(grid) for file in files for grid in self._reader.read(file)[0]
        ]

    def _repeat_placeholders(
        self, tokens: list[int], files: Sequence[ImageFile]
    ) -> tuple[list[int], list[int]]:
        opening = self._token_id("vision_start_token_id", "image_start_token_id", "im_start_id")
        closing = self._token_id("vision_end_token_id", "image_end_token_id", "im_end_id")
        lengths = iter(self._lengths(files))
        expanded: list[int] = []
        starts: list[int] = []
        for at, token in enumerate(tokens):
            if token != self._plan.image_token_id:
                expanded.append(token)
                continue
            # Some copies of HunyuanOCR's template leave out the tokens around an image.
            if opening is not None and expanded[-1:] != [opening]:
                expanded.append(opening)
            starts.append(len(expanded))
            expanded += [token] * next(lengths)
            if closing is not None and tokens[at + 1 : at + 2] != [closing]:
                expanded.append(closing)
        return expanded, starts

    def _token_id(self, *keys: str) -> int | None:
        """From config.json, because some copies of a tokenizer do not name these tokens."""
        config = self._checkpoint.config
        return next((config[key] for key in keys if isinstance(config.get(key), int)), None)

    @cached_property
    def _reader(self) -> "ImageReader":
        from xrun.prompt.images.patches import ImageReader, Patcher

        plan = self._plan
        assert plan.image_layout
        return ImageReader(Patcher(self._checkpoint, plan.image_layout, plan.max_image_pixels))


def _with_texts_joined(message: Message) -> Message:
    """A note for an image may stand beside other text."""
    if isinstance(message["content"], str):
        return message
    return {**message, "content": joined_texts(message["content"])}


def too_long(plan: Plan, tokens: int, images: int) -> UsageError:
    if not images:
        return plan.too_long(tokens)
    return UsageError(
        f"With {counted(images, 'image')} the prompt has {tokens} tokens, and the context "
        f"holds {plan.max_model_len}, answer included.\n{_FEWER_IMAGES}",
        code="context_length_exceeded",
    )
