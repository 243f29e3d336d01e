"""The machine's memory read bandwidth, measured by read_bandwidth.cpp."""

import os
import shlex
import subprocess
from pathlib import Path

from xrun.errors import RunError


def build_reader(folder: Path) -> Path:
    source = Path(__file__).with_name("read_bandwidth.cpp")
    program = folder / source.stem
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    flags = ["-std=c++17", "-O3", "-march=native", "-pthread"]
    try:
        subprocess.run([*compiler, *flags, source, "-o", program], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise RunError(f"Cannot build {source.name}: {error}. Install g++, or set CXX.") from error
    return program


def read_gb_per_s(program: Path, threads: int) -> float:
    return float(subprocess.check_output([program, str(threads)]))
