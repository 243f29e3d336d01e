"""The matmul of each of GGUF's types, at the size of the 27B's down projection."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.xe.assembly import build_all
from benchmarks.xe.demands import of_launch
from benchmarks.xe.estimate import Demand
from benchmarks.xe.hardware import CASES
from xrun.kernels import ops
from xrun.kernels.config import XE2
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.layouts.packed import PackedWeight
from xrun.kernels.runtime.compiler import spirv_images
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.toolchain import find_runtime
from xrun.kernels.runtime.variants import choose
from xrun.quant.formats.ggml import LAYOUTS

TYPES = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")
TYPES += ("Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
ROWS = (1, 2, 4, 8)
_HEIGHT, _WIDTH = 5120, 17408


def demands(name: str, device: str) -> list[Demand]:
    """The demand of a GGUF type's matmul, for each count in `ROWS`."""
    workspace = Workspace(meta := torch.device("meta"), rounds=True, dtype="bfloat16")
    allocate = partial(torch.empty, device=meta)
    weight = PackedWeight.empty(
        LAYOUTS[name].format, _HEIGHT, _WIDTH, lambda shape, dtype: allocate(shape, dtype=dtype)
    )
    matmuls = [
        ops.Matmul(
            weight=weight,
            x=workspace.operand("x", rows, _WIDTH),
            out=Operand(allocate(rows, _HEIGHT)),
            dtype=workspace.dtype,
        )
        for rows in ROWS
    ]
    launches = [next(iter(choose(op, XE2).lower(workspace))) for op in matmuls]
    listings = build_all(spirv_images(find_runtime(), {x.kernel for x in launches}), device)
    faults = [fault for listing in listings.values() for fault in listing.faults]
    assert not faults, (name, faults)
    return [
        of_launch(op, x, listings[x.kernel], 0) for op, x in zip(matmuls, launches, strict=True)
    ]


def table(device: str) -> Iterator[str]:
    yield f"GGUF, {_HEIGHT}×{_WIDTH}: instructions for 64 bytes, and estimated GB/s (poor case)"
    heads = [f"{rows} row{'s' * (rows > 1)}" for rows in ROWS]
    yield f"{'':<10}" + "".join(f"{head:>16}" for head in heads)
    for name in TYPES:
        cells = (
            f"{x.passes[0].per_64_bytes:>10.1f}{x.nbytes / x.seconds(CASES['poor']) / 1e9:>6.0f}"
            for x in demands(name, device)
        )
        yield f"{name:<10}" + "".join(cells)
