"""A kernel: one file of sycl/, specialised by compile-time constants."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from xrun.io.cache import fingerprint

# How sixteen lanes are spelled: a GPU's sub-group, or a CPU's vector with its byte products.
# "strict" is the sub-group form for tests on a CPU device, as kStrict in lanes_subgroup.hpp has it.
Dialect = Literal["subgroup", "strict", "vnni", "avx2", "vector"]
Constant = str | int  # A string names a type.

LANES = 16
_SUBGROUPS = ("subgroup", "strict")
_FOLDER = Path(__file__).parents[1] / "sycl"
_SHARED_HEADERS = ("numbers.hpp", "gates.hpp", "layouts.hpp", "packed.hpp", "panel.hpp")
_OPERAND = r"void* \1_values, int8_t* \1_codes, float* \1_scales, int \1_stride, int \1_kind"


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    is_pointer: bool


@dataclass(frozen=True)
class Kernel:
    file: str
    dialect: Dialect
    parts: int
    constants: tuple[tuple[str, Constant], ...]

    @property
    def group_size(self) -> int:
        return self.parts * LANES if self.dialect in _SUBGROUPS else 1

    @property
    def text(self) -> str:
        return _read(f"{self.file}.cpp")

    @cached_property
    def name(self) -> str:
        """Changes with anything that changes the kernel's code."""
        return f"{self.file}_{fingerprint(_preamble(self.dialect), self._body())}"

    @property
    def symbol(self) -> str:
        return f"__sycl_kernel_{self.name}"

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """Read from the source, so that Python's arguments cannot drift from it."""
        declared = self.text.partition("\nKERNEL(")[2].partition(") {")[0]
        found = re.findall(
            r"(\w+)(\*?) (\w+)(?:,|$)", re.sub(r"OPERAND\((\w+)\)", _OPERAND, declared)
        )
        types = dict(self.constants)
        return tuple(
            Parameter(name, str(types.get(kind, kind)), bool(star)) for kind, star, name in found
        )

    def __str__(self) -> str:
        return f"{self.file}({', '.join(f'{key}={value}' for key, value in self.constants)})"

    def definition(self) -> str:
        return (
            f"#define KERNEL_NAME {self.name}\nnamespace of_{self.name} {{\n"
            f"{self._body()}}}\n#undef KERNEL_NAME\n"
        )

    def _body(self) -> str:
        lines = [
            f"using {key} = {value};"
            if isinstance(value, str)
            else f"constexpr int {key} = {value:d};"
            for key, value in (("kParts", self.parts), *self.constants)
        ]
        return "\n".join([*lines, _labelled(f"{self.file}.cpp", self.text)])


def translation_unit(dialect: Dialect, kernels: Iterable[Kernel]) -> str:
    return _preamble(dialect) + "".join(kernel.definition() for kernel in kernels)


def source_version(file: str) -> str:
    """Changes when a file of sycl/ does, or the layouts that it relies on."""
    return fingerprint(*map(_read, (f"{file}.cpp", "numbers.hpp", "packed.hpp")))


@cache
def _preamble(dialect: Dialect) -> str:
    if dialect in _SUBGROUPS:
        flags = f"#define DOTS_SUBGROUP\nconstexpr bool kStrict = {dialect == 'strict':d};\n"
        headers = ["prelude.hpp", "lanes_subgroup.hpp", *_SHARED_HEADERS, "dpas.hpp"]
    else:
        flags = f"#define DOTS_{dialect.upper()}\n"
        headers = ["prelude.hpp", "lanes_vector.hpp", *_SHARED_HEADERS]
    return flags + "".join(_labelled(file, _read(file)) for file in headers)


def _labelled(file: str, text: str) -> str:
    """With the headers that it includes by name, since the compiler is given no folder."""

    def include(found: re.Match[str]) -> str:
        next_line = len(text[: found.end()].splitlines()) + 1
        return f'{_labelled(found[1], _read(found[1]))}#line {next_line} "{file}"\n'

    included = re.sub(r'#include "(.+)"\n', include, text)
    return f'#line 1 "{file}"\n{included}'


@cache
def _read(file: str) -> str:
    return (_FOLDER / file).read_text(encoding="utf-8")
