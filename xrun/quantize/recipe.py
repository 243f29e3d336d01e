"""What to ask of auto-round. Checked without importing anything heavy."""

import re
from dataclasses import dataclass
from pathlib import Path

from xrun.errors import UsageError

ITERATIONS, SAMPLES, SEQUENCE_LENGTH, BATCH_SIZE = 200, 128, 2048, 8


@dataclass(frozen=True)
class Recipe:
    """The settings that are None take auto-round's defaults, or as much as the text allows."""

    bits: int = 4
    group_size: int = 128  # -1: one scale a row
    symmetric: bool = True
    text: Path | None = None
    iterations: int | None = None
    samples: int | None = None
    sequence_length: int | None = None
    batch_size: int | None = None
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise UsageError(f"xrun runs 4 and 8 bits, not {self.bits}. Use --bits 4 or --bits 8.")
        if self.group_size != -1 and (self.group_size < 32 or self.group_size % 32):
            raise UsageError(
                f"--group-size {self.group_size} is not a positive multiple of 32. "
                "Use 32, 64 or 128, or -1 for one scale a row."
            )
        if self.bits == 8 and not self.symmetric:
            raise UsageError("auto-round writes 8 bits only symmetrically. Drop --asymmetric.")
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if not re.fullmatch(r"auto|cpu|xpu(:\d{1,3})?", self.device):
            raise UsageError(f"Unknown --device {self.device}. Use auto, cpu, xpu or xpu:N.")
        for option, value, least in (
            ("--iterations", self.iterations, 0),
            ("--samples", self.samples, 1),
            ("--sequence-length", self.sequence_length, 2),
            ("--batch-size", self.batch_size, 1),
        ):
            if value is not None and value < least:
                raise UsageError(f"{option} must be {least} or more, not {value}.")
            if value and self.text is None:
                raise UsageError(f"{option} needs a text to calibrate on. Add --text FILE.")
