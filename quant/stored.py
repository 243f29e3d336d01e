"""One linear weight as a checkpoint stores it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from xrun.checkpoint import Checkpoint, TensorInfo
from xrun.errors import ModelError
from xrun.kernels.packed import Format

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Rows(NamedTuple):
    """Some rows of a weight, unpacked."""

    codes: Tensor  # [rows, columns]: floats, or uint8 for integers
    scales: Tensor | None = None  # [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]


@dataclass(frozen=True, kw_only=True)
class Stored:
    format: Format
    read: Callable[[slice], Rows]


class Tensors:
    """A checkpoint's tensors, with a record of those that the model has accounted for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.infos: Mapping[str, TensorInfo] = checkpoint.tensors
        self.read = checkpoint.read
        self.unclaimed = dict.fromkeys(self.infos)

    def __contains__(self, name: str) -> bool:
        return name in self.infos

    def claim(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    ) -> TensorInfo:
        info = self.info(name)
        if info.shape != shape:
            raise self.fault(
                f"has {name} in shape {list(info.shape)}, but its config implies {list(shape)}",
                "Use the config.json that belongs to these weights.",
            )
        if info.dtype not in dtypes:
            raise self.fault(
                f"stores {name} as {str(info.dtype).removeprefix('torch.')}, which xrun cannot use",
                "Use another release of this model.",
            )
        self.unclaimed.pop(name, None)
        return info

    def info(self, name: str) -> TensorInfo:
        if name not in self.infos:
            raise self.fault(
                f"has no tensor {name}", "Download it again, or use a complete copy of the model."
            )
        return self.infos[name]

    def fault(self, problem: str, fix: str) -> ModelError:
        return ModelError(f"{self.checkpoint.name} {problem}.\n{fix}")
