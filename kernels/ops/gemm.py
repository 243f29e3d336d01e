"""A matmul's kernels for many rows, on the matrix units."""

import math

import torch

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.codebooks import CODEBOOKS
from xrun.kernels.layouts.operand import BLOCK, divide_up
from xrun.kernels.layouts.packed import FLOAT_NAMES, TABLES, PackedWeight
from xrun.kernels.op import Work
from xrun.kernels.ops.matmul_inputs import MatmulInputs
from xrun.kernels.runtime.kernel import LANES, Constant
from xrun.kernels.runtime.memory import Workspace

GEMM_ROWS = 17  # Fewer rows fit one pass of the matmul for decoding.
_SUBGROUPS = 16
# The most columns of the input that share a scale. 128 would cost a KL of 0.005 to 0.009.
_MOST_ROUNDING = 64
# The rows whose sums fit a sub-group's 256 registers, by the width of the matrix units: a register
# is as wide. Integers need a second set of sums, to scale.
_INTEGER_ROWS, _HALF_ROWS = {8: 16, 16: 32}, {8: 16, 16: 80}
_TIGHT_ROWS = 64  # the rows that fit when costly formats are expanded to float16
# The formats that take the most instructions to expand.
_COSTLY = (*TABLES, *CODEBOOKS, "e4m3", "e5m2")
# This many sub-groups share a panel's expansion, if the runs of rows are enough to leave few idle.
_SHARERS, _SHARED_RUNS = 4, 12
SHORT_ROWS = 32  # A matmul of up to this many rows gets a smaller kernel.
_LEAST_SPLIT_BLOCKS = 8


def _scaled_alike(weight: PackedWeight) -> int:
    """The most columns of a weight that always share a scale, and that divide its width."""
    return math.gcd(weight.format.subblock or weight.format.group, weight.width)


def input_scales(op: MatmulInputs, config: KernelConfig) -> int:
    """The input's scales that a turn of the loop takes. Two fit only Xe2's registers, in 4 bits."""
    fits = config.dpas_lanes == LANES and op.weight.format.bits == 4
    is_paired = fits and _scaled_alike(op.weight) % (2 * _MOST_ROUNDING) == 0
    return 2 if is_paired and rounding_blocks(op, config) else 1


def rounding_blocks(op: MatmulInputs, config: KernelConfig) -> int:
    """The blocks that share an input's scale, or 0 if the weight is multiplied in 16 bits."""
    format = op.weight.format
    # Less its zero point, an int8 code may not fit a byte.
    fits_bytes = format.is_integer and not (format.kind == "int8" and format.zeros)
    if op.is_head or not fits_bytes or format.offsets:
        return 0
    blocks = math.gcd(_scaled_alike(op.weight), _MOST_ROUNDING) // BLOCK
    if config.dpas_lanes < LANES:  # Alchemist's registers hold two blocks only in 4 bits.
        return blocks if format.bits == 4 else min(blocks, 1)
    # Scaling after every dpas costs more than dequantizing to 16 bits once for Xe2's many rows.
    return 0 if blocks == 1 else blocks


def rows_to_share(op: MatmulInputs, config: KernelConfig) -> float:
    """From so many rows, a work-group expands each weight once, in its local memory."""
    # Other formats expand in less time than their products take. Alchemist lacks the registers.
    gains = op.weight.format.kind in _COSTLY and config.dpas_lanes == LANES
    if not gains or rounding_blocks(op, config) or op.weight.width % (_SHARERS * BLOCK):
        return math.inf
    return _SHARED_RUNS * _HALF_ROWS[LANES]


def gemm(op: MatmulInputs, config: KernelConfig, workspace: Workspace) -> Work:
    weight, routing, rounding = op.weight, op.routing, rounding_blocks(op, config)
    rows, blocks = op.out.rows, weight.width // BLOCK
    held = _held_rows(op, config)
    factor = "int8" if rounding else op.dtype
    constants: dict[str, Constant] = {"Factor": factor, "kRounding": rounding or 1}
    # A sub-group reads a whole run of rows, even past the last one.
    stride, steps = rows + held, blocks if rounding else 2 * blocks
    parts = blocks // (rounding or 1)
    packed = {
        "packed": workspace.take("gemm input", steps, stride, BLOCK, dtype=torch.uint8),
        "packed_scales": workspace.take("gemm scales", parts if rounding else 1, stride),
    }
    kernel = config.kernel("gemm_input", Input=FLOAT_NAMES[op.x.values.dtype], **constants)
    groups = divide_up(divide_up(rows, LANES) * parts, kernel.subgroups)
    yield op.launch(kernel, groups, **packed, rows=rows, stride=stride, blocks=blocks)

    splits, across = _arrangement(op, config, held)
    is_shared = splits == 1 and not routing and rows >= rows_to_share(op, config)
    if is_shared:
        across = _SUBGROUPS // _SHARERS
    kernel = config.kernel(
        "gemm",
        _SUBGROUPS,
        **weight.format.constants,
        **constants,
        **op.gating,
        kScales=input_scales(op, config),
        kSharers=_SHARERS if is_shared else 1,
        kRows=held,
        kRegisters=256,
        **config.matrix_unit,
    )
    group_rows = _SUBGROUPS // (splits * across) * held
    runs = routing.runs if routing else None
    groups = divide_up(op.panels, across) * (
        len(routing.runs) if routing else divide_up(rows, group_rows)
    )
    sizes = {
        "rows": rows,
        "stride": stride,
        "panels": op.panels,
        "splits": splits,
        "across": across,
    }
    yield op.described(op.launch(kernel, groups, weight, **packed, runs=runs, **sizes))


def _held_rows(op: MatmulInputs, config: KernelConfig) -> int:
    """The rows of one sub-group."""
    held = (_INTEGER_ROWS if rounding_blocks(op, config) else _HALF_ROWS)[config.dpas_lanes]
    if op.out.rows <= SHORT_ROWS:
        return min(held, SHORT_ROWS)
    # Decoding these weights and rounding them to float16 both take registers.
    is_tight = op.weight.format.kind in _COSTLY and op.dtype == "float16"
    return min(held, _TIGHT_ROWS) if is_tight else held


def _arrangement(op: MatmulInputs, config: KernelConfig, held: int) -> tuple[int, int]:
    """The parts of K, and the panels, among which a work-group divides its sub-groups."""
    row_runs = divide_up(op.rows_of_a_weight, held)
    tiles, blocks = op.weight.panels * row_runs, op.weight.width // BLOCK
    # With 256 registers each, half as many sub-groups fill the GPU.
    wanted = config.groups * config.subgroups // 2
    splits = 1
    while splits < 8 and tiles * splits < wanted and blocks >= 2 * splits * _LEAST_SPLIT_BLOCKS:
        splits *= 2
    # A square of rows and panels fetches the fewest bytes into a core's cache.
    down = 1
    while 4 * down * down <= _SUBGROUPS // splits and not op.routing:
        # Sub-groups past the last row are idle, so an uneven count of runs must be large.
        if row_runs % (2 * down) and row_runs < 6 * down:
            break
        down *= 2
    return splits, _SUBGROUPS // (splits * down)
