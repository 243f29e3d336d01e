"""The machine's physical limits, each measured by a native loop that does nothing else."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from xrun.errors import RunError


class Limits(NamedTuple):
    folder: Path  # holds the programs
    threads: int

    def build(self) -> None:
        compiler = shlex.split(os.environ.get("CXX") or "g++")
        flags = ["-std=c++17", "-O3", "-march=native", "-pthread"]
        for name in ("read_bandwidth", "peak_products"):
            source = Path(__file__).with_name(f"{name}.cpp")
            try:
                subprocess.run([*compiler, *flags, source, "-o", self.folder / name], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                message = f"Cannot build {source.name}: {error}. Install g++ 11, or set CXX."
                raise RunError(message) from error

    def read_gb_per_s(self) -> float:
        return self._run("read_bandwidth")

    def g_products_per_s(self, operands: str) -> float:
        """The peak rate of multiply-adds, whose `operands` are int8 or bfloat16."""
        return self._run("peak_products", operands)

    def _run(self, name: str, *arguments: str) -> float:
        return float(subprocess.check_output([self.folder / name, str(self.threads), *arguments]))
