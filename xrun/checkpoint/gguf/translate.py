"""A GGUF file's metadata and tensors, in transformers' terms."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from xrun.checkpoint.shard import TensorInfo


class Translation(NamedTuple):
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tensors: Mapping[str, TensorInfo]
    read: Callable[[str, Callable[[str], Tensor]], Tensor]  # given what reads a stored tensor


def translate(
    name: str, metadata: Mapping[str, Any], stored: Mapping[str, TensorInfo]
) -> Translation:
    return Translation({}, {}, stored, lambda tensor, read_stored: read_stored(tensor))
