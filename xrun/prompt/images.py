"""A prompt's images: taken out for the chat template, and put back as tokens and patches."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from xrun.answer.completion import Message
from xrun.checkpoint import Checkpoint
from xrun.engine.request import Image
from xrun.errors import UsageError
from xrun.images.parts import ContentPart, has_images, part_source
from xrun.images.source import ImageFile, read_image
from xrun.plan import Plan
from xrun.prompt.placeholders import Placeholders
from xrun.sizes import counted

if TYPE_CHECKING:
    from xrun.images.patches import ImageReader


class ImagePrompts:
    """Needs no tower: `plan` is asked only what holds with one and without."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        self._checkpoint, self._plan = checkpoint, plan

    def require_support(self) -> None:
        if not self._plan.takes_images:
            raise UsageError(
                f"{self._plan.model} reads only text.\n"
                "For images, choose a model with a vision tower, such as tencent/HunyuanOCR."
            )

    def read(self, source: object, fetch: bool) -> ImageFile:
        self.require_support()
        return read_image(source, fetch=fetch)

    def extract(
        self, messages: Sequence[Message], fetch: bool
    ) -> tuple[list[Message], list[ImageFile]]:
        """Return the messages with an empty image part for each page, and the files in order."""
        plain, files = [], []
        for message in messages:
            if has_images([message]):
                parts: list[ContentPart] = []
                for part in message["content"]:
                    if (source := part_source(part)) is None:
                        parts.append(part)
                    else:
                        files.append(self.read(source, fetch))
                        parts += [{"type": "image"}] * len(self._reader.read(files[-1])[0])
                message = {**message, "content": parts}
            plain.append(message)
        return plain, files

    def expand(
        self, tokens: list[int], files: Sequence[ImageFile], raw: bool
    ) -> tuple[list[int], list[int]]:
        """Return the tokens with every image at its full length, and where each starts."""
        if not files:
            return tokens, []
        pages, places = len(self._lengths(files)), tokens.count(self._placeholders.image)
        if pages != places:
            counts = f"Images: {pages}. Image tokens in the prompt: {places}."
            raise UsageError(
                f"{counts}\nA raw prompt needs the model's image token once for each image."
                if raw
                else f"{counts}\nPut images in the user's messages. If they are there, the chat "
                f"template of {self._plan.model} does not show images: fetch it again."
            )
        return self._placeholders.expand(tokens, self._lengths(files))

    def expanded_length(self, beginning: list[int], files: Sequence[ImageFile]) -> int:
        """The length that the beginning of a prompt has once expanded."""
        if not files:
            return len(beginning)
        return len(self._placeholders.expand(beginning, self._lengths(files))[0])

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

    @cached_property
    def _placeholders(self) -> Placeholders:
        assert self._plan.image_token_id is not None
        return Placeholders.from_config(self._plan.image_token_id, self._checkpoint.config)

    @cached_property
    def _reader(self) -> "ImageReader":
        from xrun.images.patches import ImageReader, Patcher

        plan = self._plan
        assert plan.image_layout
        return ImageReader(Patcher(self._checkpoint, plan.image_layout, plan.max_image_pixels))


def too_long(plan: Plan, tokens: int, images: int) -> UsageError:
    if not images:
        return plan.too_long(tokens)
    return UsageError(
        f"With {counted(images, 'image')} the prompt has {tokens} tokens, and the context "
        f"holds {plan.max_model_len}, answer included.\n"
        "Give fewer pages, lower --max-image-pixels, or raise --max-model-len."
    )
