"""The format that each weight takes in memory."""

from dataclasses import dataclass
from typing import Literal

from xrun.kernels.operand import BLOCK, round_up
from xrun.kernels.packed import Format

Role = Literal["layer", "head", "embedding"]

DEFAULT_GROUP = 128


@dataclass(frozen=True, kw_only=True)
class Policy:
    dtype: str
    quantization: str | None = None  # applied at load
    group_size: int = DEFAULT_GROUP

    def format_for(self, stored: Format, columns: int, role: Role) -> Format:
        if self.quantization is None or role == "embedding":
            # Kernels widen as they read, so float32 arithmetic needs no float32 copy.
            return stored if self.dtype == "float32" else Format(self.dtype)
        if role == "head":  # Four bits here would cost much quality and save little time.
            return Format("int8", _largest_group(columns, DEFAULT_GROUP), "float16")
        return Format(self.quantization, _largest_group(columns, self.group_size), "float16")


def _largest_group(columns: int, limit: int) -> int:
    width = round_up(columns)
    return max(size for size in range(BLOCK, min(limit, width) + 1, BLOCK) if width % size == 0)
