"""What an op is: a reference in plain torch, and the launches that compute the same."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.layouts.packed import SCALES
from xrun.kernels.runtime.kernel import Kernel, Parameter
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CaseBuilder

Argument = Tensor | Operand | int | float | None
Use = tuple[Kernel, tuple[bool, ...]]  # and which of its arguments are null

_OPERAND_KINDS = (torch.float32, torch.bfloat16, torch.float16)
# Any other pointer is to 32-bit integers, or to structs of 32-bit fields.
_POINTED_AT = SCALES | {
    "float": torch.float32,
    "Search": torch.float32,
    "int8_t": torch.int8,
    "uint8_t": torch.uint8,
}


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    groups: int
    arguments: Mapping[str, Argument]
    weight_bytes: int = 0  # what it reads of the model's weights
    detail: str = ""  # tells it from other launches of its file in a profile

    @property
    def name(self) -> str:
        return f"{self.kernel.file} {self.detail}".strip()

    @property
    def use(self) -> Use:
        """Launches that differ in this run different code."""
        return self.kernel, tuple(value is None for value in self.arguments.values())

    def encode(
        self, device: torch.device, pointer_to: Callable[[Tensor], int] = Tensor.data_ptr
    ) -> tuple[bytes, list[int]]:
        """The launcher's form of the arguments, each checked against the kernel's signature."""
        given: dict[str, Argument] = {}
        for name, value in self.arguments.items():
            if isinstance(value, Operand):
                given[f"{name}_stride"] = value.values.stride(0)
                given[f"{name}_kind"] = _OPERAND_KINDS.index(value.values.dtype)
                given |= {f"{name}_{field}": part for field, part in vars(value).items()}
            else:
                given[name] = value
        parameters = self.kernel.parameters
        if odd := given.keys() ^ {parameter.name for parameter in parameters}:
            raise TypeError(f"{self.kernel}: missing or unknown arguments {sorted(odd)}")
        kinds = "".join("p" if parameter.is_pointer else "v" for parameter in parameters)
        words = [self._word(each, given[each.name], device, pointer_to) for each in parameters]
        return kinds.encode(), words

    def _word(
        self,
        parameter: Parameter,
        value: Argument,
        device: torch.device,
        pointer_to: Callable[[Tensor], int],
    ) -> int:
        match parameter.is_pointer, parameter.type, value:
            case True, _, None:
                return 0
            case True, kind, Tensor() as tensor:
                dtype = tensor.dtype if kind == "void" else _POINTED_AT.get(kind, torch.int32)
                if tensor.dtype == dtype and tensor.device == device and _is_dense(tensor):
                    return pointer_to(tensor)
                value_text = f"{tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
            case False, "float", float(number) | int(number):
                return int.from_bytes(struct.pack("<f", number), "little")
            case False, "int", int(number) if abs(number) < 2**31:
                return number & 0xFFFFFFFF
            case _:
                value_text = repr(value)
        raise TypeError(
            f"{self.kernel} on {device}: {parameter.name} is {parameter.type}, not {value_text}"
        )


@dataclass(frozen=True)
class HostCall:
    """Work between kernels that torch does, and that a recording must repeat."""

    name: str
    call: Callable[[], object]


Work = Iterator[Launch | HostCall]
Case = Callable[[CaseBuilder], "Op"]
Cases = Iterator[Case]


@dataclass(frozen=True)
class Variant:
    """One way to compute an op."""

    name: str
    lower: Callable[[Any, KernelConfig, Workspace], Work]
    cases: Callable[[Any, KernelConfig], Cases]
    applies: Callable[[Any, KernelConfig], bool] = lambda op, config: True
    dense: bool = False  # whether it rounds its input to the op's `dtype`
    through_torch: bool = False


class Op(ABC):
    case: ClassVar[Callable[..., "Op"]]  # a small one, for any op that has a kernel
    dtype = "float32"  # the plan's, in an op whose variants may round to it

    @abstractmethod
    def reference(self) -> None:
        """The specification."""

    @abstractmethod
    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        """The variant that always applies."""

    def variants(self) -> tuple[Variant, ...]:
        """The fastest first."""
        return (Variant("plain", type(self).lower, type(self).cases),)

    def cases(self, config: KernelConfig) -> Cases:
        """Small ones that between them run all the code that this op could."""
        return self.all_cases()

    @classmethod
    def all_cases(cls) -> Cases:
        """For the tests and the doctor."""
        yield partial(cls.case)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.shape[-1] == 1 or tensor.stride(-1) == 1
