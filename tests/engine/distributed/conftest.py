import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[3]
PATIENCE_S = 300  # Only a hang takes this long.


class Command:
    """A Python process, and every process that it was seen to start."""

    def __init__(self, folder, words, **options):
        self._out, self._err = folder / "out", folder / "err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                [sys.executable, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=ROOT,
                **options,
            )
        self.descendants, self.shared_files = set(), set()

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def wait_for(self, condition):
        for _ in range(PATIENCE_S * 10):
            done = condition()
            self._note_descendants()
            if done:
                return
            assert self.process.poll() is None or condition(), self.err
            time.sleep(0.1)
        pytest.fail(f"It hangs.\n{self.err}")

    def finish(self):
        """Gives the exit code, once nothing of the run is left."""
        self.wait_for(lambda: self.process.poll() is not None)
        for _ in range(100):
            if not self.survivors():
                break
            time.sleep(0.1)
        assert not self.survivors()
        assert not [path for path in self.shared_files if Path(path).exists()]
        return self.process.returncode

    def survivors(self):
        found = []
        for each in (self.process, *self.descendants):
            with suppress(psutil.NoSuchProcess):
                if each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                    found.append(each)
        return found

    def _note_descendants(self):
        with suppress(psutil.Error, OSError):
            self.descendants.update(self.process.children(recursive=True))
            for each in (self.process, *self.descendants):
                lines = Path(f"/proc/{each.pid}/maps").read_text().splitlines()
                self.shared_files.update(x[x.index("/dev/shm") :] for x in lines if "/dev/shm" in x)


@pytest.fixture
def python(tmp_path):
    commands = []

    def start(*words, **options):
        commands.append(Command(tmp_path, words, **options))
        return commands[-1]

    yield start
    for command in commands:
        for process in command.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()
