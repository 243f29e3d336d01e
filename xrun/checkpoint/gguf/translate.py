"""A GGUF file's metadata and tensors, in transformers' terms."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from xrun.checkpoint.gguf.config import read_config, read_generation_config
from xrun.checkpoint.gguf.metadata import Metadata
from xrun.checkpoint.gguf.tensors import Views
from xrun.checkpoint.safetensors_file import TensorInfo


class Translation(NamedTuple):
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tensors: Mapping[str, TensorInfo]
    read: Callable[[str, Callable[[str], Tensor]], Tensor]  # given what reads a stored tensor
    sources: Mapping[str, str]  # each tensor's name in the file


def translate(
    name: str, metadata: Mapping[str, Any], stored: Mapping[str, TensorInfo]
) -> Translation:
    checked = Metadata(name, metadata)
    config = read_config(checked, stored)
    views = Views(checked, config, stored).by_name
    # The loader asks for a matrix again for each few megabytes, so the last copy is kept.
    last: dict[str, Tensor] = {}

    def read(tensor: str, read_stored: Callable[[str], Tensor]) -> Tensor:
        if (found := last.get(tensor)) is None:
            last.clear()
            found = views[tensor].read(read_stored)
            if views[tensor].copies and found.ndim > 1:
                last[tensor] = found
        return found

    tensors = {tensor: view.info for tensor, view in views.items()}
    sources = {tensor: view.source for tensor, view in views.items()}
    return Translation(config, read_generation_config(checked), tensors, read, sources)
