"""The format that each weight takes in memory."""

from dataclasses import dataclass
from typing import Literal

from xrun.kernels.operand import BLOCK, round_up
from xrun.kernels.packed import Format
from xrun.quant.columns import Columns

Role = Literal["layer", "head", "embedding"]

DEFAULT_GROUP = 128
# The kind and the scales' type for each choice at load. FP8's scales would underflow float16.
AT_LOAD = {"int4": ("int4", "float16"), "int8": ("int8", "float16"), "fp8": ("e4m3", "bfloat16")}


@dataclass(frozen=True, kw_only=True)
class Policy:
    dtype: str
    at_load: str | None = None
    group_size: int = DEFAULT_GROUP

    def format_for(self, columns: Columns, role: Role) -> Format:
        stored = columns.stored
        if stored.group:
            return Format(stored.kind, columns.group, stored.scale, stored.zeros is not None)
        if self.at_load is None or role == "embedding":
            # Kernels widen as they read, so float32 arithmetic needs no float32 copy.
            return Format(stored.kind if self.dtype == "float32" else self.dtype)
        # The head decides close calls, and INT8 is the most exact of the three.
        name, limit = ("int8", DEFAULT_GROUP) if role == "head" else (self.at_load, self.group_size)
        kind, scale = AT_LOAD[name]
        return Format(kind, _largest_group(columns.count, limit), scale)


def _largest_group(columns: int, limit: int) -> int:
    width = round_up(columns)
    return max(size for size in range(BLOCK, min(limit, width) + 1, BLOCK) if width % size == 0)
