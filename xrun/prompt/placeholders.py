"""The tokens that stand for images in a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Placeholders:
    """The ids come from config.json, because some copies of a tokenizer do not name them."""

    image: int
    opening: int | None
    closing: int | None

    @classmethod
    def from_config(cls, image: int, config: Mapping[str, Any]) -> "Placeholders":
        def find(*keys: str) -> int | None:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), None)

        return cls(
            image,
            find("vision_start_token_id", "image_start_token_id", "im_start_id"),
            find("vision_end_token_id", "image_end_token_id", "im_end_id"),
        )

    def expand(self, tokens: Sequence[int], lengths: Sequence[int]) -> tuple[list[int], list[int]]:
        """Repeat each placeholder to its image's length. Also return where each run starts."""
        expanded: list[int] = []
        starts: list[int] = []
        for at, token in enumerate(tokens):
            if token != self.image:
                expanded.append(token)
                continue
            # Some copies of HunyuanOCR's template leave out the tokens around an image.
            if self.opening is not None and expanded[-1:] != [self.opening]:
                expanded.append(self.opening)
            starts.append(len(expanded))
            expanded += [token] * lengths[len(starts) - 1]
            if self.closing is not None and list(tokens[at + 1 : at + 2]) != [self.closing]:
                expanded.append(self.closing)
        return expanded, starts
