"""The format that each weight takes in memory."""

from dataclasses import dataclass
from typing import Literal

from xrun.kernels.layouts.operand import BLOCK, round_up
from xrun.kernels.layouts.packed import Format
from xrun.quant.columns import Columns

Role = Literal["layer", "head", "embedding", "router", "draft"]

DEFAULT_GROUP = 128
# The kind and the scales' type for each choice at load. FP8's scales would underflow float16.
AT_LOAD = {"int4": ("int4", "float16"), "int8": ("int8", "float16"), "fp8": ("e4m3", "bfloat16")}
# Plain int4, by bits. The first and the last are GGUF's IQ4_XS and Q6_K.
MIX = {
    4: Format("nl4", 256, "float16", subgroup=32),
    5: Format("int5", 256, "float16", subgroup=32),
    6: Format("int6", 256, "float16", subgroup=16),
}


@dataclass(frozen=True, kw_only=True)
class Policy:
    dtype: str
    at_load: str | None = None
    group_size: int = DEFAULT_GROUP
    mixed: bool = False  # whether int4 stands for MIX
    int8_head: bool = False  # whether the head is quantized at load though the layers are not
    expert_parallel: bool = False
    host_layers: int = 0  # whose experts live in host memory
    disk_embedding: bool = False
    mtp: bool = False  # whether an MTP head is loaded
    draft_copy: bool = False  # whether it gets a 4-bit copy of the output head
    vision: bool = False  # whether prompts may hold images
    tower_dtype: str = "float32"  # of the vision tower's matmuls and attention
    xdrope_layout: str = "tencent"

    def format_for(self, columns: Columns, role: Role, sensitive: bool = False) -> Format:
        stored = columns.stored
        if stored.group:
            details = stored.zeros is not None, stored.offsets, stored.subgroup
            return Format(stored.kind, columns.group, stored.scale, *details)
        if stored.inexact:
            return _quantized("int8", len(columns.own), BLOCK)
        if self.mixed and role != "router":
            return MIX[6 if role == "head" else 5 if sensitive else 4]
        if role == "draft":
            return _quantized("int4", len(columns.own), DEFAULT_GROUP)
        # The head decides close calls, and INT8 is the most exact of the three.
        if role == "head" and (self.at_load or self.int8_head):
            return _quantized("int8", len(columns.own), DEFAULT_GROUP)
        if self.at_load is None or role in ("embedding", "router"):
            return self.unquantized(stored.kind)
        return _quantized(self.at_load, len(columns.own), self.group_size)

    def unquantized(self, stored: str) -> Format:
        """Weights are widened as they are read, so float32 arithmetic needs no float32 copy."""
        return Format(stored if self.dtype == "float32" else self.dtype)


def _quantized(name: str, columns: int, largest_group: int) -> Format:
    (kind, scale), width = AT_LOAD[name], round_up(columns)
    sizes = range(BLOCK, min(largest_group, width) + 1, BLOCK)
    return Format(kind, max(size for size in sizes if width % size == 0), scale)
