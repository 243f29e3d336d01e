"""What the stub found in the driver's command buffers and requests."""

import os
from pathlib import Path
from typing import NamedTuple


class Arrival(NamedTuple):
    bus: int
    groups: int
    group_size: int
    code_address: str


class StubLog:
    """Each call gives what has come since the last, from this process and its children."""

    def __init__(self):
        self._path, self._read = Path(os.environ["STUB_LOG"]), 0

    def launches(self):
        return [Arrival(int(bus), int(x), int(y), z) for bus, x, y, z in self._new("launch")]

    def exported_bytes(self):
        return sum(int(size) for _, size in self._new("export"))

    def _new(self, kind):
        self._path.touch()
        with self._path.open() as file:
            file.seek(self._read)
            lines = [line.split() for line in file.read().splitlines()]
            self._read = file.tell()
        return [(bus, *rest) for bus, found, *rest in lines if found == kind]
